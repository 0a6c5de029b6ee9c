#include "backends/cuda/convolution/pooling.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "backends/cuda/steps.hpp"
#include "ops/build.hpp"
#include "ops/kernel_ops.hpp"

namespace plait::detail::cuda {
namespace {

constexpr int64_t pool_threads = 256;

}  // namespace

KernelWriter start_window_kernel(std::string name, const PoolGeometry& pool, int64_t batches,
                                 const StepContext& context, int64_t reach) {
  // Positions and indices stay below the size of a padded input.
  int64_t largest = batches;
  std::vector<std::string> axes;
  for (std::size_t axis = 0; axis < pool.input.size(); ++axis) {
    const int64_t covered =
        (pool.output[axis] - 1) * pool.strides[axis] + (pool.kernel[axis] - 1) * pool.dilations[axis] + 1;
    if (__builtin_mul_overflow(largest, std::max(covered, pool.before[axis] + pool.input[axis]), &largest)) {
      largest = std::numeric_limits<int64_t>::max();
    }
    axes.push_back(format("PoolAxis<{}, {}, {}, {}>", pool.kernel[axis], pool.strides[axis],
                          pool.dilations[axis], pool.before[axis]));
  }
  KernelWriter out(std::move(name), "pooling.cu", std::max(largest, reach));
  const auto size = [&](int64_t length) {
    return context.is_open && length > 1 ? out.index(length) : std::to_string(length);
  };
  std::vector<std::string> sizes;
  for (std::size_t axis = 0; axis < axes.size(); ++axis)
    sizes.push_back(
        "{" + join({size(pool.input[axis]), size(pool.output[axis]), size(pool.index_weights[axis])}) + "}");
  out.line("const Pool<{}, {}> geometry = {{{{{}}}}};", pool.local, join(axes), join(sizes));
  return out;
}

std::pair<int64_t, int64_t> window_vectors(const PoolGeometry& pool, DType dtype) {
  // Vectors need the loop over the window unrolled.
  const int64_t most = pool.kernel[3] <= 7 ? std::min<int64_t>(vector_bytes / bytes_in(dtype), 8) : 1;
  const int64_t lanes = std::gcd(most, pool.output[3]);
  const int64_t width = std::gcd(std::gcd(most, pool.input[3]), lanes * pool.strides[3]);
  return {lanes, width};
}

std::optional<Tensors> with_narrow_pool_indices(const Call& call) {
  const Attributes& attributes = call.node().attributes;
  if (!attributes.flag("local") || attributes.lengths("kernel").product() > 256 || attributes.has("limit"))
    return std::nullopt;
  if (call.node().is(Op::max_pool_gradient)) {
    const bool was_narrow = node_of(call[1]).is(Op::cast) && call_of(call[1]).dtype(0) == u8;
    if (!was_narrow) return std::nullopt;
    return apply(Op::max_pool_gradient, {call[0], call_of(call[1])[0]}, attributes);
  }
  if (attributes.dtype("index_dtype") != i32) return std::nullopt;
  const Tensors results = apply_all(Op::max_pool, {call[0]}, attributes.with("index_dtype", u8));
  return Tensors{results[0], results[1].to(i32)};
}

Launches max_pool_launches(const CallStep& step, const StepContext& context) {
  const BufferView& x = step.inputs[0];
  const BufferView& values = step.outputs[0];
  const BufferView& indices = step.outputs[1];
  const BufferView& either = values.buffer < 0 ? indices : values;
  const PoolGeometry pool = PoolGeometry::of(step.attributes);
  const auto [lanes, width] = window_vectors(pool, x.dtype);
  const int64_t runs = either.window.size() / lanes;
  KernelWriter out = start_window_kernel("max_pool", pool, x.window.shape[0], context);
  out.call(format("max_pool<{}, {}, {}>", lanes, width, indices.buffer >= 0),
           {"geometry", out.index(runs), out.number(lowest(x.dtype), x.dtype), out.input(x),
            out.output(values.buffer, x.dtype),
            indices.buffer < 0 ? "static_cast<i64*>(nullptr)" : out.output(indices)});
  return {{out.finish(ceil_div(runs, pool_threads), pool_threads)}};
}

Launches max_pool_gradient_launches(const CallStep& step, const StepContext& context) {
  const PoolGeometry pool = PoolGeometry::of(step.attributes);
  const BufferView& gradient = step.inputs[0];
  const BufferView& indices = step.inputs[1];
  const BufferView& result = step.outputs[0];
  Launches launches;
  if (step.check >= 0) {
    KernelWriter out = start_window_kernel("check_pool_indices", pool, result.window.shape[0], context);
    out.call("check_pool_indices", {"geometry", out.index(indices.window.size()), out.input(indices),
                                    out.status(), out.integer(step.check)});
    launches.kernels.push_back(out.finish(ceil_div(indices.window.size(), pool_threads), pool_threads));
  }
  const int64_t lanes = std::gcd(8, pool.input.back());
  KernelWriter out = start_window_kernel("max_pool_gradient", pool, result.window.shape[0], context);
  out.call(format("max_pool_gradient<{}>", lanes),
           {"geometry", out.index(result.window.size() / lanes), out.input(gradient), out.input(indices),
            out.output(result)});
  launches.kernels.push_back(out.finish(ceil_div(result.window.size() / lanes, pool_threads), pool_threads));
  return launches;
}

}  // namespace plait::detail::cuda
