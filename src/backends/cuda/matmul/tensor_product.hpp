#pragma once

#include "backends/cuda/steps.hpp"
#include "ir/operation.hpp"

// Plait's own kernel for 16-bit products and convolutions. `tensor_product.cu` explains it.
namespace plait::detail::cuda {

bool is_tensor_product(const ContractionStep& step);
KernelLaunch tensor_product_launch(const ContractionStep& step, const StepContext& context);

}  // namespace plait::detail::cuda
