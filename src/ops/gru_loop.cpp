// The time loop of a GRU and its gradient, unrolled for back ends and sizes that have no kernel.
#include "ops/gru_loop.hpp"

namespace plait::detail {
namespace {

Tensor activate(GateActivation activation, const Tensor& x) {
  switch (activation) {
    case GateActivation::relu: return relu(x);
    case GateActivation::tanh: return tanh(x);
    case GateActivation::sigmoid: return sigmoid(x);
    case GateActivation::hard_sigmoid: return (x * 0.2 + 0.5).clamp(0, 1);
    default: return x;
  }
}

/// `gradient` taken back through an activation that gave `y`.
Tensor deactivate(GateActivation activation, const Tensor& y, const Tensor& gradient) {
  switch (activation) {
    case GateActivation::relu: return where(y > 0, gradient, 0);
    case GateActivation::tanh: return gradient * (1 - square(y));
    case GateActivation::sigmoid: return gradient * y * (1 - y);
    case GateActivation::hard_sigmoid: return where((y > 0) & (y < 1), gradient * 0.2, 0);
    default: return gradient;
  }
}

/// Gates `first` up to `last` of a `3H` axis.
Tensor blocks(const Tensor& x, int64_t axis, int64_t first, int64_t last) {
  const int64_t units = x.dim(axis).size() / 3;
  return x.slice(axis, {first * units, last * units});
}
Tensor block(const Tensor& x, int64_t gate) { return blocks(x, -1, gate, gate + 1); }

Tensor join_gates(const GruCell& cell, const Tensor& z, const Tensor& r, const Tensor& o) {
  return cell.reset_gate_first ? concat({r, z, o}, -1) : concat({z, r, o}, -1);
}

/// One step of one direction.
struct Moment {
  int64_t time;
  int64_t direction;
  Tensor lengths;

  /// `[N, ...]` of a `[T,N,D,...]` operand.
  Tensor of(const Tensor& x) const { return widened(x[{time, Slice(), direction}]); }
  Tensor masked(const Tensor& x, const Tensor& mask) const { return mask.is_defined() ? x * of(mask) : x; }
  /// `x` for the sequences that have not ended.
  Tensor unless_ended(const Tensor& x, const Operand& otherwise) const {
    return lengths.is_defined() ? where(lengths.expand_dims(1) > time, x, otherwise) : x;
  }
};

/// Collects `[N, ...]` values by direction and time.
class Series {
 public:
  Series(int64_t steps, int64_t directions) : values_(directions, std::vector<Tensor>(steps)) {}
  void set(const Moment& moment, const Tensor& value) { values_[moment.direction][moment.time] = value; }

  Tensor as(const Call& call, int result) const {
    const TensorType& type = call.result_type(result);
    if (type.size() == 0 || !values_[0][0].is_defined()) return zeros(call.graph(), type);
    std::vector<Tensor> directions(values_.size());
    std::ranges::transform(values_, directions.begin(),
                           [](const std::vector<Tensor>& steps) { return stack(steps); });
    return stack(directions, 2).to(type.dtype);
  }

