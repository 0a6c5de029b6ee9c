#include <algorithm>

#include "backends/vulkan/kernels/steps.hpp"

namespace plait::detail::vulkan {

// A thread adds all the updates of one line in order, so the bits repeat.
Launches scatter_add_launches(const CallStep& step, const StepContext& context) {
  constexpr int64_t longest_loop = 4096;
  const BufferView &indices = step.inputs[1], &updates = step.inputs[2], &result = step.outputs[0];
  const Shape& shape = updates.window.shape;
  int64_t largest = std::max(result.window.size(), updates.window.size());
  for (const BufferView* view : {&indices, &updates})
    largest = std::max(largest, reach(shape, view->window.strides));

  Launches launches = {{fused_launch(copy_kernel(step.inputs[0], result), context)}};
  for (int64_t first = 0; first < shape[1] && updates.window.size() > 0; first += longest_loop) {
    const int64_t end = std::min(first + longest_loop, shape[1]);
    Shader shader(context, largest);
    const auto reader = [&](const BufferView& view) {
      const Value origin = shader.start_of(view);
      return [&view, origin, stride = shader.strider(view.window.strides)](const Coordinates& at) {
        return Shader::read(origin, stride(at), view.dtype);
      };
    };
    const auto index_at = reader(indices), update_at = reader(updates);
    const Value sums = shader.word(Word::address(result.buffer, result.dtype));
    const Shader::Stride stride = shader.strider(Window::dense(result.window.shape).strides);
    launches.all.push_back(shader.launch_each(shape[0] * shape[2], 256 * (end - first), [&](Value line) {
      const Coordinates at = shader.unraveller(Shape{shape[0], shape[2]})(line);
      const Value start = shader.index(first);
      shader.for_range(start, shader.index(end), 1, [&](Value j) {
        const Value distance = stride({at[0], shader.as_index(index_at({at[0], j, at[1]})), at[1]});
        shader.write(result.buffer, sums, distance,
                     {Shader::read(sums, distance, result.dtype) + update_at({at[0], j, at[1]})},
                     result.dtype);
      });
    }));
  }
  return launches;
}

}  // namespace plait::detail::vulkan
