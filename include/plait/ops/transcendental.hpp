#pragma once

#include "plait/tensor.hpp"

// For floating point. An argument outside a function's domain gives NaN.
namespace plait {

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
