#pragma once

#include "backends/cuda/steps.hpp"
#include "ir/operation.hpp"

// Plait's own kernel for 16-bit products and convolutions. `tensor_product.cu` explains it.
namespace plait::detail::cuda {

bool is_tensor_product(const ContractionStep& step);
KernelLaunch tensor_product_launch(const ContractionStep& step, const StepContext& context);
/// An estimate. With open lengths it is of the tiling for a few rows, so that two kernels serve most sizes.
double tensor_product_microseconds(const ContractionStep& step, const StepContext& context);

/// Those of them that keep all of a Hopper's tensor cores busy.
bool is_large_product(const ContractionStep& step, const StepContext& context);
KernelLaunch large_product_launch(const ContractionStep& step, const StepContext& context);

/// The registers that the epilogue's loads take for each chunk of results.
int64_t loaded_registers(const Kernel& epilogue);

}  // namespace plait::detail::cuda
