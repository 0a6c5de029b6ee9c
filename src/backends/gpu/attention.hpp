#pragma once

#include "backends/gpu/vectors.hpp"

// Attention that never stores its scores, as a GPU's own operations:
//
// "attend"  (q [B...,M,D], k [B...,N,D], v [B...,N,E], mask? [B...,M,N], key_ends? [B...,M],
//            open_keys? [B...,M], seen? [B...,M,N])
//     {as "attention", inner_heads} -> output [B...,M,E], statistics? f32 [2,B...,M]
//     The rows of q, k and v are runs of aligned vectors. With `is_causal` there is no mask. The last
//     `inner_heads` batch axes of the output follow M instead. A query's mask is zero for its
//     first `open_keys`. The ends only say where a block may stop: `seen` has every hidden key before that.
// "attend_backward"  (the same seven, output, output gradient, statistics) {the same}
//     -> the gradients of q, k and v, each with its axes as the output has them. For 16-bit types.
namespace plait::detail::gpu {

namespace attend {
enum Input : std::uint8_t { q, k, v, mask, key_ends, open_keys, seen, output, gradient, statistics };
}

const OpDef& attend_operation();
/// The attributes of an "attention" or its gradient, with "inner_heads".
Attributes with_result_order(const Call& call);
/// Permutes a result of those operations to `[B..., rows, columns]`.
Ints result_order(int64_t rank, const Attributes& attributes);
/// The type of a result that is as an operand, but for its width.
TensorType result_like(const Call& call, int input, const Length& width);
/// A dense result, as `[B..., rows, columns]`.
Window result_window(const Shape& shape, const Attributes& attributes);

template <class List>
auto rows_of(const List& shape) {
  return shape[shape.size() - 2];
}

}  // namespace plait::detail::gpu
