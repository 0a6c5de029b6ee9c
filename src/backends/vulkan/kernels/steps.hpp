#pragma once

#include "backends/vulkan/kernels/shader.hpp"

// Each kind of step as launches. These functions are pure: nothing here compiles or runs.
namespace plait::detail::vulkan {

/// Launches that run one after another, and the working memory that they share.
struct Launches {
  std::vector<Launch> all = {};
  int64_t scratch_bytes = 0;
};

Launch fused_launch(const Kernel& kernel, const StepContext& context);
/// Has each group run the whole of a kernel that has one row, or reduces nothing.
void write_in_each_group(Shader& shader, const Kernel& kernel, const StepContext& context);
int64_t reduction_parts(int64_t rows, int64_t extent, bool columns_are_contiguous);

/// For `f32` and `f64`.
Launches scatter_add_launches(const CallStep& step, const StepContext& context);
/// For a "hamming_top_k" too.
Launches top_k_rows_launches(const CallStep& step, const StepContext& context);

bool claims_hamming(const Call& call);
Launches hamming_launches(const CallStep& step, const StepContext& context);
int64_t largest_hamming_index(const CallStep& step);
/// Between a query, counted over all batches, and one of its batch's codes.
Value hamming_distance(Shader& shader, const CallStep& step, Value row, Value column);

bool claims_max_pool(const Call& call);
Launches max_pool_launches(const CallStep& step, const StepContext& context);

/// For the loops of the recurrent layers, and their gradients.
bool claims_time_loop(const Call& call, const Abilities& abilities);
Launches time_loop_launches(const CallStep& step, const StepContext& context);

}  // namespace plait::detail::vulkan
