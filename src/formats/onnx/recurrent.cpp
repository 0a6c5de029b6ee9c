// GRU is one of Plait's own operations. RNN and LSTM are unrolled, so their number of steps must be known.
#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

using Gate = GateActivation;

/// What the three operators have in common. Inside, time is the first axis.
struct Recurrence {
  bool is_batch_first;
  bool is_reverse;
  int64_t directions;
  Tensor source;
  std::vector<Gate> activations;

  Recurrence(const Op& op, std::vector<Gate> defaults)
      : is_batch_first(op.flag("layout")), source(swapped(op[0])), activations(std::move(defaults)) {
    op.ignore({"hidden_size"});
    const int direction = op.choice("direction", {"forward", "reverse", "bidirectional"});
    is_reverse = direction == 1;
    directions = direction == 2 ? 2 : 1;
    if (source.rank() != 3 || op[2].rank() != 3 || !type_of(op[2]).is_static() ||
        op[2].dim(0) != Dim(directions))
      fail("the input, {}, or the recurrent weight, {}, has the wrong shape", op[0], op[2]);
    if (op.has("activations")) read_activations(op.attribute("activations").texts);
  }

  void read_activations(const Names& names) {
    static const std::map<std::string_view, Gate> by_name = {{"Relu", Gate::relu},
                                                             {"Tanh", Gate::tanh},
                                                             {"Sigmoid", Gate::sigmoid},
                                                             {"HardSigmoid", Gate::hard_sigmoid}};
    if (names.size() < activations.size()) fail("there must be {} activations", activations.size());
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (!by_name.contains(names[i])) fail("activation {} is not supported", quote(names[i]));
      if (names[i] != names[i % activations.size()]) fail("both directions must have the same activations");
      activations[i % activations.size()] = by_name.at(names[i]);
    }
  }

  Tensor swapped(const Tensor& x) const { return is_batch_first ? x.transpose(0, 1) : x; }
  /// From `[T, D, N, H]`.
  Tensor output(const Tensor& y) const { return is_batch_first ? y.permute({2, 0, 1, 3}) : y; }

  Tensor activate(int which, const Tensor& x) const {
    switch (activations[which]) {
      case Gate::relu: return x.relu();
      case Gate::tanh: return x.tanh();
      case Gate::sigmoid: return x.sigmoid();
      default: return (x * 0.2 + 0.5).clamp(0, 1);
    }
  }
};

Tensors translate_gru(const Op& op) {
  const Recurrence form(op, {Gate::sigmoid, Gate::tanh});
  const int64_t units = op[2].dim(2).size();
  GruOptions options{.input_weight = op[1].flatten(0, 1),
                     .init_state = op.has(5) ? form.swapped(op[5]).transpose(0, 1).flatten(1) : Tensor(),
                     .lengths = op.optional(4),
                     .reverse = form.is_reverse,
                     .bidirectional = form.directions == 2,
                     .reset_after = op.flag("linear_before_reset"),
                     .update_activation = form.activations[0],
                     .reset_activation = form.activations[0],
                     .output_activation = form.activations[1]};
  if (op.has(3)) {
    const std::vector<Tensor> biases = op[3].chunk(6, 1);
    const Tensor last = options.reset_after ? biases[2] : biases[2] + biases[5];
    options.bias = concat({biases[0] + biases[3], biases[1] + biases[4], last}, 1).flatten();
    if (options.reset_after) options.secondary_bias = biases[5].flatten();
  }
  const GruResult result = gru(form.source, options.bidirectional ? op[2] : op[2][0], options);
  const auto by_direction = [&](const Tensor& x) {
    return op.reshape(x, {op.lengths(x, 0, -1), form.directions, units}).transpose(-3, -2);
  };
  // A sequence with no steps ends in zeros, not in its first state.
  const Tensor last = op.has(4) ? where(op[4].expand_dims(1) > 0, result.last_state, 0) : result.last_state;
  return {form.output(by_direction(result.output)), form.swapped(by_direction(last))};
}

