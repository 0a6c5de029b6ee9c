#include <algorithm>

#include "compiler/control_flow.hpp"
#include "compiler/specialize/specializer.hpp"
#include "compiler/training.hpp"
#include "core/lengths/formula.hpp"
#include "ops/math/complex.hpp"

namespace plait::detail {
namespace {

void find_differentiated(const GraphData& graph, ValueSet& found) {
  for (const Node& node : graph.nodes) {
    if (node.is(Op::gradients)) found.insert(node.inputs.begin() + 1, node.inputs.end());
    for (const Subgraph& body : node.subgraphs) find_differentiated(*body.graph, found);
  }
}

Tensors expand_gradients(const Call& call) {
  const std::vector<Tensor> inputs = part(call.operands(), 1);
  std::vector<Tensor> gradients = backpropagate({call[0]}, {full_like(call[0], 1)}, inputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!gradients[i].is_defined()) gradients[i] = zeros(call.graph(), type_of(inputs[i]));
  }
  return gradients;
}

}  // namespace

Specializer::Specializer(const Source& source, const Specialization& specialization, Symbols& symbols,
                         const Target& target, const Evaluator& evaluate)
    : source_(source), specialization_(specialization), target_(target), evaluate_(evaluate) {
  find_differentiated(*source.graph, differentiated_);
  for (const Tensor& variable : source.frozen) frozen_.insert(node_of(variable).variable.get());
  for (const int64_t number : specialization.numbers(source)) {
    numbers_.push_back(symbols.add(number));
    // The reference back end is the check on all that is clever, open lengths included.
    if (!target.optimizes()) numbers_.back() = numbers_.back().pinned();
  }
  for (std::size_t i = 0; i < source.inputs.size(); ++i) {
    Lengths& shape = shapes_.emplace_back();
    for (const Dim& dim : source.inputs[i].type.shape) {
      shape.push_back(dim.is_known() ? Length(dim) : next_numbers(1)[0]);
      if (!dim.is_named()) continue;
      // An import's lengths of one name may differ.
      Length& named = lengths_.try_emplace(dim.name(), shape.back()).first->second;
      if (!agree(named, shape.back())) named = shape.back();
    }
    contents_.push_back(next_numbers(specialization.contents[i] ? specialization.contents[i]->size() : 0));
  }
}

Lengths Specializer::next_numbers(std::size_t count) {
  const Lengths taken(numbers_.begin(), numbers_.begin() + count);
  numbers_.erase(numbers_.begin(), numbers_.begin() + count);
  return taken;
}

Dataflow Specializer::run() {
  Dataflow dataflow{.graph = graph_};
  graph_->rewriter = this;
  try {
    const TensorList results = replay_body({source_.graph, {}, joined(source_.outputs, source_.updates)}, {});
    for (const Tensor& output : part(results, 0, std::ssize(source_.outputs)))
      dataflow.outputs.push_back(value_of(as_stored(output)));
  } catch (const StageEnd& end) {
    dataflow.outputs = end.outputs;
    dataflow.shape_outputs = end.shape_outputs;
    dataflow.loop = end.loop;
    written_.clear();
  }
  graph_->rewriter = nullptr;

  std::unordered_set<const Variable*> observed;
  for (const Node* node : ancestors(source_.outputs)) {
    if (node->is(Op::write)) observed.insert(variable_behind(node->inputs[0]).variable.get());
  }
  for (const auto& [id, value] : written_) {
    const std::shared_ptr<Variable>& variable = graph_->nodes[id].variable;
    dataflow.writes.push_back({variable, value_of(as_stored(value)), observed.contains(variable.get())});
  }
  return without_earlier_stages(dataflow);
}

TensorList Specializer::replay_body(const Subgraph& body, const TensorList& arguments) {
  Frame frame{Replay(graph_), ancestors(body.results), body.results};
  for (std::size_t i = 0; i < arguments.size(); ++i) frame.replay.map(body.parameters.at(i), arguments[i]);
  if (!body.parameters.empty())
    std::erase_if(frame.nodes, [](const Node* node) { return node->is(Op::input); });
  frames_.push_back(&frame);
  struct Leaver {
    std::vector<Frame*>& frames;
    ~Leaver() { frames.pop_back(); }
  };
  const Leaver leaver{frames_};
  frame.replay.run(frame.nodes, [&](const Node& node) {
    Tensors results = translate(node);
    ++frame.position;
    return results;
  });
  return frame.replay[body.results];
}

Inliner Specializer::inliner() {
  return [this](const Subgraph& body, const TensorList& arguments) { return replay_body(body, arguments); };
}

