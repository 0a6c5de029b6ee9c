#pragma once

#include "plait/tensor.hpp"

// `complex64` tensors also take part in `+`, `-`, `*`, `/`, `==`, `!=`, `matmul`, `abs`, `square`,
// `reciprocal`, `exp`, `log`, `sqrt`, sums, means, `where`, and whatever only moves elements. The gradient
// for a complex tensor is that for its real part plus `i` times that for its imaginary part, as in PyTorch.
namespace plait {

/// `real + imag * i`, from two `f32` operands that broadcast.
Tensor complex(const Operand& real, const Operand& imag);
/// The parts, as `f32`.
Tensor real(const Tensor& x, Site = {});
Tensor imag(const Tensor& x, Site = {});
Tensor conjugate(const Tensor& x, Site = {});
/// `real * real + imag * imag`, as `f32`.
Tensor squared_magnitude(const Tensor& x, Site = {});

}  // namespace plait
