#pragma once

#include "ir/operation.hpp"

// The CPU's kernels compute in `f32`, and rounding between them costs more than 16 bits save. So their
// results pass on unrounded, through plain arithmetic and the layers of a network, until something needs the
// 16 bits.
namespace plait::detail::cpu {

/// The same operation on `f32` or 32-bit integers, for the kernels that have no narrow form.
Tensors in_wider_type(const Call& call, DType wide);
/// `x` as a `dtype`. Later arithmetic may skip that rounding.
Tensor loosely_rounded(const Tensor& x, DType dtype);
/// For `Target::rewrite`, on arithmetic that reads such a value.
std::optional<Tensors> without_rounding(const Call& call,
                                        const std::function<bool(const Tensor&)>& is_weight);

}  // namespace plait::detail::cpu
