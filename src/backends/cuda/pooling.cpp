#include <algorithm>
#include <limits>
#include <numeric>

#include "backends/cuda/steps.hpp"
#include "ops/kernel_ops.hpp"

namespace plait::detail::cuda {
namespace {

constexpr int64_t block_threads = 256;

/// Starts a kernel in which `Geometry` is a `Pool`.
KernelWriter start_kernel(std::string name, const PoolGeometry& pool, int64_t batches) {
  // Positions and indices stay below the size of a padded input.
  int64_t largest = batches;
  std::vector<std::string> axes;
  for (std::size_t axis = 0; axis < pool.input.size(); ++axis) {
    const int64_t covered =
        (pool.output[axis] - 1) * pool.strides[axis] + (pool.kernel[axis] - 1) * pool.dilations[axis] + 1;
    if (__builtin_mul_overflow(largest, std::max(covered, pool.before[axis] + pool.input[axis]), &largest)) {
      largest = std::numeric_limits<int64_t>::max();
    }
    axes.push_back(format("PoolAxis<{}, {}, {}, {}, {}, {}, {}>", pool.input[axis], pool.output[axis],
                          pool.kernel[axis], pool.strides[axis], pool.dilations[axis], pool.before[axis],
                          pool.index_weights[axis]));
  }
  KernelWriter out(std::move(name), "pooling.cu", largest);
  out.declare(format("using Geometry = Pool<{}, {}>;", pool.local, join(axes)));
  return out;
}

}  // namespace

Launches max_pool_launches(const CallStep& step, const StepContext& /*context*/) {
  const BufferView& x = step.inputs[0];
  const BufferView& values = step.outputs[0];
  const BufferView& indices = step.outputs[1];
  const BufferView& either = values.buffer < 0 ? indices : values;
  KernelWriter out = start_kernel("max_pool", PoolGeometry::of(step.attributes), x.window.shape[0]);
  out.call("max_pool<Geometry>", {out.index(either.window.size()), out.number(lowest(x.dtype), x.dtype),
                                  out.input(x), out.output(values.buffer, x.dtype),
                                  indices.buffer < 0 ? "static_cast<i64*>(nullptr)" : out.output(indices)});
  return {{out.finish(ceil_div(either.window.size(), block_threads), block_threads)}};
}

Launches max_pool_gradient_launches(const CallStep& step, const StepContext& /*context*/) {
  const PoolGeometry pool = PoolGeometry::of(step.attributes);
  const BufferView& gradient = step.inputs[0];
  const BufferView& indices = step.inputs[1];
  const BufferView& result = step.outputs[0];
  Launches launches;
  if (step.check >= 0) {
    KernelWriter out = start_kernel("check_pool_indices", pool, result.window.shape[0]);
    out.call("check_pool_indices<Geometry>",
             {out.index(indices.window.size()), out.input(indices), out.status(), out.integer(step.check)});
    launches.kernels.push_back(out.finish(ceil_div(indices.window.size(), block_threads), block_threads));
  }
  const int64_t lanes = std::gcd(4, pool.input.back());
  KernelWriter out = start_kernel("max_pool_gradient", pool, result.window.shape[0]);
  out.call(
      format("max_pool_gradient<Geometry, {}>", lanes),
      {out.index(result.window.size() / lanes), out.input(gradient), out.input(indices), out.output(result)});
  launches.kernels.push_back(
      out.finish(ceil_div(result.window.size() / lanes, block_threads), block_threads));
  return launches;
}

}  // namespace plait::detail::cuda
