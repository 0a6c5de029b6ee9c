#include <algorithm>

#include "compiler/passes.hpp"
#include "ops/build.hpp"

namespace plait::detail {
namespace {

class Specializer final : Rewriter {
 public:
  Specializer(const Source& source, const Specialization& specialization, const Target& target,
              const Evaluator& evaluate)
      : source_(source),
        specialization_(specialization),
        target_(target),
        evaluate_(evaluate),
        replay_(graph_) {
    for (const Node& node : source.graph->nodes) {
      if (node.is("gradients")) differentiated_.insert(node.inputs.begin() + 1, node.inputs.end());
    }
    for (std::size_t i = 0; i < source.inputs.size(); ++i) {
      for (std::size_t axis = 0; const Dim& dim : source.inputs[i].type.shape) {
        if (dim.is_named()) lengths_[dim.name()] = specialization.shapes[i][axis];
        ++axis;
      }
    }
  }

  Dataflow run() {
    graph_->rewriter = this;
    replay_.run(ancestors(joined(source_.outputs, source_.updates)),
                [&](const Node& node) { return translate(node); });
    graph_->rewriter = nullptr;

    Dataflow dataflow{.graph = graph_};
    for (const Tensor& output : replay_[source_.outputs]) dataflow.outputs.push_back(value_of(output));
    std::unordered_set<const Node*> observed;
    for (const Node* node : ancestors(source_.outputs)) {
      if (node->is("write")) observed.insert(&variable_behind(node->inputs[0]));
    }
    for (const auto& [id, value] : written_) {
      const Node& variable = source_.graph->nodes[id];
      dataflow.writes.push_back({variable.variable, value_of(value), observed.contains(&variable)});
    }
    return dataflow;
  }

 private:
  /// Sees what gradient rules and subgraphs build, as well as the user's own nodes.
  Tensors rewrite(Node node) override {
    if (resolve_attributes(node)) return add_node(graph_, std::move(node));
    const Call call(graph_, node);
    if (node.is("shape_of")) return constant(call.graph(), call.sizes(0));
    if (node.is("gradients")) return expand_gradients(call);
    if (!std::ranges::all_of(node.results, &TensorType::is_static))
      fail("the shape of {} is not known", node.results[0]);
    return append_node(graph_, std::move(node));
  }

  /// Replaces names and deferred attributes with numbers. False if there were none.
  bool resolve_attributes(Node& node) const {
    std::vector<Attributes::Entry> resolved;
    std::size_t operand_count = node.inputs.size();
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* deferred = std::get_if<Deferred>(&attribute)) {
        const Array contents = evaluate_now(tensor_of(graph_, node.inputs[deferred->input]), evaluate_);
        resolved.emplace_back(name, contents.to_vector<int64_t>());
        --operand_count;
      } else if (const auto* dims = std::get_if<Dims>(&attribute);
                 dims != nullptr && std::ranges::any_of(*dims, &Dim::is_named)) {
        Ints sizes;
        for (const Dim& dim : *dims) sizes.push_back(dim.is_named() ? length_of(dim.name()) : dim.size());
        resolved.emplace_back(name, sizes);
      }
    }
    for (auto& [name, attribute] : resolved) node.attributes.set(name, std::move(attribute));
    node.inputs.resize(operand_count);
    return !resolved.empty();
  }

  int64_t length_of(const std::string& name) const {
    const auto entry = lengths_.find(name);
    if (entry == lengths_.end())
      fail("no input that this executable reads has a length named {}", quote(name));
    return entry->second;
  }

