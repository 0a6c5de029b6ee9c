#include "backends/vulkan/kernels/steps.hpp"

namespace plait::detail::vulkan {

bool claims_hamming(const Call& call) {
  // Mesa's software driver ends a shader's loops after 65,535 rounds in all.
  constexpr int64_t longest_code = 1024;
  return call.count(0) != 0 && call.count(1) != 0 &&
         call.lengths(0).back() * bytes_in(call.dtype(0)) <= longest_code;
}

int64_t largest_hamming_index(const CallStep& step) {
  const Window &queries = step.inputs[0].window, &codes = step.inputs[1].window;
  return std::max(2 * queries.shape[0] * queries.shape[1] * codes.shape[1],
                  8 * std::max(queries.size(), codes.size()));
}

Value hamming_distance(Shader& shader, const CallStep& step, Value row, Value column) {
  const BufferView &queries = step.inputs[0], &codes = step.inputs[1];
  const int64_t bytes = queries.window.shape[2] * bytes_in(queries.dtype),
                run = std::gcd(bytes, vector_bytes);
  const Value batch = shader.unraveller(std::span(queries.window.shape).first(2))(row)[0],
              pitch = shader.index(bytes);
  const Value code = batch * shader.index(codes.window.shape[1]) + column;
  const Slot distance = shader.variable(shader.constant(0.0, u32));
  shader.for_range(0, pitch, run, [&](Value at) {
    const auto words = [&](const BufferView& view, Value line) {
      return load_elements(Shader::address(shader.start_of(view), line * pitch + at, u8), run < 4 ? u8 : u32,
                           run < 4 ? run : run / 4);
    };
    const Values a = words(queries, row), b = words(codes, code);
    for (std::size_t i = 0; i < a.size(); ++i) distance.set(distance.get() + count_ones(a[i] ^ b[i]));
  });
  return rounded(distance.get(), step.attributes.dtype("dtype"));
}

Launches hamming_launches(const CallStep& step, const StepContext& context) {
  const BufferView& result = step.outputs[0];
  Shader shader(context, largest_hamming_index(step));
  return {{shader.launch_each(result.window.size(), 32 * step.inputs[0].window.shape[2], [&](Value own) {
    const Coordinates at = shader.unraveller(std::span(result.window.shape).last(2))(own);
    shader.write(result.buffer, shader.start_of(result), own, {hamming_distance(shader, step, at[0], at[1])},
                 result.dtype);
  })}};
}

}  // namespace plait::detail::vulkan
