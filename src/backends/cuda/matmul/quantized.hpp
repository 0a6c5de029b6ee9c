#pragma once

#include "backends/cuda/steps.hpp"
#include "ir/operation.hpp"

// The kernels of `ops/math/quantized_matmul.hpp`.
namespace plait::detail::cuda {

/// A "quantized_matmul" on the tensor cores. Or else the same with the attribute "is_packed", if it has so
/// few rows that reading the weights is what takes its time.
std::optional<Tensors> with_packed_weights(const Call& call);
Launches quantized_matmul_launches(const CallStep& step, const StepContext& context);

}  // namespace plait::detail::cuda
