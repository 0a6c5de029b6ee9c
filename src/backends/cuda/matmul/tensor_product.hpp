#pragma once

#include "backends/cuda/steps.hpp"
#include "ir/operation.hpp"

// Plait's own kernel for 16-bit products and convolutions. `tensor_product.cu` explains it.
namespace plait::detail::cuda {

/// The 16-bit elements in a vector, which the depth, the columns and every stride must be multiples of.
inline constexpr int64_t half_lanes = 8;

/// Whether its lines are runs of aligned vectors.
bool runs_along_depth(const ContractionStep::Factor& factor);
bool is_tensor_product(const ContractionStep& step);
KernelLaunch tensor_product_launch(const ContractionStep& step, const StepContext& context);

/// For `Target::rewrite`: lays out the weights of a 16-bit "contract" with their depth along memory, in
/// whole vectors.
std::optional<Tensors> with_depth_major_weights(const Call& call,
                                                const std::function<bool(const Tensor&)>& is_weight);

}  // namespace plait::detail::cuda
