#pragma once

#include "backends/vulkan/kernels/shader.hpp"

namespace plait::detail::vulkan {

struct TimeLoopSizes {
  explicit TimeLoopSizes(const CallStep& step);

  /// Of a row of the weights, as they lie in scratch.
  int64_t pitch() const { return round_up(hidden, 4); }
  int64_t weight_bytes() const {
    return round_up(directions * gates * hidden * pitch() * bytes_in(dtype), vector_bytes);
  }

  bool is_gradient;
  DType dtype;
  int64_t steps, sequences, directions, gates, hidden;
};

/// Some steps of a recurrent layer, in a shader. A group takes one direction of one sequence, and a thread
/// one unit of it. Operands and results go by their positions, and may be left out.
class TimeLoop : public TimeLoopSizes {
 public:
  TimeLoop(const CallStep& step, const StepContext& context, int64_t first_step, int64_t end_step);

  /// Where the unit's element is in `[T,N,D,H]` at the present step, in `[T,N,D,gates,H]`, and in
  /// `[D,count,H]`.
  Value now() const { return moment_ * hidden_ + unit_; }
  Value now(int gate) const { return (moment_ * gates + gate) * hidden_ + unit_; }
  Value in_direction(int position = 0, int count = 1) const {
    return (direction_ * count + position) * hidden_ + unit_;
  }

  bool has(int input) const { return input < std::ssize(step_.inputs) && step_.inputs[input].buffer >= 0; }
  Value read(int input, Value at, double otherwise = 0);
  void write(int output, Value at, Value value);
  /// What passes from step to step. It starts as an operand `[N,D,H]`, and ends as a result.
  Slot carry(int input, int output);

  /// Every unit's `x` times the weights of `count` gates: a sum for each of those.
  Values project(Value x, int first_gate, int count);
  /// Back through the weights, from the gradients of the gates from `first_gate` on.
  Value project_back(const Values& gradients, int first_gate);

  /// Calls `advance` for the steps within the sequence's length. For the others, `timelines` are results that
  /// get zeros.
  Launch run(int lengths, std::initializer_list<int> timelines, const std::function<void()>& advance);

 private:
  Values multiply(const Values& factors, int first_gate, int count);
  Value carried_at(std::size_t position) {
    return shader_.word(
        {weight_bytes() + 4 * static_cast<int64_t>(position) * sequences * directions * hidden, scratch_});
  }

  const CallStep& step_;
  int scratch_;
  int64_t first_step_, end_step_;
  Shader shader_;
  Value hidden_, unit_, row_, sequence_, direction_, moment_;
  Slot factors_;
  SharedVectors partial_sums_;
  std::vector<std::pair<Slot, int>> carried_;
};

/// The cells, which follow `GruCell` and `LstmCell`.
Launch write_cell(TimeLoop& loop, const CallStep& step);

}  // namespace plait::detail::vulkan
