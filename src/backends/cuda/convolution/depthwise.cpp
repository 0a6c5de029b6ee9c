// A depthwise convolution has no matrix to multiply.
#include <algorithm>
#include <numeric>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/convolution/convolution.hpp"
#include "backends/cuda/convolution/pooling.hpp"

namespace plait::detail::cuda {
namespace {

constexpr int64_t depthwise_threads = 256;

/// Its local indices count the taps.
PoolGeometry windows_of(const Convolution& convolution) {
  const int64_t channels = convolution.image[3];
  const auto axes = [&](int64_t height, int64_t width, int64_t for_channels, int64_t for_nothing) {
    return convolution.is_planar ? PoolGeometry::Four{for_nothing, for_channels, height, width}
                                 : PoolGeometry::Four{for_nothing, height, width, for_channels};
  };
  return {.input = axes(convolution.image[1], convolution.image[2], channels, 1),
          .output = axes(convolution.output[1], convolution.output[2], channels, 1),
          .kernel = axes(convolution.filter[1], convolution.filter[2], 1, 1),
          .strides = axes(convolution.strides[0], convolution.strides[1], 1, 1),
          .dilations = axes(convolution.dilations[0], convolution.dilations[1], 1, 1),
          .before = axes(convolution.before[0], convolution.before[1], 0, 0),
          .index_weights = axes(convolution.filter[2], 1, 0, 0),
          .local = true};
}

/// Visits the windows as a pooling does.
KernelLaunch by_windows(const ContractionStep& step, const Convolution& convolution,
                        const StepContext& context) {
  const PoolGeometry windows = windows_of(convolution);
  const auto [lanes, width] = window_vectors(windows, step.dtype);
  const int64_t runs = step.epilogue.rows() / lanes;
  KernelWriter out =
      start_window_kernel("depthwise", windows, convolution.image[0], context, largest_index(step.epilogue));
  InstructionWriter writer(out, {&step.epilogue, 1}, context);
  out.line("if (thread_position() >= {}) return;", out.index(runs));
  out.line("const Index first = thread_position() * {};", lanes);
  out.line("{}", out.unravel("first", step.epilogue.shape));
  out.line("const Pack<{}, {}> products[] = {{weigh_windows<{}, {}, {}>({})}};", step.dtype, lanes, lanes,
           width, convolution.is_planar,
           join({"geometry", "first", out.input(step.a.buffer, step.dtype),
                 out.input(step.b.buffer, step.dtype) + (convolution.is_planar ? " + c1" : " + c2"),
                 out.index(convolution.image[3])}));
  writer.write_tile(split_into_phases(step.epilogue, false).front().element_instructions,
                    {1, lanes, "constexpr bool valid = true;"});
  return out.finish(ceil_div(runs, depthwise_threads), depthwise_threads);
}

KernelLaunch by_runs(const ContractionStep& step, const Convolution& convolution,
                     const StepContext& context) {
  const int64_t channels = convolution.image[3], width = convolution.output[2];
  const bool is_wide = convolution.filter[2] > 3;
  const int64_t lanes =
      std::gcd(channels, std::min<int64_t>(vector_bytes / bytes_in(step.dtype), is_wide ? 4 : 8));
  const auto threads_for = [&](int64_t run) {
    return step.rows() / width * ceil_div(width, run) * (channels / lanes);
  };
  // Runs are as long as the registers allow, unless that leaves processors idle.
  int64_t run = is_wide && convolution.strides[1] == 1 ? (width % 7 == 0 ? 7 : 8)
                                                       : 4 / std::min<int64_t>(convolution.strides[1], 2);
  while (run > 1 && threads_for(run) < context.hardware.processors * depthwise_threads)
    run = ceil_div(run, 2);

  KernelWriter out("depthwise", "depthwise.cu",
                   std::max(largest_index(step.epilogue), 2 * element_count(convolution.padded_image())));
  out.declare(
      format("struct Plan {{\nstatic constexpr int lanes = {}, run = {}, height = {}, width = {}, stride = "
             "{}, dilation = {};\n}};",
             lanes, run, convolution.filter[1], convolution.filter[2], convolution.strides[1],
             convolution.dilations[1]));
  InstructionWriter writer(out, {&step.epilogue, 1}, context);
  out.line("Index image = Index(blockIdx.x) * blockDim.x + threadIdx.x;\nif (image >= {}) return;",
           out.index(threads_for(run)));
  out.line("const Index c0 = 0, c2 = {}.split(image) * {};", out.divisor(channels / lanes), lanes);
  out.line("const Index x = {}.split(image) * {}, line = image;", out.divisor(ceil_div(width, run)), run);
  out.line("const Index y = {}.split(image);", out.divisor(convolution.output[1]));
  std::vector<std::string> shape = {out.index(convolution.image[1]), out.index(convolution.image[2]),
                                    out.index(channels)};
  for (const int64_t number :
       {convolution.strides[0], convolution.dilations[0], convolution.before[0], convolution.before[1]})
    shape.push_back(out.parameter("int", {{number}}));
  out.line("const DepthwiseShape shape = {{{}}};\nPack<{}, {}> products[{}];", join(shape), step.dtype, lanes,
           run);
  out.call(
      "convolve_depthwise<Plan>",
      {out.input(step.a.buffer, step.dtype) + " + image * shape.height * shape.width * shape.channels + c2",
       out.input(step.b.buffer, step.dtype) + " + c2", "shape", "y", "x", "products"});
  writer.write_tile(
      split_into_phases(step.epilogue, false).front().element_instructions,
      {run, lanes,
       format("const bool valid = x + chunk < {0}; const Index c1 = line * {0} + x + (valid ? chunk : 0);",
              out.index(width))});
  out.keep_resident(4);
  return out.finish(ceil_div(threads_for(run), depthwise_threads / 2), depthwise_threads / 2);
}

}  // namespace

KernelLaunch depthwise_launch(const ContractionStep& step, const Convolution& convolution,
                              const StepContext& context) {
  // Beyond this, a run's pixels would not fit the registers.
  constexpr int64_t widest_window = 13, longest_stride = 4;
  const bool has_runs = !convolution.is_planar && convolution.strides[1] <= longest_stride &&
                        (convolution.filter[2] - 1) * convolution.dilations[1] < widest_window &&
                        std::ranges::max(convolution.padded_image()) < 1 << 30;
  return (has_runs ? by_runs : by_windows)(step, convolution, context);
}

}  // namespace plait::detail::cuda
