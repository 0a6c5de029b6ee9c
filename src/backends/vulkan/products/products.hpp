#pragma once

#include "backends/gpu/neighbours.hpp"
#include "backends/vulkan/kernels/shader.hpp"

namespace plait::detail::vulkan {

/// Mesa's software driver ends a shader's loops after 65,535 rounds in all.
inline constexpr int64_t deepest_contraction = 1 << 19;

/// For `Target::rewrite`, on a "contract", a "quantized_matmul" or a "convolution".
std::optional<Tensors> rewrite_product(const Call& call, const Abilities& abilities,
                                       const std::function<bool(const Tensor&)>& is_weight);
bool claims_contraction(const Call& call);
bool joins_neighbours(const OpenContraction& step, const Abilities& abilities);
int64_t contraction_parts(int64_t results, int64_t depth);
/// By the best of those below.
Launch contraction_launch(const ContractionStep& step, const StepContext& context);

/// For any step but a depthwise convolution.
Launch tiled_product_launch(const ContractionStep& step, const StepContext& context);
/// The same, for a type that the device has matrices of.
Launch matrix_product_launch(const ContractionStep& step, const StepContext& context);
/// For one batch of a few rows, with whole vectors along the depth.
Launch thin_product_launch(const ContractionStep& step, const StepContext& context);
Launch depthwise_launch(const ContractionStep& step, const StepContext& context);

}  // namespace plait::detail::vulkan
