// The windows on an image as the lines of a product.
#include <algorithm>
#include <numeric>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/convolution/convolution.hpp"

namespace plait::detail::cuda {
namespace {

/// What fits the shared memory of a block of `grouped.cu`.
constexpr int64_t block_vectors = 8, most_taps = 9;

}  // namespace

std::string patches(const Convolution& convolution, int buffer, DType dtype, KernelWriter& out) {
  const auto axis = [&](int index) {
    std::vector<std::string> numbers;
    for (const int64_t number : {convolution.image[index + 1], convolution.strides[index],
                                 convolution.dilations[index], convolution.before[index]}) {
      numbers.push_back(out.parameter("int", {{number}}));
    }
    return "{" + join(numbers) + "}";
  };
  return format("Patches<{}>{{{}}}", dtype,
                join({out.input(buffer, dtype), axis(0), axis(1), out.divisor(convolution.output[1]),
                      out.divisor(convolution.output[2]), out.divisor(convolution.filter[2]),
                      out.divisor(convolution.filter[3]), out.index(convolution.image[3])}));
}

bool has_narrow_groups(const Convolution& convolution) {
  const int64_t inputs = convolution.filter.back(), outputs = convolution.filter[0] / convolution.groups();
  // cuDNN has good kernels for groups of 32 and 64.
  return convolution.image.size() == 4 && convolution.groups() > 1 &&
         std::gcd(inputs, outputs) % half_lanes == 0 &&
         std::max(inputs, outputs) <= block_vectors * half_lanes && inputs % 32 != 0 &&
         convolution.filter[1] * convolution.filter[2] <= most_taps &&
         std::ranges::max(convolution.padded_image()) < 1 << 30;
}

KernelLaunch grouped_launch(const ContractionStep& step, const StepContext& context) {
  const Convolution convolution = Convolution::of(*step.form);
  const int64_t inputs = convolution.filter[3] / half_lanes,
                outputs = step.columns() / convolution.groups() / half_lanes;
  const int64_t across = ceil_div(convolution.groups(), block_vectors / std::max(inputs, outputs));
  const int64_t groups = ceil_div(convolution.groups(), across), warps = groups * outputs;
  KernelWriter out("grouped_convolution", "grouped.cu", largest_contraction_index(step));
  out.declare(
      format("struct Plan {{\nstatic constexpr int taps = {}, groups = {}, inputs = {}, outputs = {};\n}};",
             convolution.filter[1] * convolution.filter[2], groups, inputs, outputs));
  out.line("Index tile = blockIdx.x;\nconst Index group = Plan::groups * {}.split(tile);",
           out.divisor(across));
  out.line("const Index rows = {}, row = tile * warp_size + threadIdx.x / {};", out.index(step.rows()),
           warps);
  out.line("const Index first = 8 * group * Plan::outputs, c0 = 0, c2 = first + threadIdx.x % {} * 8;",
           warps);
  out.line("auto image = {};", patches(convolution, step.a.buffer, step.dtype, out));
  out.line("image.data += 8 * group * Plan::inputs;");
  out.line("const Pack<{}, 8> products[] = {{convolve_groups<Plan>({})}};", step.dtype,
           join({"image", format("{} + first * {}", out.input(step.b.buffer, step.dtype), step.depth()),
                 "tile * warp_size", "rows", out.index(convolution.groups()) + " - group"}));
  out.line("if (row >= rows || c2 >= {}) return;\nconst Index c1 = row;", out.index(step.columns()));
  InstructionWriter(out, {&step.epilogue, 1}, context)
      .write_tile(split_into_phases(step.epilogue, false).front().element_instructions,
                  {1, half_lanes, "constexpr bool valid = true;"});
  return out.finish(across * ceil_div(step.rows(), warp_size), warps * warp_size);
}

}  // namespace plait::detail::cuda
