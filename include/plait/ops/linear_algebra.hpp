#pragma once

#include "plait/tensor.hpp"

namespace plait {

/// The matrix product over the last two axes, with NumPy's rules for vectors and batch axes.
Tensor matmul(const Tensor& a, const Tensor& b, Site = {});

}  // namespace plait
