#pragma once

#include "ops/build.hpp"

// Where operands lie in memory, for the rewrites that suit an operation to a back end's kernels.
namespace plait::detail {

/// How a step that takes strides will find `x` in its buffer.
inline OpenWindow window_in_memory(const Tensor& x) {
  return node_of(x).is(Op::view) ? window_of(node_of(x)) : OpenWindow::dense(lengths_of(x));
}

/// `x`, stored in its own order. That happens once if it is a weight.
inline Tensor densely(const Tensor& x) {
  const OpenWindow window = window_in_memory(x);
  return window.offset == 0 && window.is_contiguous() ? x : x.contiguous();
}

/// Joins parts in the order that they all lie in, so that the channels stay last through a concatenation.
std::optional<Tensors> concat_in_memory_order(const Call& call);

/// `apply_all` for one of a back end's own operations, which are in no table.
inline Tensors apply_own(const OpDef& op, const std::vector<Tensor>& operands, Attributes attributes) {
  return apply_in(Access::graph(operands[0]), op, operands, std::move(attributes), {});
}

}  // namespace plait::detail
