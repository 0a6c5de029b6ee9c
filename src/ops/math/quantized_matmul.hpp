#pragma once

#include "ir/operation.hpp"

// What the compiler makes of products on quantised values, for back ends to claim.
//
// "quantized_matmul"  (x [M,K], weights [K,N], scale [G,N], zero_point? [G,N])
//                     {block_size, bits, columns, rounds_activations?} -> [M,N]
//     `result[m,n] = sum over k of x[m,k] * (weights[k,n] - zero_point[g,n]) * scale[g,n]`, where `g` is
//     `k / block_size`; with one scale a column, `block_size` is K. `x`, `scale` and the result have one
//     floating-point type. `weights` and `zero_point` are `i8` or `u8`. If `bits` is 4, not 8, every weight
//     fits in four bits of that signedness. No length is 0, and `columns` is N. The shape rule reads only `x`
//     and `columns`, so a back end may rewrite the node with the other operands packed as it likes, and an
//     attribute of its own that says so. It must then claim it.
// "quantized_matmul_gradient"  (gradient [M,N], the same weights...) {the same, depth} -> [K,M]
//     The transpose of the gradient of `x`. A back end may rewrite it in the same way.
// "integer_matmul"  (a, b, a_zero_point?, b_zero_point?) -> i32
//     The exact "matmul" of two operands of `i8` or `u8`, each less a zero point of its type. Those broadcast
//     against their operands and do not vary along the depth. Both operands have two axes or more.
// "integer_convolution"  (x, weight, x_zero_point?, weight_zero_point?) {as "convolution"} -> i32
//     The same for a "convolution", where the padding stands for 0. `x` has one zero point, and the weight
//     one or `[O,1,...]`. With one group, it is made only for a target that `multiplies_integers`, which must
//     rewrite it.
// "range_with_zero"  (x) -> `minimum(x.min(), 0)`, `maximum(x.max(), 0)`
//     What dynamic quantisation starts from.
namespace plait::detail {

inline bool is_byte(DType dtype) { return dtype == i8 || dtype == u8; }

/// What makes a level of this type unsigned.
inline int64_t level_offset(DType dtype, int64_t bits) { return dtype == i8 ? int64_t{1} << (bits - 1) : 0; }

/// The number that `x` repeats, if it is one constant in another shape.
std::optional<double> single_number(const Tensor& x);

/// Whether `x` holds elements of what `unpack_4bit` gave.
bool is_unpacked_4bit(const Tensor& x);

}  // namespace plait::detail
