#pragma once

#include "backends/cuda/vendor/library_call.hpp"
#include "ir/operation.hpp"

// Attention that never stores its scores, as this back end's own operations:
//
// "attend"  (q [B...,M,D], k [B...,N,D], v [B...,N,E], mask? [B...,M,N], key_ends? [B...,M],
//            open_keys? [B...,M], seen? [B...,M,N])
//     {as "attention", heads_inside} -> output [B...,M,E], statistics? f32 [2,B...,M]
//     The rows of q, k and v are runs of aligned vectors. With `is_causal` there is no mask. With
//     `heads_inside`, the last batch axis of the output follows M instead. A query's mask is zero for its
//     first `open_keys`. The ends only say where a block may stop: `seen` has every hidden key before that.
// "attend_backward"  (the same seven, output, output gradient, statistics) {the same}
//     -> the gradients of q, k and v, each with its axes as the output has them. For 16-bit types.
namespace plait::detail::cuda {

namespace attend {
enum Input : std::uint8_t { q, k, v, mask, key_ends, open_keys, seen, output, gradient, statistics };
}

/// For `Target::rewrite`, on an "attention" or an "attention_gradient".
std::optional<Tensors> rewrite_attention(const Call& call);

Launches attention_launches(const CallStep& step, const StepContext& context);
Launches attention_gradient_launches(const CallStep& step, const StepContext& context);
/// Nothing if the sequences are short or masked, or cuDNN is not installed or has no engine for the step.
std::optional<LibraryWork> library_attention(const CallStep& step, const StepContext& context,
                                             const LibraryContext& library);

/// Whether a block takes one query of a head, rather than a tile of them.
inline bool attends_by_row(DType dtype, const Length& queries) { return dtype == f32 || queries == 1; }
template <class List>
auto rows_of(const List& shape) {
  return shape[shape.size() - 2];
}
/// A dense result of those operations, as `[B..., rows, columns]`.
Window result_window(const Shape& shape, bool heads_inside);

}  // namespace plait::detail::cuda
