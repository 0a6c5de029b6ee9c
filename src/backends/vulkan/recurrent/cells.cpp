#include "backends/vulkan/recurrent/time_loop.hpp"
#include "ops/kernel_ops.hpp"
#include "ops/recurrent/lstm_cell.hpp"

namespace plait::detail::vulkan {
namespace {

Value activate(GateActivation kind, Value x) {
  const auto above_zero = [](Value y) { return compute(ScalarOp::maximum, f32, y, y.like(0.0)); };
  switch (kind) {
    case GateActivation::relu: return above_zero(x);
    case GateActivation::tanh: return compute(ScalarOp::tanh, f32, x);
    case GateActivation::sigmoid: return compute(ScalarOp::sigmoid, f32, x);
    case GateActivation::hard_sigmoid:
      return compute(ScalarOp::minimum, f32, above_zero(multiply_add(x, 0.2, 0.5)), x.like(1.0));
    default: return x;
  }
}

/// The gradient before an activation, from the one after it and the activated value.
Value back_through(GateActivation kind, Value gradient, Value y) {
  switch (kind) {
    case GateActivation::relu: return pick(y > 0, gradient, 0);
    case GateActivation::tanh: return gradient * multiply_add(-y, y, 1);
    case GateActivation::sigmoid: return gradient * y * (1 - y);
    case GateActivation::hard_sigmoid: return pick((y > 0) & (y < 1), 0.2 * gradient, 0);
    default: return gradient;
  }
}

Values read_gates(TimeLoop& loop, int input) {
  Values all;
  for (int gate = 0; gate < loop.gates; ++gate) all.push_back(loop.read(input, loop.now(gate)));
  return all;
}

void write_gates(TimeLoop& loop, int output, const Values& all) {
  for (int gate = 0; gate < loop.gates; ++gate) loop.write(output, loop.now(gate), all[gate]);
}

Launch gru(TimeLoop& loop, const GruCell& cell) {
  constexpr int projected = 0, init_state = 2, secondary_bias = 3, mask = 4, lengths = 5;
  constexpr int output = 0, last_state = 1, gates = 2, candidate = 3;
  const int z = cell.update_block(), r = cell.reset_block(), o = 2;
  const Slot state = loop.carry(init_state, last_state);
  const Value bias = loop.read(secondary_bias, loop.in_direction());
  return loop.run(lengths, {output, gates, candidate}, [&] {
    Values open = read_gates(loop, projected);
    const Value seen = state.get() * loop.read(mask, loop.now(), 1);
    const Values products = loop.project(seen, 0, cell.reset_after ? 3 : 2);
    open[z] = activate(cell.update, open[z] + products[z]);
    open[r] = activate(cell.reset, open[r] + products[r]);
    const Value recurrence = cell.reset_after ? products[o] + bias : loop.project(seen * open[r], o, 1)[0];
    open[o] = activate(cell.output,
                       cell.reset_after ? multiply_add(open[r], recurrence, open[o]) : recurrence + open[o]);
    const Value taken = cell.flip_z ? open[o] : state.get(), other = cell.flip_z ? state.get() : open[o];
    // Rounding the state makes a stream of single steps equal to one long run.
    state.set(rounded(multiply_add(open[z], taken, (1 - open[z]) * other), loop.dtype));
    loop.write(output, loop.now(), state.get());
    loop.write(candidate, loop.now(), recurrence);
    write_gates(loop, gates, open);
  });
}

Launch gru_gradient(TimeLoop& loop, const GruCell& cell) {
  constexpr int previous = 1, gates = 2, candidate = 3, output_gradient = 4, state_gradient = 5, mask = 6,
                lengths = 7;
  constexpr int projected_gradient = 0, init_gradient = 1;
  const int z = cell.update_block(), r = cell.reset_block(), o = 2;
  const Slot of_state = loop.carry(state_gradient, init_gradient);
  return loop.run(lengths, {projected_gradient}, [&] {
    const Values open = read_gates(loop, gates);
    const Value state = loop.read(previous, loop.now()), kept = loop.read(mask, loop.now(), 1);
    const Value total = of_state.get() + loop.read(output_gradient, loop.now());
    Values before(3);
    before[z] = back_through(cell.update, total * (cell.flip_z ? open[o] - state : state - open[o]), open[z]);
    before[o] = back_through(cell.output, total * (cell.flip_z ? open[z] : 1 - open[z]), open[o]);
    Value of_seen;
    if (cell.reset_after) {
      before[r] = back_through(cell.reset, before[o] * loop.read(candidate, loop.now()), open[r]);
      of_seen = loop.project_back({before[0], before[1], before[o] * open[r]}, 0);
    } else {
      const Value of_reset_state = loop.project_back({before[o]}, o);
      before[r] = back_through(cell.reset, of_reset_state * state * kept, open[r]);
      of_seen = multiply_add(of_reset_state, open[r], loop.project_back({before[0], before[1]}, 0));
    }
    of_state.set(multiply_add(of_seen, kept, total * (cell.flip_z ? 1 - open[z] : open[z])));
    write_gates(loop, projected_gradient, before);
  });
}

/// Gives `sum` plus a gate's peephole weight times `factor`.
auto peepholes(TimeLoop& loop, int input) {
  Values weights;
  for (int gate = 0; loop.has(input) && gate < 4; ++gate)
    weights.push_back(loop.read(input, loop.in_direction(gate, 4)));
  return [weights](int gate, Value factor, Value sum) {
    return weights.empty() ? sum : multiply_add(weights[gate], factor, sum);
  };
}

/// With one gate it is the RNN.
Launch lstm(TimeLoop& loop, const LstmCell& cell) {
  using namespace lstm_forward;
  constexpr int output = 0, last_state = 1, last_cell = 2, cells = 3, gates = 4;
  const int i = 0, f = cell.forget_block(), z = cell.proposal_block(), o = 3;
  const Slot state = loop.carry(init_state, last_state), memory = loop.carry(init_cell, last_cell);
  const auto peep = peepholes(loop, peephole);
  return loop.run(lengths, {output, cells, gates}, [&] {
    Values open = read_gates(loop, projected);
    const Values products =
        loop.project(state.get() * loop.read(mask, loop.now(), 1), 0, static_cast<int>(loop.gates));
    for (int gate = 0; gate < loop.gates; ++gate) open[gate] = open[gate] + products[gate];
    if (loop.gates == 1) {
      state.set(rounded(activate(cell.activation, open[0]), loop.dtype));
    } else {
      open[i] = activate(cell.input, peep(i, memory.get(), open[i]));
      open[f] = activate(cell.forget, peep(f, memory.get(), open[f]));
      open[z] = activate(cell.proposal, peep(z, memory.get(), open[z]));
      memory.set(multiply_add(open[f], memory.get(), open[i] * open[z]));
      open[o] = activate(cell.output, peep(o, memory.get(), open[o]));
      state.set(rounded(open[o] * activate(cell.activation, memory.get()), loop.dtype));
      loop.write(cells, loop.now(), memory.get());
      write_gates(loop, gates, open);
    }
    loop.write(output, loop.now(), state.get());
  });
}

Launch lstm_gradient(TimeLoop& loop, const LstmCell& cell) {
  using namespace lstm_backward;
  constexpr int projected_gradient = 0, init_gradient = 1, init_cell_gradient = 2;
  const int i = 0, f = cell.forget_block(), z = cell.proposal_block(), o = 3;
  const Slot of_state = loop.carry(state_gradient, init_gradient),
             of_memory = loop.carry(last_cell_gradient, init_cell_gradient);
  const auto peep = peepholes(loop, peephole);
  return loop.run(lengths, {projected_gradient}, [&] {
    const Value total = of_state.get() + loop.read(output_gradient, loop.now()),
                result = loop.read(results, loop.now());
    Values before(loop.gates);
    if (loop.gates == 1) {
      before[0] = back_through(cell.activation, total, result);
    } else {
      const Values open = read_gates(loop, gates);
      const Value shown = activate(cell.activation, result);
      before[o] = back_through(cell.output, total * shown, open[o]);
      const Value of_cell = peep(o, before[o],
                                 of_memory.get() + loop.read(cells_gradient, loop.now()) +
                                     back_through(cell.activation, total * open[o], shown));
      before[i] = back_through(cell.input, of_cell * open[z], open[i]);
      before[f] = back_through(cell.forget, of_cell * loop.read(previous_cells, loop.now()), open[f]);
      before[z] = back_through(cell.proposal, of_cell * open[i], open[z]);
      of_memory.set(of_cell * open[f]);
      for (int gate = 0; gate < o; ++gate) of_memory.set(peep(gate, before[gate], of_memory.get()));
    }
    of_state.set(loop.project_back(before, 0) * loop.read(mask, loop.now(), 1));
    write_gates(loop, projected_gradient, before);
  });
}

}  // namespace

Launch write_cell(TimeLoop& loop, const CallStep& step) {
  if (loop.gates == 3) return (loop.is_gradient ? gru_gradient : gru)(loop, GruCell::of(step.attributes));
  return (loop.is_gradient ? lstm_gradient : lstm)(loop, LstmCell::of(step.attributes));
}

}  // namespace plait::detail::vulkan
