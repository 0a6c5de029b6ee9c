#pragma once

#include "backends/cuda/matmul/levels.hpp"

// What the products that read their weights through `thin_weights.cu` have in common.
namespace plait::detail::cuda {

LevelFormat weight_format(const ContractionStep& step);
/// What `ThinWeights` needs of a `Plan`, but for its `column_tiles`.
std::string thin_settings(const ContractionStep& step);
int64_t largest_thin_index(const ContractionStep& step);
/// A `ThinLines`, of `length` 16-bit elements each.
std::string thin_lines(int buffer, int64_t offset, const Window& lines, int64_t length, KernelWriter& out);
/// Defines `weights`.
void define_weights(const ContractionStep& step, KernelWriter& out);
/// A bias, say, would otherwise come from memory when all else is done.
void prefetch_small_weights(const ContractionStep& step, const StepContext& context, KernelWriter& out);
/// Finds the element of a follower whose own result is at `row` and `column`, and says whether it is `valid`.
/// None is unless the result `is_inside`. The coordinates are in range even so.
void locate_follower(const Window& own, int64_t columns, KernelWriter& out);

}  // namespace plait::detail::cuda
