#pragma once

#include "backends/cuda/steps.hpp"
#include "compiler/program/open_program.hpp"

// Products of a few 16-bit rows with large weights, plain or quantised. `thin_product.cu` explains the
// kernel.
namespace plait::detail::cuda {

inline constexpr int64_t most_thin_rows = 64;

bool is_thin_product(const ContractionStep& step);
/// Whether every instance is one.
bool is_always_thin(const OpenContraction& step);
KernelLaunch thin_product_launch(const ContractionStep& step, const StepContext& context);

/// Whether a thin product has one row, which fits in shared memory.
bool is_row_product(const ContractionStep& step, const StepContext& context);
KernelLaunch row_product_launch(const ContractionStep& step, const StepContext& context);

}  // namespace plait::detail::cuda
