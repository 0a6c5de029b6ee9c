#pragma once

#include "backends/cuda/steps.hpp"
#include "backends/gpu/levels.hpp"

// `PackedLevels` on the tensor cores.
//
// "expand_levels"  (words, scales? [N], x) {the format, columns, depth} -> the weights [N,K]
//     `x` is there so that each run makes them anew, just before its product, and none are kept.
namespace plait::detail::cuda {

/// As the members of a struct in a kernel.
std::string settings_of(const LevelFormat& levels);
/// A "quantized_matmul" on the tensor cores, if its types and blocks suit them.
std::optional<Tensors> with_tensor_core_levels(const Call& call);
Launches expand_levels_launches(const CallStep& step, const StepContext& context);

}  // namespace plait::detail::cuda
