#pragma once

#include "backends/cuda/convolution/convolution.hpp"

// Exact `f32` convolutions by Winograd's method, which takes a quarter of the multiplications: 36 matrix
// products between two operations of this back end's own. `winograd.cu` explains their planes.
//
// "winograd_spread"  (image, or the output's gradient) {of_output} -> planes
// "winograd_gather"  (planes, bias?, image, magnitudes [N,H,W], filter [3,3,C,O]) -> output
//     The last three serve the tiles that must be computed directly: see `winograd_least_share`.
namespace plait::detail::cuda {

bool suits_winograd(const Convolution& convolution);
/// The operands and the result have their channels last, wherever they lie.
Tensor by_winograd(const OpenConvolution& convolution, const Tensor& image, const Tensor& filter,
                   const Tensor& bias);
Tensor filter_gradient_by_winograd(const OpenConvolution& convolution, const Tensor& image,
                                   const Tensor& gradient);
Launches winograd_launches(const CallStep& step, const StepContext& context);

}  // namespace plait::detail::cuda
