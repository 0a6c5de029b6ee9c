// A depthwise convolution has no matrix to multiply. A thread takes neighbouring channels of one pixel.
#include "backends/gpu/convolution.hpp"
#include "backends/vulkan/kernels/instructions.hpp"
#include "backends/vulkan/products/products.hpp"

namespace plait::detail::vulkan {

Launch depthwise_launch(const ContractionStep& step, const StepContext& context) {
  const Convolution convolution = Convolution::of(*step.form);
  const DType dtype = step.dtype;
  const int64_t lanes = lanes_for(step.epilogue, context), width = convolution.filter[2];
  // The loads of a short row of taps are all on their way at once.
  const int64_t unrolled = width <= 7 ? width : 1;
  Shader shader(context, largest_contraction_index(step));
  const auto pair = [&](const Ints& numbers, int first) {
    return Values{shader.index(numbers[first]), shader.index(numbers[first + 1])};
  };
  const Values image = pair(convolution.image, 1), kernel = pair(convolution.filter, 1),
               strides = pair(convolution.strides, 0), dilations = pair(convolution.dilations, 0),
               before = pair(convolution.before, 0);
  const Value pixels = shader.word(Word::address(step.a.buffer, dtype)),
              weights = shader.word(Word::address(step.b.buffer, dtype));
  const Value channels = shader.index(step.columns());

  return shader.launch_each(
      step.rows() * step.columns() / lanes, 8 * lanes * (step.depth() + 8), [&](Value run) {
        const Coordinates at = shader.unraveller(convolution.output)(run * lanes);
        const std::vector<Slot> sums = shader.zeros(lanes, held_as(dtype));
        const auto read = [&](Value origin, Value pixel) {
          return load_elements(Shader::address(origin, pixel * channels + at[3], dtype), dtype, lanes);
        };
        shader.for_range(0, kernel[0], 1, [&](Value down) {
          const Value y = at[1] * strides[0] - before[0] + down * dilations[0];
          shader.for_range(0, kernel[1], unrolled, [&](Value first) {
            for (int64_t i = 0; i < unrolled; ++i) {
              const Value x = at[2] * strides[1] - before[1] + (first + i) * dilations[1];
              const Value is_inside = (y >= 0) & (y < image[0]) & (x >= 0) & (x < image[1]);
              const Values inputs = read(pixels, pick(is_inside, (at[0] * image[0] + y) * image[1] + x, 0));
              const Values taps = read(weights, down * kernel[1] + first + i);
              for (int64_t lane = 0; lane < lanes; ++lane)
                sums[lane].set(multiply_add(pick(is_inside, inputs[lane], 0), taps[lane], sums[lane].get()));
            }
          });
        });
        InstructionWriter(shader, step.epilogue)
            .write_all({{shader.unraveller(step.epilogue.shape)(run * lanes)}}, lanes, values_of(sums));
      });
}

}  // namespace plait::detail::vulkan
