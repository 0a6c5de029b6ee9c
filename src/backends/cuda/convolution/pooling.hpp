#pragma once

#include "backends/cuda/codegen/launch.hpp"
#include "ops/kernel_ops.hpp"

namespace plait::detail::cuda {

/// Starts a kernel of `pooling.cu` in which `geometry` is a `Pool`. Its other indices stay below
/// `reach`.
KernelWriter start_window_kernel(std::string name, const PoolGeometry& pool, int64_t batches,
                                 const StepContext& context, int64_t reach = 0);
/// How many neighbouring windows a thread takes, and how many elements it loads at a time.
std::pair<int64_t, int64_t> window_vectors(const PoolGeometry& pool, DType dtype);

/// For `Target::rewrite`: passes a pooling's local indices to its gradient as bytes, where they fit.
std::optional<Tensors> with_narrow_pool_indices(const Call& call);

}  // namespace plait::detail::cuda
