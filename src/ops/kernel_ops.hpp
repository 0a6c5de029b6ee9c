#pragma once

#include <array>
#include <optional>

#include "ir/operation.hpp"
#include "plait/ops/recurrent.hpp"

// The operations that back ends implement by hand. Public operations reduce to these canonical forms.
//
// Every back end implements the primitives:
//
// "reinterpret"  (x) {dtype} -> a copy of the same bytes
// "scatter_add"  (base [P,n,Q], indices [P,m,Q], updates [P,m,Q]) -> [P,n,Q]
//     `result[p, indices[p,j,q], q] += updates[p,j,q]` on a copy of `base`, in the order of j. Floating point
//     only. The `i64` indices are known to be in range. Operands have any strides, 0 included.
// "top_k_rows"  (x [rows,n]) {k, largest} -> values [rows,k], `i64` indices [rows,k]
//     Any element type, and 1 <= k <= n. Values keep their bits.
//
// The others are composites, which a back end claims for the types and sizes that it has a kernel for:
//
// "hamming_rows"  (a [B,M,K], b [B,N,K]) {dtype} -> [B,M,N]
//     Any integer type: a row is just `K * size_of(type)` bytes.
// "hamming_top_k"  (a, b) {dtype, k, largest} -> distances [B,M,k], `i64` indices [B,M,k]
//     Only made by `fuse_hamming_top_k`, and then it must be claimed.
// "attention", "attention_gradient": see `ops/nn/fused_attention.hpp`.
// "convolution_gradient"  (x, weight, gradient) {as "convolution"} -> the gradients of x and weight
// "resize_gradient"  (x, gradient) {as "resize"} -> the gradient of x
// "max_pool", "max_pool_gradient": see `PoolGeometry`.
// "gru_loop", "gru_loop_gradient": see `GruCell`.
namespace plait::detail {

/// For `Target::rewrite`: turns a "top_k_rows" of a "hamming_rows" into one "hamming_top_k".
std::optional<Tensors> fuse_hamming_top_k(const Call& call);

/// A window that slides over the last four axes of `[B,D0,D1,D2,D3]`. The axes are in memory order, so NCHW
/// has a kernel of `{1,1,h,w}` and NHWC one of `{1,h,w,1}`. Every window holds at least one element of the
/// input.
///
/// "max_pool"  (x) {geometry, index_dtype} -> values, indices. The indices are optional.
/// "max_pool_gradient"  (gradient, indices) {geometry, optional limit} -> shaped as x
///     Sums in `compute_type`, in a fixed order. With a check, an index that names no element of its own
///     window fails the run; without, the indices are known to be right.
template <class Int>
struct BasicPoolGeometry {
  using Four = std::array<Int, 4>;

  Four input;
  Four output;
  Four kernel;
  Four strides;
  Four dilations;
  Four before;
  /// An index is the sum of these times the winner's coordinates: in the window if `local`, else in the
  /// input.
  Four index_weights;
  bool local = false;

  static BasicPoolGeometry of(const Attributes& attributes);
  Attributes attributes() const;
};
using PoolGeometry = BasicPoolGeometry<int64_t>;
using OpenPoolGeometry = BasicPoolGeometry<Length>;

/// Whether it is the time loop of a GRU, an LSTM or an RNN, going forward; or the gradient of one.
inline bool is_time_loop(Op op) { return op == Op::gru_loop || op == Op::lstm_loop || op == Op::rnn_loop; }
inline bool is_time_loop_gradient(Op op) {
  return op == Op::gru_loop_gradient || op == Op::lstm_loop_gradient || op == Op::rnn_loop_gradient;
}

/// The time loop of a GRU with `D` directions. The second direction runs backward, as does the only one if
/// `reverse`. Operands marked ? may be left out, and results marked ? are optional. `lengths` is `i64 [N]`,
/// known to be in range.
///
/// "gru_loop"  (projected [T,N,D,3H], recurrent [D,3H,H], init_state [N,D,H], secondary_bias? [D,H],
///              mask? [T,N,D,H], lengths?)
///     -> output? [T,N,D,H], last_state? [N,D,H], gates? [T,N,D,3H], candidate? [T,N,D,H]
///     `projected` includes the bias. `gates` are z, r and o after activation, in the order of the weights.
///     `candidate` is `u @ Ro' + secondary_bias` with `reset_after`, and is never asked for without. Past a
///     sequence's length, output, gates and candidate are 0.
/// "gru_loop_gradient"  (recurrent, previous [T,N,D,H], gates, candidate?, output_gradient? [T,N,D,H],
///                       state_gradient? [N,D,H], mask?, lengths?)
///     -> projected_gradient [T,N,D,3H], init_gradient [N,D,H]
///     `previous` is the state that each step started from, before the mask. `candidate` is given exactly
///     with `reset_after`. Past a sequence's length the projected gradient is 0 and the output gradient is
///     ignored. Derivatives come from the activated value y: relu `y > 0`, hard sigmoid `0.2` where `0 < y <
///     1`.
struct GruCell {
  bool reverse = false;
  bool reset_gate_first = false;
  bool reset_after = false;
  bool flip_z = false;
  GateActivation update = GateActivation::sigmoid;
  GateActivation reset = GateActivation::sigmoid;
  GateActivation output = GateActivation::tanh;

  /// The positions of the gates along a `3H` axis, in units of `H`. The output gate is always 2.
  int update_block() const { return reset_gate_first ? 1 : 0; }
  int reset_block() const { return reset_gate_first ? 0 : 1; }
  bool runs_backward(int64_t direction) const { return direction == 1 || reverse; }

  static GruCell of(const Attributes& attributes);
  Attributes attributes() const;
};

}  // namespace plait::detail