/// Sees what gradient rules and subgraphs build, as well as the user's own nodes.
Tensors Specializer::rewrite(Node node) {
  if (resolve_attributes(node)) return add_node(graph_, std::move(node));
  const Call call(graph_, node);
  if (node.is(Op::shape_of)) return lengths_tensor(call.graph(), call.lengths(0), {call.type(0).rank()});
  if (node.is(Op::choice)) return node.op->decompose(call);
  if (std::optional<Tensor> folded = fold_lengths(call)) return *std::move(folded);
  if (call->flag("goes_back")) find_differentiated(*node.subgraphs[0].graph, differentiated_);
  if (is_control_flow(node) && !call->flag("is_concrete")) return specialize_control_flow(call);
  if (involves_complex(node)) return split_complex(call);
  if (node.is(Op::gradients)) return expand_gradients(call);
  if (!std::ranges::all_of(node.results, &TensorType::is_static))
    fail("the shape of {} is not known", node.results[0]);
  return append_node(graph_, std::move(node));
}

/// Replaces names and deferred attributes with numbers. False if there were none.
bool Specializer::resolve_attributes(Node& node) {
  std::vector<Attributes::Entry> resolved;
  std::size_t operand_count = node.inputs.size();
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* deferred = std::get_if<Deferred>(&attribute)) {
      resolved.emplace_back(name, decide(tensor_of(graph_, node.inputs[deferred->input])));
      --operand_count;
    } else if (const auto* dims = std::get_if<Dims>(&attribute);
               dims != nullptr && std::ranges::any_of(*dims, &Dim::is_named)) {
      Lengths sizes;
      for (const Dim& dim : *dims) sizes.push_back(dim.is_named() ? length_of(dim.name()) : Length(dim));
      resolved.emplace_back(name, sizes);
    }
  }
  for (auto& [name, attribute] : resolved) node.attributes.set(name, std::move(attribute));
  node.inputs.resize(operand_count);
  return !resolved.empty();
}

Length Specializer::length_of(const std::string& name) const {
  const auto entry = lengths_.find(name);
  if (entry != lengths_.end()) return entry->second;
  const auto named = [this](const std::string& inner) { return length_of(inner); };
  const std::optional<Length> length = is_formula(name) ? formula_value(name, named) : std::nullopt;
  if (!length) fail("no input that this executable reads has a length named {}", quote(name));
  if (*length < 0) fail("the length {} comes to {}", quote(name), *length);
  return *length;
}

Tensors Specializer::translate(const Node& node) {
  for (const Value& input : node.inputs) {
    if (differentiated_.contains(input)) pinned_.insert(value_of(replay()[input]));
  }
  if (node.is(Op::input)) return translate_input(node);
  if (node.is(Op::write) || node.is(Op::identity)) last_view_[&node] = last_view(node.inputs[0]);
  if (node.is(Op::write)) return translate_write(node);
  if (node.is(Op::identity) && node.inputs.size() > 1) return translate_ordering(node);
  if (advances_state(node, source_.training) && !is_frozen_norm(node.op->id, replay()[node.inputs], frozen_))
    return translate_training(node);
  Tensors results = replay().copy(node);
  if (results.empty()) return results;
  if (target_.optimizes()) results[0] = recognize(results[0], pinned_, target_);
  if (source_.training && target_.splits_wide_losses()) results[0] = in_parts_if_wide(results[0], pinned_);
  // Few graphs have anything to repair, and the others should not pay for the search.
  may_need_repair_ |= node.is(Op::atan) || results[0].dtype() == f16;
  if (may_need_repair_) results[0] = repair(results[0], pinned_);
  return results;
}

Tensors Specializer::translate_input(const Node& node) {
  const int64_t position = node.attributes.integer("position");
  if (const std::optional<Array>& contents = specialization_.contents[position]) {
    return lengths_tensor(Access::handle(graph_), contents_[position], contents->shape(), contents->dtype());
  }
  Node input = with_operands(node, {});
  input.attributes.set("shape", shapes_[position]);
  return add_node(graph_, std::move(input));
}

Tensors Specializer::translate_training(const Node& node) {
  const std::vector<Tensor> given = replay()[node.inputs];
  std::vector<Tensor> operands = given;
  for (const int input : node.op->state_inputs) {
    if (given[input].is_variable()) operands[input] = latest(node_of(given[input]).id);
  }
  const Tensor evaluation = add_node(graph_, with_operands(node, operands))[0];
  Tensors results = node.op->train(call_of(evaluation));
  for (std::size_t next = node.results.size(); const int input : node.op->state_inputs) {
    if (given[input].is_variable()) written_[node_of(given[input]).id] = results.at(next);
    ++next;
  }
  return results;
}

Dataflow specialize(const Source& source, const Specialization& specialization, Symbols& symbols,
                    const Target& target, const Evaluator& evaluate) {
  return Specializer(source, specialization, symbols, target, evaluate).run();
}

}  // namespace plait::detail