 private:
  std::vector<std::vector<Tensor>> values_;
};

GruLoop loop_of(const Call& call) {
  return {GruCell::of(call.node().attributes), call[0], call[1], call[2], call[3], call[4], call[5]};
}

Tensors unroll(const Call& call) {
  const GruLoop loop = loop_of(call);
  const GruCell& cell = loop.cell;
  const int64_t steps = call.sizes(0)[0], directions = call.sizes(0)[2];
  Series outputs(steps, directions), gates(steps, directions), candidates(steps, directions);
  std::vector<Tensor> states(directions);
  for (int64_t direction = 0; direction < directions; ++direction) {
    const Tensor weights = widened(loop.recurrent[direction]);
    const auto times = [&](const Tensor& x, int64_t gate) {
      return matmul(x, blocks(weights, 0, gate, gate + 1).transpose());
    };
    Tensor p = widened(loop.init_state[{Slice(), direction}]);
    for (int64_t i = 0; i < steps; ++i) {
      const Moment now{cell.runs_backward(direction) ? steps - 1 - i : i, direction, loop.lengths};
      const Tensor projected = now.of(loop.projected);
      const Tensor u = now.masked(p, loop.mask);
      const Tensor z =
          activate(cell.update, block(projected, cell.update_block()) + times(u, cell.update_block()));
      const Tensor r =
          activate(cell.reset, block(projected, cell.reset_block()) + times(u, cell.reset_block()));
      Tensor c = times(cell.reset_after ? u : r * u, 2);
      if (cell.reset_after) {
        if (call.has(3)) c = c + widened(loop.secondary_bias[direction]);
        candidates.set(now, now.unless_ended(c, 0));
        c = r * c;
      }
      const Tensor o = activate(cell.output, block(projected, 2) + c);
      const Tensor h = cell.flip_z ? (1 - z) * p + z * o : z * p + (1 - z) * o;
      gates.set(now, now.unless_ended(join_gates(cell, z, r, o), 0));
      outputs.set(now, now.unless_ended(h, 0));
      p = now.unless_ended(h, p);
    }
    states[direction] = p;
  }
  return {outputs.as(call, 0), stack(states, 1).to(call[0]), gates.as(call, 2), candidates.as(call, 3)};
}

Tensors unroll_gradient(const Call& call) {
  const GruCell cell = GruCell::of(call.node().attributes);
  const Tensor previous = call[1], mask = call[6];
  const Shape shape = call.sizes(1);
  const int64_t steps = shape[0], directions = shape[2];
  Series projected(steps, directions);
  std::vector<Tensor> carried(directions);
  for (int64_t direction = 0; direction < directions; ++direction) {
    const Tensor weights = widened(call[0][direction]);
    const auto times = [&](const Tensor& x, int64_t gate) {
      return matmul(x, blocks(weights, 0, gate, gate + 1));
    };
    Tensor carry = call.has(5) ? widened(call[5][{Slice(), direction}])
                               : zeros(call.graph(), {weights.dtype(), {shape[1], shape[3]}});
    for (int64_t i = 0; i < steps; ++i) {
      const Moment now{cell.runs_backward(direction) ? i : steps - 1 - i, direction, call[7]};
      const Tensor p = now.of(previous), gates = now.of(call[2]);
      const Tensor z = block(gates, cell.update_block()), r = block(gates, cell.reset_block()),
                   o = block(gates, 2);
      const Tensor dh = call.has(4) ? carry + now.of(call[4]) : carry;
      const Tensor dz = deactivate(cell.update, z, dh * (cell.flip_z ? o - p : p - o));
      const Tensor d_o = deactivate(cell.output, o, dh * (cell.flip_z ? z : 1 - z));
      const Tensor through = times(cell.reset_after ? d_o * r : d_o, 2);
      const Tensor dr =
          deactivate(cell.reset, r, cell.reset_after ? d_o * now.of(call[3]) : through * now.masked(p, mask));
      const Tensor du = times(dz, cell.update_block()) + times(dr, cell.reset_block()) +
                        (cell.reset_after ? through : through * r);
      projected.set(now, now.unless_ended(join_gates(cell, dz, dr, d_o), 0));
      carry = now.unless_ended(dh * (cell.flip_z ? 1 - z : z) + now.masked(du, mask), carry);
    }
    carried[direction] = carry;
  }
  return {projected.as(call, 0), stack(carried, 1).to(previous)};
}

/// The state that each step started from: the output before it, or the initial state.
Tensor previous_states(const GruLoop& loop, const Tensor& output) {
  if (output.dim(0) == Dim(0)) return output;
  std::vector<Tensor> directions;
  for (int64_t direction = 0; direction < output.dim(2).size(); ++direction) {
    const Tensor states = output[{Slice(), Slice(), direction}];
    const Tensor initial = loop.init_state[{new_axis, Slice(), direction}];
    if (!loop.cell.runs_backward(direction)) {
      directions.push_back(concat({initial, states[Slice{.stop = -1}]}));
      continue;
    }
    Tensor shifted = concat({states[Slice{1}], initial});
    if (loop.lengths.is_defined())
      shifted = where(output.graph().iota({output.dim(0), 1, 1}) + 1 == loop.lengths.expand_dims(1), initial,
                      shifted);
    directions.push_back(shifted);
  }
  return stack(directions, 2);
}

/// `[T,N,D,A]` times `[D,A,B]`, for each direction.
Tensor per_direction(const Tensor& x, const Tensor& weights) {
  return contract(x.permute({2, 0, 1, 3}), weights, 1, 1).permute({1, 2, 0, 3});
}

}  // namespace

GruLoop gru_loop_gradients(const GruLoop& loop, const Tensor& output, const Tensor& gates, Tensor candidate,
                           const Tensor& output_gradient, const Tensor& state_gradient) {
  const GruCell& cell = loop.cell;
  const Tensor previous = previous_states(loop, output);
  const Tensor u = loop.mask.is_defined() ? previous * loop.mask : previous;
  const Tensor output_weights = blocks(loop.recurrent, 1, 2, 3);
  if (!cell.reset_after) {
    candidate = {};
  } else if (!candidate.is_defined()) {
    candidate = per_direction(u, output_weights.transpose());
    if (loop.secondary_bias.is_defined()) candidate = candidate + loop.secondary_bias;
  }
  const Tensors swept = apply_all(
      "gru_loop_gradient",
      {loop.recurrent, previous, gates, candidate, output_gradient, state_gradient, loop.mask, loop.lengths},
      cell.attributes());

  // What is left needs no loop: the weights' gradients are products over all steps at once.
  const Tensor r = block(gates, cell.reset_block());
  const Tensor for_gates = blocks(swept[0], -1, 0, 2);
  const Tensor for_candidate = cell.reset_after ? block(swept[0], 2) * r : block(swept[0], 2);
  const auto outer_sum = [](const Tensor& a, const Tensor& b) {
    return contract(a.permute({2, 3, 0, 1}), b.permute({2, 0, 1, 3}), 1, 2);
  };
  GruLoop gradients{.projected = swept[0],
                    .recurrent = concat(
                        {outer_sum(for_gates, u), outer_sum(for_candidate, cell.reset_after ? u : r * u)}, 1),
                    .init_state = swept[1]};
  if (loop.secondary_bias.is_defined())
    gradients.secondary_bias =
        cell.reset_after ? for_candidate.sum({0, 1}) : full_like(loop.secondary_bias, 0);
  if (loop.mask.is_defined()) {
    const Tensor through = per_direction(for_candidate, output_weights);
    gradients.mask = previous * (per_direction(for_gates, blocks(loop.recurrent, 1, 0, 2)) +
                                 (cell.reset_after ? through : through * r));
  }
  return gradients;
}

GruCell GruCell::of(const Attributes& attributes) {
  return {attributes.flag("reverse"),
          attributes.flag("reset_gate_first"),
          attributes.flag("reset_after"),
          attributes.flag("flip_z"),
          attributes.choice<GateActivation>("update_activation"),
          attributes.choice<GateActivation>("reset_activation"),
          attributes.choice<GateActivation>("output_activation")};
}

Attributes GruCell::attributes() const {
  return {{"reverse", reverse},
          {"reset_gate_first", reset_gate_first},
          {"reset_after", reset_after},
          {"flip_z", flip_z},
          {"update_activation", static_cast<int64_t>(update)},
          {"reset_activation", static_cast<int64_t>(reset)},
          {"output_activation", static_cast<int64_t>(output)}};
}

OpTable gru_loop_ops() {
  return {
      {.name = "gru_loop",
       .optional_from = 3,
       .has_optional_results = true,
       .infer =
           [](const Call& call) {
             const TensorType states{call.dtype(0), joined(Dims{call.type(0).shape[0]}, call.type(2).shape)};
             return Types{states, call.type(2), call.type(0), states};
           },
       .decompose = unroll,
       .gradient =
           [](const Backward& node) {
             const GruLoop found = gru_loop_gradients(loop_of(node), node.result(0), node.result(2),
                                                      node.result(3), node.gradient(0), node.gradient(1));
             return Tensors{found.projected, found.recurrent, found.init_state, found.secondary_bias,
                            found.mask};
           },
       .results_with_gradient_rule = 2},
      {.name = "gru_loop_gradient",
       .optional_from = 3,
       .infer =
           [](const Call& call) {
             return Types{call.type(2), TensorType{call.dtype(1), part(call.type(1).shape, 1)}};
           },
       .decompose = unroll_gradient},
  };
}

}  // namespace plait::detail
