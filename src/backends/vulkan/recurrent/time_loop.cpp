#include "backends/vulkan/recurrent/time_loop.hpp"

#include <algorithm>

#include "backends/vulkan/kernels/steps.hpp"
#include "ops/kernel_ops.hpp"

namespace plait::detail::vulkan {
namespace {

/// For the watchdog, and for Mesa's software driver, which ends a shader's loops after 65,535 rounds in all.
constexpr int64_t most_steps_in_launch = 1024;
constexpr int64_t most_carried = 2;

/// Copies the weights to scratch, so that what a product gives lies along memory.
Launch arrange_weights(const CallStep& step, const TimeLoopSizes& sizes, const StepContext& context) {
  BufferView from = step.inputs[sizes.is_gradient ? 0 : 1];
  const Shape shape = {sizes.directions * sizes.gates, sizes.hidden, sizes.hidden};
  const Strides strides = {sizes.hidden * sizes.hidden, sizes.is_gradient ? sizes.hidden : 1,
                           sizes.is_gradient ? 1 : sizes.hidden};
  from.window = {shape, strides, from.window.offset};
  return fused_launch(
      copy_kernel(from,
                  {context.scratch, sizes.dtype, {shape, {sizes.hidden * sizes.pitch(), sizes.pitch(), 1}}}),
      context);
}

}  // namespace

TimeLoopSizes::TimeLoopSizes(const CallStep& step)
    : is_gradient(is_time_loop_gradient(step.op->id)), dtype(step.inputs[0].dtype) {
  const Shape &timeline = step.inputs[is_gradient ? 1 : 0].window.shape,
              &weights = step.inputs[is_gradient ? 0 : 1].window.shape;
  steps = timeline[0];
  sequences = timeline[1];
  directions = weights[0];
  hidden = weights[2];
  gates = weights[1] / hidden;
}

TimeLoop::TimeLoop(const CallStep& step, const StepContext& context, int64_t first_step, int64_t end_step)
    : TimeLoopSizes(step),
      step_(step),
      scratch_(context.scratch),
      first_step_(first_step),
      end_step_(end_step),
      shader_(context, steps * sequences * directions * gates * hidden),
      hidden_(shader_.index(hidden)),
      unit_(least(shader_.as_index(shader_.thread()), hidden_ - 1)),
      row_(shader_.as_index(shader_.group())),
      sequence_(row_ >> (directions - 1)),
      direction_(row_ & (directions - 1)),
      factors_(shader_.array(f32, gates * group_threads, true)),
      partial_sums_(shader_.vectors(gates * group_threads)) {}

Value TimeLoop::read(int input, Value at, double otherwise) {
  return has(input) ? Shader::read(shader_.start_of(step_.inputs[input]), at, dtype)
                    : shader_.constant(otherwise, f32);
}

void TimeLoop::write(int output, Value at, Value value) {
  if (output >= std::ssize(step_.outputs) || step_.outputs[output].buffer < 0) return;
  const BufferView& view = step_.outputs[output];
  shader_.when(shader_.thread() < hidden, [&] {
    shader_.write(view.buffer, shader_.start_of(view), at, {rounded(value, dtype)}, dtype);
  });
}

Slot TimeLoop::carry(int input, int output) {
  const Value at = row_ * hidden_ + unit_;
  const Value first = first_step_ == 0 ? read(input, at) : Shader::read(carried_at(carried_.size()), at, f32);
  return carried_.emplace_back(shader_.variable(first), output).first;
}

Values TimeLoop::project(Value x, int first_gate, int count) { return multiply({x}, first_gate, count); }
Value TimeLoop::project_back(const Values& gradients, int first_gate) {
  return multiply(gradients, first_gate, static_cast<int>(gradients.size()))[0];
}

// A thread takes four columns, and the threads that have the same ones take turns at the rows.
Values TimeLoop::multiply(const Values& factors, int first_gate, int count) {
  const int64_t across = std::max<int64_t>(power_of_two_above(hidden) / 4, 8),
                slices = group_threads / across;
  const int64_t at_once = std::min<int64_t>(ceil_div(hidden, slices), 4), results = is_gradient ? 1 : count;
  const Value thread = shader_.thread(), column = least((thread & (across - 1)) * 4, pitch() - 4);
  for (int64_t i = 0; const Value factor : factors)
    factors_[thread + group_threads * i++].set(pick(thread < hidden, factor, 0));
  shader_.barrier();

  const std::vector<Slot> sums = shader_.zeros(4 * results, f32);
  const Value weights = shader_.word(Word::address(scratch_, dtype));
  shader_.for_range(thread / across, hidden, at_once * slices, [&](Value first) {
    for (int64_t turn = 0; turn < at_once; ++turn) {
      const Value row = least(first + turn * slices, hidden - 1), is_real = first + turn * slices < hidden;
      for (int64_t gate = 0; gate < count; ++gate) {
        const Value factor = factors_[row + (is_gradient ? gate * group_threads : 0)].get();
        const Value at =
            ((direction_.to(i32) * gates + (first_gate + gate)) * hidden + row) * pitch() + column;
        const Slot* sum = &sums[is_gradient ? 0 : 4 * gate];
        for (const Value weight : load_elements(Shader::address(weights, at, dtype), dtype, 4)) {
          const Value next = multiply_add(factor, weight, sum->get());
          sum->set(hidden % (at_once * slices) == 0 ? next : pick(is_real, next, sum->get()));
          ++sum;
        }
      }
    }
  });
  for (int64_t i = 0; i < results; ++i) {
    Values words;
    for (int64_t lane = 0; lane < 4; ++lane) words.push_back(sums[4 * i + lane].get().as(u32));
    partial_sums_.set(thread + i * group_threads, words);
  }
  shader_.barrier();

  Values totals(results, shader_.constant(0.0, f32));
  for (int64_t i = 0; i < results; ++i) {
    for (int64_t slice = 0; slice < std::min(slices, hidden); ++slice)
      totals[i] = totals[i] +
                  partial_sums_.word(unit_.to(i32) + 4 * (i * group_threads + slice * across)).get().as(f32);
  }
  return totals;
}

Launch TimeLoop::run(int lengths, std::initializer_list<int> timelines,
                     const std::function<void()>& advance) {
  const Value all_steps = shader_.index(steps), rows = shader_.index(sequences * directions);
  const Value length =
      has(lengths) ? shader_.as_index(Shader::read(shader_.start_of(step_.inputs[lengths]), sequence_, i64))
                   : all_steps;
  const Value runs_backward =
      same((direction_ | int{step_.attributes.flag("reverse")}) ^ int{is_gradient}, 1);
  const Value first = shader_.index(first_step_);
  shader_.for_range(first, shader_.index(end_step_), 1, [&](Value step) {
    const Value time = pick(runs_backward, all_steps - 1 - step, step);
    moment_ = time * rows + row_;
    shader_.when(time < length, advance);
    shader_.when(time >= length, [&] {
      for (const int output : timelines) {
        if (output >= std::ssize(step_.outputs) || step_.outputs[output].buffer < 0) continue;
        const bool has_gates = step_.outputs[output].window.shape.back() > hidden;
        for (int gate = 0; gate < (has_gates ? gates : 1); ++gate)
          write(output, has_gates ? now(gate) : now(), shader_.constant(0.0, f32));
      }
    });
  });
  // Threads past the last unit have read what it is about to overwrite.
  shader_.barrier();
  for (std::size_t i = 0; i < carried_.size(); ++i) {
    const Value at = row_ * hidden_ + unit_, value = carried_[i].first.get();
    if (end_step_ == steps) {
      write(carried_[i].second, at, value);
    } else {
      shader_.when(shader_.thread() < hidden, [&] { shader_.write(-1, carried_at(i), at, {value}, f32); });
    }
  }
  return shader_.launch(sequences * directions,
                        4 * (end_step_ - first_step_) * gates * group_threads * hidden);
}

bool claims_time_loop(const Call& call, const Abilities& abilities) {
  const int weights = is_time_loop_gradient(call.op()) ? 0 : 1;
  return compute_type(call.dtype(0)) == f32 && call.count(0) != 0 && call.count(1) != 0 &&
         call.sizes(weights)[2] <= group_threads && abilities.shared_bytes >= 32 << 10;
}

Launches time_loop_launches(const CallStep& step, const StepContext& context) {
  const TimeLoopSizes sizes(step);
  Launches launches = {{arrange_weights(step, sizes, context)},
                       sizes.weight_bytes() +
                           most_carried * sizes.sequences * sizes.directions * sizes.hidden * bytes_in(f32)};
  for (int64_t first = 0; first < sizes.steps; first += most_steps_in_launch) {
    TimeLoop loop(step, context, first, std::min(first + most_steps_in_launch, sizes.steps));
    launches.all.push_back(write_cell(loop, step));
  }
  return launches;
}

}  // namespace plait::detail::vulkan
