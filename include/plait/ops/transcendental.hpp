#pragma once

#include "plait/tensor.hpp"

// For floating point. An argument outside a function's domain gives NaN.
namespace plait {

/// 2, or 10, to the power of `x`.
Tensor exp2(const Tensor& x, Site = {});
Tensor exp10(const Tensor& x, Site = {});
/// The logarithm to base 2, or 10.
Tensor log2(const Tensor& x, Site = {});
Tensor log10(const Tensor& x, Site = {});
/// The angle of the point `(x, y)`, from -pi to pi.
Tensor atan2(const Operand& y, const Operand& x);
Tensor tan(const Tensor& x, Site = {});
Tensor asin(const Tensor& x, Site = {});
Tensor acos(const Tensor& x, Site = {});
Tensor atan(const Tensor& x, Site = {});
Tensor sinh(const Tensor& x, Site = {});
Tensor cosh(const Tensor& x, Site = {});
Tensor asinh(const Tensor& x, Site = {});
Tensor acosh(const Tensor& x, Site = {});
Tensor atanh(const Tensor& x, Site = {});
/// `log(1 + exp(x))`, without overflow.
Tensor softplus(const Tensor& x, Site = {});

}  // namespace plait
