#include "compiler/compiler.hpp"

#include <algorithm>

#include "compiler/passes.hpp"

namespace plait::detail {
namespace {

void check_tensors(const std::vector<Tensor>& outputs, const std::vector<Tensor>& updates) {
  const std::vector<Tensor> all = joined(outputs, updates);
  if (all.empty()) fail("compile: there are no outputs and no updates");
  for (std::size_t i = 0; i < all.size(); ++i) {
    const bool is_update = i >= outputs.size();
    const std::string role = is_update ? format("update {}", i - outputs.size()) : format("output {}", i);
    if (!all[i].is_defined()) fail("compile: {} is an undefined tensor", role);
    if (all[i].graph() != all[0].graph()) fail("compile: {}, {}, belongs to another graph", role, all[i]);
    const Node* node = &node_of(all[i]);
    while (node->is("identity")) node = node->inputs[0].node;
    if (is_update && !node->is("write")) {
      fail("compile: {} is not a write, but node {}; use assign or move_to", role, quote(node->origin->name));
    }
  }
}

/// Marks the inputs whose contents reach a deferred attribute.
void find_shape_inputs(Source& source) {
  for (const Node& node : source.graph->nodes) {
    for (const auto& [name, attribute] : node.attributes) {
      const auto* deferred = std::get_if<Deferred>(&attribute);
      if (deferred == nullptr) continue;
      const auto reads_contents = [](const Node& reader) { return !reader.is("shape_of"); };
      for (const Node* leaf : ancestors({node.inputs[deferred->input]}, reads_contents)) {
        if (leaf->is("variable")) {
          throw node.origin->error(format("{} must be known before the run, but depends on variable {}", name,
                                          quote(leaf->origin->name)));
        }
        if (leaf->is("input")) source.inputs[leaf->attributes.integer("position")].decides_shape = true;
      }
    }
  }
}

}  // namespace

std::vector<Value> Dataflow::results() const {
  std::vector<Value> values = outputs;
  for (const Write& write : writes) values.push_back(write.value);
  return values;
}

Source capture(const std::vector<Tensor>& outputs, const std::vector<Tensor>& updates,
               std::optional<bool> training) {
  check_tensors(outputs, updates);
  std::vector<Value> roots;
  for (const Tensor& tensor : joined(outputs, updates)) roots.push_back(value_of(tensor));

  Source source{.graph = std::make_shared<GraphData>()};
  bool has_optimizer = false;
  Replay replay(source.graph);
  replay.run(ancestors(roots), [&](const Node& node) {
    Node copy = with_operands(node, replay[node.inputs]);
    copy.results = node.results;
    if (node.is("input")) {
      copy.attributes.set("position", std::ssize(source.inputs));
      source.inputs.push_back({node.origin->name, node.results[0]});
    }
    if (node.variable) source.variables.push_back(node.variable);
    has_optimizer |= node.is("write") && node.attributes.flag("optimizer");
    return append_node(source.graph, std::move(copy));
  });
  for (const Tensor& output : outputs) source.outputs.push_back(value_of(replay[value_of(output)]));
  for (const Tensor& update : updates) source.updates.push_back(value_of(replay[value_of(update)]));
  source.training = training.value_or(has_optimizer);
  find_shape_inputs(source);
  return source;
}

Program make_program(const Source& source, const Specialization& specialization, const Target& target,
                     const Evaluator& evaluate) {
  Lowered lowered = lower(specialize(source, specialization, target, evaluate), target, evaluate,
                          specialization.bound_variables);
  std::vector<Preparation> prepared = extract_preparations(lowered, target);
  Program program = schedule(lowered, target);
  program.prepared = std::move(prepared);
  return program;
}

}  // namespace plait::detail