/// Gives the next states, of which the first is the output, from the sum of both projections.
using Cell = std::function<std::vector<Tensor>(int64_t direction, const Tensor& gates,
                                               const std::vector<Tensor>& states)>;

Tensors unroll(const Op& op, const Recurrence& form, int state_count, const Cell& cell) {
  constexpr int64_t max_steps = 4096;
  const int64_t steps = form.source.dim(0).size();
  if (steps < 1 || steps > max_steps)
    fail("the number of steps must be known and from 1 to {}, but the input is {}", max_steps, op[0]);
  const Tensor nothing = op.expand(op.graph().full({}, 0, form.source.dtype()),
                                   op.list({op.length(form.source, 1), op.length(op[2], 2)}));
  // The output and the last states, each by direction.
  std::vector<std::vector<Tensor>> results(1 + state_count);
  for (int64_t direction = 0; direction < form.directions; ++direction) {
    Tensor projected = matmul(form.source, op[1][direction].transpose());
    if (op.has(3)) projected = projected + op[3][direction].reshape({2, -1}).sum(0);
    const Tensor recurrent = op[2][direction].transpose();
    std::vector<Tensor> states(state_count, nothing);
    for (int i = 0; i < state_count; ++i) {
      if (op.has(5 + i)) states[i] = form.swapped(op[5 + i])[direction];
    }
    const auto before_end = [&](int64_t step, const Tensor& value, const Tensor& otherwise) {
      return op.has(4) ? where(op[4].expand_dims(1) > step, value, otherwise) : value;
    };
    std::vector<Tensor> outputs(steps);
    for (int64_t count = 0; count < steps; ++count) {
      const int64_t step = form.is_reverse || direction == 1 ? steps - 1 - count : count;
      const std::vector<Tensor> next =
          cell(direction, projected[step] + matmul(states[0], recurrent), states);
      outputs[step] = before_end(step, next[0], nothing);
      for (int i = 0; i < state_count; ++i) states[i] = before_end(step, next[i], states[i]);
    }
    results[0].push_back(stack(outputs));
    for (int i = 0; i < state_count; ++i) results[1 + i].push_back(before_end(0, states[i], nothing));
  }
  Tensors outputs = form.output(stack(results[0], 1));
  for (int i = 0; i < state_count; ++i) outputs.push_back(form.swapped(stack(results[1 + i])));
  return outputs;
}

Tensors translate_rnn(const Op& op) {
  const Recurrence form(op, {Gate::tanh});
  return unroll(op, form, 1, [&](int64_t, const Tensor& gates, const std::vector<Tensor>&) {
    return std::vector{form.activate(0, gates)};
  });
}

/// The gates are in the order input, output, forget, cell.
Tensors translate_lstm(const Op& op) {
  const Recurrence form(op, {Gate::sigmoid, Gate::tanh, Gate::tanh});
  if (op.flag("input_forget")) fail("input_forget is not supported");
  return unroll(op, form, 2, [&](int64_t direction, const Tensor& gates, const std::vector<Tensor>& states) {
    const std::vector<Tensor> parts = gates.chunk(4, 1);
    const auto gate = [&](int which, const Tensor& cell) {
      return form.activate(0,
                           op.has(7) ? parts[which] + op[7][direction].chunk(3)[which] * cell : parts[which]);
    };
    const Tensor cell = gate(2, states[1]) * states[1] + gate(0, states[1]) * form.activate(1, parts[3]);
    return std::vector{gate(1, cell) * form.activate(2, cell), cell};
  });
}

}  // namespace

Operators recurrent_operators() {
  return {
      {"GRU", translate_gru, 4, true}, {"LSTM", translate_lstm, 4, true}, {"RNN", translate_rnn, 4, true}};
}

}  // namespace plait::detail::onnx
