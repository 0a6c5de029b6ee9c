#include <algorithm>

#include "compiler/passes.hpp"
#include "ops/build.hpp"

namespace plait::detail {
namespace {

/// Anything smaller is cheaper to compute on every run than to keep track of.
constexpr int64_t smallest_prepared = 256;
/// A value much larger than the weights behind it, such as a mask, is not worth its memory, unless it is
/// asked to be stored.
constexpr int64_t most_growth = 4;

/// The operands count too: a small sum of a large weight is much work.
bool is_large(const Node& node) {
  return node.results[0].size() >= smallest_prepared ||
         std::ranges::any_of(node.inputs,
                             [](const Value& input) { return input.type().size() >= smallest_prepared; });
}

/// A name for the value that is the same in every plan, or nothing if it should not be prepared.
std::optional<std::string> key_of(const Value& value) {
  std::string text;
  int64_t weight_count = 0;
  std::unordered_map<const Node*, std::size_t> positions;
  for (const Node* node : ancestors({value})) {
    if (node->is("constant") || node->is("variable")) weight_count += node->results[0].size();
    text += format("{} {} ", node->op->name, reinterpret_cast<std::uintptr_t>(node->variable.get()));
    for (const Value& input : node->inputs) text += format("{}.{} ", positions.at(input.node), input.index);
    append_identity(node->attributes, text);
    positions.emplace(node, positions.size());
  }
  if (value.type().size() > most_growth * weight_count && !value.node->is("contiguous")) return std::nullopt;
  return digest(text);
}

}  // namespace

std::vector<Preparation> extract_preparations(Lowered& lowered, const Target& target) {
  if (!target.optimizes()) return {};
  const std::vector<Node*> nodes = ancestors(lowered.results());
  std::vector<bool> is_read_by_runs(lowered.graph->nodes.size());
  std::vector<Preparation> preparations;
  // From the last node back, so that each preparation still sees everything that it is made from.
  for (auto step = nodes.rbegin(); step != nodes.rend(); ++step) {
    Node& node = **step;
    const bool is_weight = lowered.is_weight[node.id];
    if (is_weight && !is_read_by_runs[node.id]) continue;
    const bool is_work =
        node.op->kind != OpKind::source && node.op->kind != OpKind::view && node.results.size() == 1;
    const auto key = is_weight && is_work && is_large(node) ? key_of({&node}) : std::nullopt;
    if (!key) {
      for (const Value& input : node.inputs) is_read_by_runs[input.node->id] = true;
      continue;
    }
    preparations.push_back(
        {*key, std::make_shared<Program>(schedule({.graph = lowered.graph, .outputs = {{&node}}}, target))});
    node.op = &find_op("prepared");
    node.inputs.clear();
    node.attributes = {{"position", std::ssize(preparations) - 1}};
  }
  return preparations;
}

}  // namespace plait::detail
