#pragma once

#include "plait/tensor.hpp"

namespace plait {

/// `maximum(x, 0)`.
Tensor relu(const Tensor& x, Site = {});
/// `x` where it is positive, else `slope * x`.
Tensor leaky_relu(const Tensor& x, double slope = 0.01, Site = {});
/// `1 / (1 + exp(-x))`.
Tensor sigmoid(const Tensor& x, Site = {});
/// `x * sigmoid(x)`.
Tensor swish(const Tensor& x, Site = {});
/// `x` times the normal distribution function: exact, or in its tanh form.
Tensor gelu(const Tensor& x, bool approximate = false, Site = {});
/// `log(1 + exp(x))`, without overflow.
Tensor softplus(const Tensor& x, Site = {});
/// A row that is all -inf gives NaN.
Tensor softmax(const Tensor& x, std::int64_t axis = -1, Site = {});
Tensor log_softmax(const Tensor& x, std::int64_t axis = -1, Site = {});

}  // namespace plait
