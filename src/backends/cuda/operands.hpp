#pragma once

#include "ops/build.hpp"

// For the rewrites that turn a composite into an operation of this back end's own.
namespace plait::detail::cuda {

/// How a step that takes strides will find `x` in its buffer.
inline Window window_in_memory(const Tensor& x) {
  return node_of(x).op->kind == OpKind::view ? window_of(node_of(x)) : Window::dense(sizes_of(x));
}

/// `x`, stored in its own order. That happens once if it is a weight.
inline Tensor densely(const Tensor& x) {
  const Window window = window_in_memory(x);
  return window.offset == 0 && window.is_contiguous() ? x : x.contiguous();
}

/// `apply_all` for an operation that is in no table.
inline Tensors apply_own(const OpDef& op, const std::vector<Tensor>& operands, Attributes attributes) {
  const GraphRef& graph = Access::graph(operands[0]);
  Node node = {.op = &op, .attributes = std::move(attributes), .origin = graph->origin};
  for (const Tensor& operand : operands)
    node.inputs.push_back(value_of(operand.is_defined() ? operand : apply_in(graph, "none", {}, {}, {})[0]));
  return add_node(graph, std::move(node));
}

}  // namespace plait::detail::cuda
