#include <algorithm>

#include "compiler/passes.hpp"
#include "ops/control/bodies.hpp"

namespace plait::detail {
namespace {

/// Anything smaller is cheaper to compute on every run than to keep track of.
constexpr int64_t smallest_prepared = 256;
/// A value much larger than the weights behind it, such as a mask, is not worth its memory, unless it is
/// asked to be stored.
constexpr double most_growth = 4;
/// Preparing is part of loading a file, so it stays in proportion to the graph. The rest is left to runs.
constexpr double least_budget = 1 << 27, budget_per_weight = 256, budget_per_node = 4096, work_per_node = 256;

/// The operands count too: a small sum of a large weight is much work.
bool is_large(const Node& node) {
  return node.results[0].size() >= smallest_prepared ||
         std::ranges::any_of(node.inputs,
                             [](const Value& input) { return input.type().size() >= smallest_prepared; });
}

bool widens_vector(const Node& node) {
  return node.is(Op::cast) && is_half(node.inputs[0].type().dtype) && node.results[0].dtype == f32 &&
         std::ranges::count_if(node.results[0].shape, [](const Dim& length) { return length != 1; }) == 1;
}

double weights_in(const Node& node) {
  return node.is(Op::constant) || node.is(Op::variable) ? static_cast<double>(node.results[0].size()) : 0;
}

/// The elements that computing a node goes through.
double work_of(const Node& node) {
  if (node.op->kind == OpKind::view) return 0;
  int64_t count = node.results[0].size();
  for (const Value& input : node.inputs) count = std::max(count, input.type().size());
  return static_cast<double>(count);
}

/// A name for the value that is the same in every plan, or nothing if it should not be prepared. Both the
/// search and the work are taken from `budget`.
std::optional<std::string> key_of(const Value& value, double& budget) {
  if (budget <= 0) return std::nullopt;
  std::string text;
  double weight_count = 0, work = 0;
  std::unordered_map<const Node*, std::size_t> positions;
  for (const Node* node : ancestors({value})) {
    budget -= work_per_node;
    weight_count += weights_in(*node);
    work += work_of(*node);
    text += format("{} {} ", node->op->name(), reinterpret_cast<std::uintptr_t>(node->variable.get()));
    for (const Value& input : node->inputs) text += format("{}.{} ", positions.at(input.node), input.index);
    append_identity(node->attributes, text);
    positions.emplace(node, positions.size());
  }
  const bool grows = static_cast<double>(value.type().size()) > most_growth * weight_count;
  if ((grows && !value.node->is(Op::contiguous)) || work > budget) return std::nullopt;
  budget -= work;
  return digest(text);
}

/// In a graph of its own, since scheduling takes time for every node of the graph.
Dataflow alone(const Tensor& tensor) {
  const Subgraph copy =
      Tracer(Access::graph(tensor)).lift({{tensor}}, [](const Node&) { return true; }).bodies[0];
  return {.graph = copy.graph, .outputs = copy.results};
}

}  // namespace

std::vector<Preparation> extract_preparations(Lowered& lowered, const Target& target) {
  if (!target.optimizes()) return {};
  const std::vector<Node*> nodes = ancestors(lowered.results());
  std::vector<bool> is_read_by_runs(lowered.graph->nodes.size());
  // Whether a value is on its way to 16 bits through elementwise work alone.
  std::vector<bool> is_narrowed(is_read_by_runs.size());
  double budget = least_budget;
  for (const Node* node : nodes) budget += budget_per_node + budget_per_weight * weights_in(*node);
  std::vector<Preparation> preparations;
  // From the last node back, so that each preparation still sees everything that it is made from.
  for (auto step = nodes.rbegin(); step != nodes.rend(); ++step) {
    Node& node = **step;
    const bool is_weight = lowered.is_weight[node.id];
    if (is_weight && !is_read_by_runs[node.id]) continue;
    const bool is_work = node.op->kind != OpKind::source && node.op->kind != OpKind::view &&
                         node.results.size() == 1 &&
                         !(target.widens_as_it_reads() && is_narrowed[node.id] && widens_vector(node));
    const auto key = is_weight && is_work && is_large(node) ? key_of({&node}, budget) : std::nullopt;
    if (!key) {
      const bool narrows = node.op->kind == OpKind::elementwise
                               ? is_narrowed[node.id] || is_half(node.results[0].dtype)
                               : is_narrowed[node.id] && node.op->kind == OpKind::view;
      for (const Value& input : node.inputs) {
        is_read_by_runs[input.node->id] = true;
        if (narrows) is_narrowed[input.node->id] = true;
      }
      continue;
    }
    const Dataflow work = alone(tensor_of(lowered.graph, {&node}));
    Program program = instantiate(schedule(work, target), {}, target).value();
    program.drafts.clear();  // It is loaded once at most, and they would last as long as the plan.
    preparations.push_back({*key, std::make_shared<Program>(std::move(program))});
    node.op = &find_op(Op::prepared);
    node.inputs.clear();
    node.attributes = {{"position", std::ssize(preparations) - 1}};
  }
  return preparations;
}

}  // namespace plait::detail
