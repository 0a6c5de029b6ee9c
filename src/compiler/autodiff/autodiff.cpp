#include <algorithm>

#include "compiler/autodiff/levels.hpp"
#include "compiler/autodiff/recomputation.hpp"
#include "compiler/control_flow.hpp"
#include "ops/build.hpp"
#include "ops/math/quantized_matmul.hpp"

namespace plait::detail {
namespace {

/// Sums a gradient over the axes that its operand was broadcast along.
Tensor unbroadcast(const Tensor& gradient, const TensorType& operand) {
  if (gradient.shape() == operand.shape) return gradient;
  const int added = gradient.rank() - operand.rank();
  Ints axes;
  for (int axis = 0; axis < gradient.rank(); ++axis) {
    if (axis < added || gradient.dim(axis) != operand.shape[axis - added]) axes.push_back(axis);
  }
  return gradient.sum(axes).reshape(operand.shape);
}

/// The gradient of a slice is padded with zeros. Where a sum of those tiles an axis, it is a concatenation.
Tensor with_slices_joined(const Tensor& sum) {
  if (!sum.is_defined() || !node_of(sum).is(Op::add)) return sum;
  std::vector<Tensor> terms = {sum};
  while (node_of(terms.back()).is(Op::add) && node_of(call_of(terms.back())[1]).is(Op::update)) {
    const Call both = call_of(terms.back());
    terms.back() = both[1];
    terms.push_back(both[0]);
  }
  const auto is_padded = [](const Tensor& x) {
    return node_of(x).is(Op::update) && !call_of(x).has(2) && single_number(call_of(x)[0]) == 0.0;
  };
  if (!std::ranges::all_of(terms, is_padded)) return sum;
  const OpenWindow whole = OpenWindow::dense(lengths_of(sum));
  const Lengths first = window_of(node_of(terms[0])).shape;
  const auto axis = static_cast<int>(std::ranges::mismatch(whole.shape, first).in1 - whole.shape.begin());
  if (first.size() != whole.shape.size() || axis == sum.rank()) return sum;
  std::vector<Tensor> pieces;
  Length covered = 0;
  while (!terms.empty()) {
    const auto next = std::ranges::find_if(terms, [&](const Tensor& x) {
      const OpenWindow window = window_of(node_of(x));
      return window.shape.size() == first.size() &&
             window == whole.sliced(axis, {covered, window.shape[axis], 1});
    });
    if (next == terms.end()) return sum;
    pieces.push_back(call_of(*next)[1]);
    covered += lengths_of(pieces.back())[axis];
    terms.erase(next);
  }
  return covered == whole.shape[axis] ? concat(pieces, axis) : sum;
}

std::vector<Tensor> sweep_back(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds,
                               const std::vector<Tensor>& inputs, ValueSet levels);

/// Differentiates a fresh copy of the decomposition. Lowering later merges it with the forward one.
std::vector<Tensor> through_decomposition(const GraphRef& graph, const Node& node,
                                          const std::vector<Tensor>& gradients, const ValueSet& varies) {
  if (!node.op->decompose) fail("{} has no gradient", node.op->name());
  const Call call(graph, node);
  std::vector<Tensor> operands = call.operands();
  ValueSet levels;
  for (int i = 0; i < call.size(); ++i) {
    const bool is_level = is_integer(call.dtype(i)) && varies.contains(node.inputs[i]);
    // Stand-ins keep operands apart that are one tensor, or that depend on each other.
    if (call.has(i) && (is_floating(call.dtype(i)) || is_level)) operands[i] = operands[i].identity();
    if (is_level) levels.insert(value_of(operands[i]));
  }
  Node copy = with_operands(node, operands);
  copy.results = node.results;
  return sweep_back(node.op->decompose(Call(graph, copy)), gradients, operands, std::move(levels));
}

/// The gradients of a node's operands. The only integers that vary are levels.
std::vector<Tensor> through(const Backward& backward, const std::vector<Tensor>& gradients,
                            const ValueSet& varies) {
  const Node& node = backward.node();
  const auto is_level = [&](const Value& value) {
    return is_integer(value.type().dtype) && varies.contains(value);
  };
  if (is_control_flow(node)) {
    if (std::ranges::any_of(node.inputs, is_level))
      fail("a gradient cannot follow quantised integers into a body; dequantise them outside it");
    std::vector<bool> wanted;
    for (const Value& input : node.inputs) wanted.push_back(varies.contains(input));
    return control_flow_gradient(backward, wanted);
  }
  const bool gives_levels = is_level(value_of(backward.result()));
  if ((gives_levels && !node.is_one_of({Op::quantize, Op::quantize_by_table})) ||
      (node.is(Op::cast) && is_level(node.inputs[0])))
    return through_levels(backward, gradients, varies);
  const bool has_rule =
      node.op->gradient &&
      std::ranges::none_of(part(node.inputs, node.op->operands_with_gradient_rule),
                           [&](const Value& input) { return varies.contains(input); }) &&
      std::ranges::none_of(part(gradients, node.op->results_with_gradient_rule), &Tensor::is_defined);
  if (has_rule) return node.op->gradient(backward);
  std::vector<Tensor> parts = through_decomposition(Access::graph(backward.graph()), node, gradients, varies);
  // A position in a table stands for the entry itself.
  if (node.is(Op::dequantize_by_table)) parts[0] = gradients[0].to(f32);
  return parts;
}

std::vector<Tensor> sweep_back(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds,
                               const std::vector<Tensor>& inputs, ValueSet levels) {
  const GraphRef graph = Access::graph(outputs.at(0));
  ValueSet varies;
  int first_id = std::numeric_limits<int>::max();
  for (const Tensor& input : inputs) {
    if (!input.is_defined() || node_of(input).is(Op::none)) continue;
    if (!is_floating(input.dtype()) && !levels.contains(value_of(input))) continue;
    varies.insert(value_of(input));
    first_id = std::min(first_id, node_of(input).id);
  }

  std::vector<Value> roots(outputs.size());
  std::ranges::transform(outputs, roots.begin(), value_of);
  std::vector<Node*> path;
  for (Node* node : ancestors(roots, [&](const Node& node) { return node.id > first_id; })) {
    if (std::ranges::none_of(node->inputs, [&](const Value& input) { return varies.contains(input); }))
      continue;
    path.push_back(node);
    find_levels(*node, levels);
    for (int i = 0; i < std::ssize(node->results); ++i) {
      if (is_floating(node->results[i].dtype) || levels.contains({node, i})) varies.insert({node, i});
    }
  }

  ValueMap<Tensor> sums;
  const auto accumulate = [&](const Value& value, const Tensor& gradient) {
    if (!gradient.is_defined() || !varies.contains(value)) return;
    const Tensor term = unbroadcast(gradient, value.type());
    Tensor& sum = sums[value];
    sum = sum.is_defined() ? sum + term : term;
  };
  for (std::size_t i = 0; i < outputs.size(); ++i) accumulate(roots[i], seeds[i]);

  Recomputation recomputation(graph, varies);
  const auto own_origin = graph->origin;
  for (auto step = path.rbegin(); step != path.rend(); ++step) {
    Node& node = **step;
    std::vector<Tensor> results;
    std::vector<Tensor> gradients;
    for (int i = 0; i < std::ssize(node.results); ++i) {
      results.push_back(Access::tensor(graph, &recomputation.latest(node), i));
      gradients.push_back(with_slices_joined(sums[{&node, i}]));
    }
    if (std::ranges::none_of(gradients, &Tensor::is_defined)) continue;
    graph->origin = node.origin;
    if (node.is(Op::recomputed)) recomputation.repeat(node);
    if (node.is(Op::unpack_4bit) && node.inputs[0].node->is(Op::pack_4bit)) {
      accumulate(node.inputs[0].node->inputs[0], gradients[0]);
      continue;
    }
    const std::vector<Tensor> parts =
        through(Backward(Call(graph, recomputation.latest(node)), results, gradients), gradients, varies);
    for (std::size_t i = 0; i < std::min(parts.size(), node.inputs.size()); ++i) {
      accumulate(node.inputs[i], parts[i]);
      // Fused into a later reader, a gradient would keep the recomputed values alive until then.
      Tensor& sum = sums[node.inputs[i]];
      if (sum.is_defined() && recomputation.is_inside(node) && !recomputation.is_inside(*node.inputs[i].node))
        sum = sum.contiguous();
    }
  }
  graph->origin = own_origin;

  std::vector<Tensor> found(inputs.size());
  std::ranges::transform(inputs, found.begin(), [&](const Tensor& input) { return sums[value_of(input)]; });
  return found;
}

}  // namespace

std::vector<Tensor> backpropagate(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds,
                                  const std::vector<Tensor>& inputs) {
  return sweep_back(outputs, seeds, inputs, {});
}

}  // namespace plait::detail
