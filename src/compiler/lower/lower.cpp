#include <algorithm>

#include "compiler/control_flow.hpp"
#include "compiler/lower/merge_projections.hpp"
#include "compiler/verify.hpp"
#include "ops/build.hpp"

namespace plait::detail {
namespace {

/// Larger values are left to the back end, which prepares them far faster than the evaluator could.
constexpr int64_t largest_folded = 256;

bool is_foldable(const TensorType& type) {
  return type.lengths().are_fixed() && type.size() <= largest_folded;
}

bool has_open_lengths(const Node& node) {
  const auto is_open = [](const TensorType& type) { return !type.lengths().are_fixed(); };
  return node.attributes.are_open() || std::ranges::any_of(node.results, is_open);
}

/// The evaluator knows the primitives, but not the forms that back ends give them.
bool can_evaluate(const Node& node) {
  switch (node.op->kind) {
    case OpKind::composite: return false;
    case OpKind::contract: return node.is(Op::contract) && !node.attributes.has("packed_width");
    case OpKind::kernel: return node.is_one_of({Op::reinterpret, Op::scatter_add, Op::top_k_rows});
    default: return true;
  }
}

class Lowering final : Rewriter {
 public:
  Lowering(const Target& target, const Evaluator& evaluate, std::unordered_set<const Variable*> changing)
      : target_(target), evaluate_(evaluate), changing_(std::move(changing)) {}

  Lowered run(const Dataflow& dataflow) {
    lowered_.graph->rewriter = this;
    Replay replay(lowered_.graph);
    replay.run(ancestors(dataflow.results()));
    lowered_.graph->rewriter = nullptr;
    for (const Value& output : dataflow.outputs) lowered_.outputs.push_back(value_of(replay[output]));
    lowered_.writes = dataflow.writes;
    for (Dataflow::Write& write : lowered_.writes) write.value = value_of(replay[write.value]);
    return std::move(lowered_);
  }

 private:
  Tensors rewrite(Node node) override {
    return node.is(Op::concat) && target_.optimizes() ? lower_concat(std::move(node))
                                                      : lower_node(std::move(node));
  }

  /// One that adds a part to an earlier one, as a densely connected block does, copies that one whole.
  Tensors lower_concat(Node node) {
    std::string key = key_of(node, node.inputs);
    const auto earlier = emitted_.find(key_of(node, std::span(node.inputs).first(node.inputs.size() - 1)));
    if (earlier != emitted_.end() && node.inputs.size() > 2)
      node.inputs = {value_of(earlier->second[0]), node.inputs.back()};
    const Tensors joined = lower_node(std::move(node));
    if (const auto [entry, is_new] = emitted_.emplace(std::move(key), joined); is_new)
      run_time_keys_.push_back(&entry->first);
    return joined;
  }

  Tensors lower_node(Node node) {
    const Call call(lowered_.graph, node);
    const OpDef& op = *node.op;
    if (node.is_one_of({Op::placeholder, Op::branch, Op::repeat})) return append(std::move(node), false);
    if (op.kind == OpKind::source) return emit(std::move(node));
    if (is_control_flow(node)) return lower_bodies(call);
    if (std::ranges::all_of(node.results, [](const TensorType& type) { return type.count() == 0; })) {
      Tensors empty;
      for (const TensorType& type : node.results) {
        empty.push_back(type.lengths().are_fixed()
                            ? shared_constant(call.graph(), Array::empty(type.descriptor()))
                            : uninitialized(call.graph(), type));
      }
      return empty;
    }
    if (op.kind == OpKind::elementwise) {
      if (op.decompose && !target_.optimizes()) return op.decompose(call);
      broadcast_operands(node);
    }
    if (target_.optimizes()) {
      if (std::optional<Tensors> folded = fold(call)) return *std::move(folded);
      if (std::optional<Tensors> simpler = simplify(call, target_)) return *std::move(simpler);
      const auto is_weight = [&](const Tensor& tensor) -> bool {
        return lowered_.is_weight[node_of(tensor).id];
      };
      if (std::optional<Tensors> better = target_.rewrite(call, is_weight)) return *std::move(better);
    }
    const bool may_decompose = op.kind == OpKind::composite || op.kind == OpKind::contract;
    if (may_decompose && !target_.claims(call)) return op.decompose(call);
    return emit(std::move(node));
  }

  void broadcast_operands(Node& node) const {
    const Dims& shape = node.results[0].shape;
    for (Value& input : node.inputs) {
      if (input.type().shape == shape) continue;
      input = value_of(view(tensor_of(lowered_.graph, input),
                            OpenWindow::dense(input.type().lengths()).broadcast(node.results[0].lengths())));
    }
  }

