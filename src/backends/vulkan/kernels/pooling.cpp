#include <algorithm>
#include <cmath>

#include "backends/vulkan/kernels/steps.hpp"
#include "ops/kernel_ops.hpp"

namespace plait::detail::vulkan {

bool claims_max_pool(const Call& call) {
  constexpr int64_t longest_loop = 4096;
  return is_floating(call.dtype(0)) && call.count(0) != 0 &&
         call->lengths("kernel").product() <= longest_loop;
}

// A thread takes one window, or one for each of some neighbouring channels. It goes backward, so the first of
// equals wins.
Launches max_pool_launches(const CallStep& step, const StepContext& context) {
  const BufferView &x = step.inputs[0], &values = step.outputs[0], &indices = step.outputs[1];
  const PoolGeometry pool = PoolGeometry::of(step.attributes);
  const Shape shape = joined(Shape{x.window.shape[0]}, pool.output);
  const bool keeps_last_axis =
      pool.kernel[3] == 1 && pool.strides[3] == 1 && pool.before[3] == 0 && pool.input[3] == pool.output[3];
  const int64_t lanes = keeps_last_axis ? std::gcd(lanes_of(x.dtype), shape[4]) : 1;
  const int64_t taps = element_count(pool.kernel), at_once = taps <= 9 ? taps : 4;
  int64_t largest = std::max(x.window.size(), element_count(shape));
  for (int axis = 0; axis < 4; ++axis)
    largest =
        std::max(largest, pool.output[axis] * pool.strides[axis] + pool.kernel[axis] * pool.dilations[axis]);

  Shader shader(context, largest);
  const auto each = [&](const PoolGeometry::Four& numbers) {
    Values all;
    for (const int64_t number : numbers) all.push_back(shader.index(number));
    return all;
  };
  const Values input = each(pool.input), strides = each(pool.strides), dilations = each(pool.dilations),
               before = each(pool.before);
  const Value origin = shader.start_of(x);
  return {{shader.launch_each(element_count(shape) / lanes, 16 * lanes * taps, [&](Value run) {
    const Coordinates at = shader.unraveller(shape)(run * lanes);
    const std::vector<Slot> best = shader.zeros(lanes, held_as(x.dtype)), winners = shader.zeros(lanes, i64);
    for (const Slot& slot : best) slot.set(-INFINITY);
    const Shader::Unravel unravel = shader.unraveller(pool.kernel);
    Values weights;
    for (const int64_t weight : pool.index_weights) weights.push_back(shader.word({weight}, i64));
    const Value count = shader.index(taps);
    shader.for_range(0, count, at_once, [&](Value done) {
      for (int64_t i = 1; i <= at_once; ++i) {
        const Coordinates tap = unravel(greatest(count - done - i, 0));
        Value position = at[0], index = shader.constant(0.0, i64), is_inside = shader.constant(1.0, boolean);
        for (int axis = 0; axis < 4; ++axis) {
          const Value own = at[axis + 1] * strides[axis] - before[axis] + tap[axis] * dilations[axis];
          is_inside = is_inside & (own >= 0) & (own < input[axis]);
          position = position * input[axis] + own;
          index = index + (pool.local ? tap[axis] : own).to(i64) * weights[axis];
        }
        const Values read =
            load_elements(Shader::address(origin, pick(is_inside, position, 0), x.dtype), x.dtype, lanes);
        for (int64_t lane = 0; lane < lanes; ++lane) {
          const Value wins = is_inside & ((read[lane] >= best[lane].get()) | is_nan(read[lane]));
          best[lane].set(pick(wins, read[lane], best[lane].get()));
          if (indices.buffer >= 0)
            winners[lane].set(
                pick(wins, pool.local ? index : index + weights[3] * lane, winners[lane].get()));
        }
      }
    });
    for (const auto& [view, slots] : {std::tie(values, best), std::tie(indices, winners)}) {
      if (view.buffer < 0) continue;
      Values results;
      for (const Slot& slot : slots) results.push_back(rounded(slot.get(), view.dtype));
      shader.write(view.buffer, shader.start_of(view), run * lanes, results, view.dtype);
    }
  })}};
}

}  // namespace plait::detail::vulkan