  static Tensors expand_gradients(const Call& call) {
    const std::vector<Tensor> inputs = part(call.operands(), 1);
    std::vector<Tensor> gradients = backpropagate({call[0]}, {full_like(call[0], 1)}, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!gradients[i].is_defined()) gradients[i] = zeros(call.graph(), type_of(inputs[i]));
    }
    return gradients;
  }

  Tensors translate(const Node& node) {
    for (const Value& input : node.inputs) {
      if (differentiated_.contains(input)) pinned_.insert(value_of(replay_[input]));
    }
    if (node.is("input")) return translate_input(node);
    if (node.is("write")) return translate_write(node);
    if (node.is("identity") && node.inputs.size() > 1) return translate_ordering(node);
    if (source_.training && node.op->train) return translate_training(node);
    Tensors results = replay_.copy(node);
    if (target_.optimizes() && results.size() == 1) return recognize(results[0], pinned_);
    return results;
  }

  Tensors translate_input(const Node& node) {
    const int64_t position = node.attributes.integer("position");
    if (const std::optional<Array>& contents = specialization_.contents[position])
      return Access::handle(graph_).constant(*contents);
    Node input = with_operands(node, {});
    input.attributes.set("shape", specialization_.shapes[position]);
    return add_node(graph_, std::move(input));
  }

  /// The variable after the writes that have been translated so far.
  Tensor latest(const Node& variable) const {
    const auto entry = written_.find(variable.id);
    return entry != written_.end() ? entry->second : replay_[Value{&source_.graph->nodes[variable.id]}];
  }

  /// The views that lead from a variable to `destination`, taken of `contents` instead.
  Tensor same_views(const Value& destination, Tensor contents) const {
    std::vector<const Node*> chain;
    for (const Node* node = destination.node; !node->is("variable"); node = node->inputs[0].node) {
      if (!node->is("write")) chain.push_back(node);
    }
    for (auto node = chain.rbegin(); node != chain.rend(); ++node) {
      std::vector<Tensor> operands = replay_[(*node)->inputs];
      operands[0] = contents;
      contents = add_node(graph_, with_operands(**node, operands))[0];
    }
    return contents;
  }

  Tensor translate_write(const Node& node) {
    const Node& variable = variable_behind(node.inputs[0]);
    const Tensor before = latest(variable);
    const Tensor destination = same_views(node.inputs[0], before);
    const Tensor after =
        write_through(before, destination, replay_[node.inputs[1]].broadcast_to(destination.shape()));
    written_[variable.id] = after;
    after_write_[&node] = after;
    return same_views(node.inputs[0], after);
  }

  /// `x.identity(after)`: a variable, or a view of one, is seen as the last of those writes left it.
  Tensor translate_ordering(const Node& node) const {
    const Node* base = node.inputs[0].node;
    while (base->op->window || base->is("write")) base = base->inputs[0].node;
    const Node* last_write = nullptr;
    if (base->is("variable")) {
      for (const Node* earlier : ancestors(node.inputs)) {
        if (earlier->is("write") && &variable_behind(earlier->inputs[0]) == base) last_write = earlier;
      }
    }
    return (last_write != nullptr ? same_views(node.inputs[0], after_write_.at(last_write))
                                  : replay_[node.inputs[0]])
        .identity();
  }

  Tensors translate_training(const Node& node) {
    std::vector<Tensor> operands = replay_[node.inputs];
    for (const int input : node.op->state_inputs) {
      if (node.inputs[input].node->is("variable")) operands[input] = latest(*node.inputs[input].node);
    }
    const Tensor evaluation = add_node(graph_, with_operands(node, operands))[0];
    Tensors results = node.op->train(call_of(evaluation));
    for (std::size_t next = node.results.size(); const int input : node.op->state_inputs) {
      if (node.inputs[input].node->is("variable")) written_[node.inputs[input].node->id] = results.at(next);
      ++next;
    }
    return results;
  }

  const Source& source_;
  const Specialization& specialization_;
  const Target& target_;
  const Evaluator& evaluate_;
  GraphRef graph_ = std::make_shared<GraphData>();
  Replay replay_;
  std::map<std::string, int64_t> lengths_;
  /// What gradients are asked of: in the source, and in the new graph.
  ValueSet differentiated_, pinned_;
  std::map<int, Tensor> written_;  ///< By the variable's node.
  std::unordered_map<const Node*, Tensor> after_write_;
};

}  // namespace

Dataflow specialize(const Source& source, const Specialization& specialization, const Target& target,
                    const Evaluator& evaluate) {
  return Specializer(source, specialization, target, evaluate).run();
}

Tensor write_through(const Tensor& base, const Tensor& destination, const Tensor& value) {
  std::vector<Tensor> chain = {destination};
  while (!chain.back().is(base)) chain.push_back(call_of(chain.back())[0]);

  // Compose the views into one window, so that the write costs only what it writes.
  Tensor target = base;
  Window window = Window::dense(sizes_of(base));
  Tensor offset;
  for (auto step = chain.rbegin() + 1; step != chain.rend(); ++step) {
    const Call call = call_of(*step);
    const Window own = call.node().op->window(call);
    std::optional<Window> composed = compose(own, window);
    if (!composed) {
      target = call[0];
      window = Window::dense(call.sizes(0));
      offset = {};
      composed = own;
    }
    if (call.node().is("dynamic_slice")) {
      const int axis = axis_of(call);
      const Tensor shift =
          checked_start(call[1], own.shape[axis], call.sizes(0)[axis]) * window.strides[axis];
      offset = offset.is_defined() ? offset + shift : shift;
    }
    window = *composed;
  }
  const Tensor changed = update(target, value, window, offset);
  return target.is(base) ? changed : write_through(base, target, changed);
}

}  // namespace plait::detail