  std::optional<Array> constant_value(const Value& value) const {
    const Node& node = *value.node;
    if (!is_foldable(value.type()) || node.attributes.are_open()) return std::nullopt;
    if (node.is(Op::constant)) return node.attributes.array();
    if (node.op->kind != OpKind::view || !node.inputs[0].node->is(Op::constant)) return std::nullopt;
    return evaluate_(node, {node.inputs[0].node->attributes.array()})[0];
  }

  std::optional<Tensors> fold(const Call& call) const {
    const Node& node = call.node();
    // Broadcasts and iotas stay as they are: kernels make those without reading memory.
    const bool is_free =
        node.op->kind == OpKind::iota || (node.op->kind == OpKind::view && call.result_type().count() > 1);
    if (is_free || !can_evaluate(node) || !is_foldable(call.result_type()) || node.attributes.are_open())
      return std::nullopt;
    const auto is_constant = [](const Node* leaf) { return leaf->is(Op::constant); };
    const auto is_splat = [](const Value& input) {
      return input.node->op->kind == OpKind::view && input.node->inputs[0].type().count() == 1;
    };
    if (node.op->kind == OpKind::elementwise && call.result_type().count() > 1 &&
        std::ranges::all_of(node.inputs, is_splat))
      return std::nullopt;
    for (const Value& input : node.inputs) {
      if (!is_constant(input.node->op->kind == OpKind::view ? input.node->inputs[0].node : input.node))
        return std::nullopt;
    }
    std::vector<Array> operands;
    for (const Value& input : node.inputs) {
      std::optional<Array> operand = constant_value(input);
      if (!operand) return std::nullopt;
      operands.push_back(*std::move(operand));
    }
    Tensors constants;
    for (const Array& result : evaluate_(node, operands))
      constants.push_back(shared_constant(call.graph(), result));
    return constants;
  }

  /// What a body computes is not there for later nodes to share, since the body may not run.
  Tensors lower_bodies(const Call& call) {
    const auto first = std::ssize(run_time_keys_);
    Tensors results = lower_control_flow(call, lowered_.is_weight);
    for (; std::ssize(run_time_keys_) > first; run_time_keys_.pop_back())
      emitted_.erase(emitted_.find(*run_time_keys_.back()));
    return results;
  }

  Tensors append(Node node, bool is_weight) {
    Tensors results = append_node(lowered_.graph, std::move(node));
    lowered_.is_weight.push_back(is_weight);
    return results;
  }

  static std::string key_of(const Node& node, std::span<const Value> inputs) {
    std::string key =
        format("{} {} ", node.op->name(), reinterpret_cast<std::uintptr_t>(node.variable.get()));
    for (const Value& input : inputs) key += format("{}.{} ", input.node->id, input.index);
    append_identity(node.attributes, key);
    // Operands that are equal here may differ on another rank, which must still have the same collectives.
    if (node.is(Op::collective)) key += format("{}", reinterpret_cast<std::uintptr_t>(node.origin.get()));
    return key;
  }

  /// Adds the node unless an equal one is there.
  Tensors emit(Node node) {
    std::string key = key_of(node, node.inputs);
    if (const auto earlier = emitted_.find(key); earlier != emitted_.end()) return earlier->second;

    const bool is_fixed = node.variable ? !changing_.contains(node.variable.get())
                                        : !node.is_one_of({Op::input, Op::collective, Op::host_call}) &&
                                              !node.attributes.has("limit");
    const bool is_weight = is_fixed && node.op->tabulate == nullptr && !has_open_lengths(node) &&
                           std::ranges::all_of(node.inputs, [&](const Value& input) -> bool {
                             return lowered_.is_weight[input.node->id];
                           });
    const auto entry = emitted_.emplace(std::move(key), append(std::move(node), is_weight)).first;
    if (!is_weight) run_time_keys_.push_back(&entry->first);
    return entry->second;
  }

  const Target& target_;
  const Evaluator& evaluate_;
  std::unordered_set<const Variable*> changing_;
  Lowered lowered_{{.graph = std::make_shared<GraphData>()}};
  std::unordered_map<std::string, Tensors> emitted_;
  /// The keys there that are not of weights, oldest first.
  std::vector<const std::string*> run_time_keys_;
};

}  // namespace

Lowered lower(const Dataflow& dataflow, const Target& target, const Evaluator& evaluate,
              const std::vector<const Variable*>& bound_variables) {
  std::unordered_set<const Variable*> changing(bound_variables.begin(), bound_variables.end());
  for (const Dataflow::Write& write : dataflow.writes) changing.insert(write.variable.get());
  const Dataflow merged = target.optimizes() ? merge_projections(dataflow, changing, target) : dataflow;
  if (target.optimizes()) verify(merged, "merging projections");
  return Lowering(target, evaluate, std::move(changing)).run(merged);
}

}  // namespace plait::detail
