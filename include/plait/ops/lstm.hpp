#pragma once

#include "plait/ops/recurrent.hpp"

// For `T` steps, `N` sequences, `I` inputs and `H` units. When bidirectional, each `H` or `4H` axis below
// doubles and holds the forward direction first, but the recurrent weight gains a first axis of length 2.
namespace plait {

/// One step from state `p` is `h = activation(x[t] @ W' + b + (p * mask) @ R')`.
struct RnnOptions {
  /// `[H,I]`. Without it the source is already projected.
  Tensor input_weight = {};
  /// `[H]`.
  Tensor bias = {};
  /// `[N,H]`; zeros by default.
  Tensor init_state = {};
  /// Recurrent dropout: broadcasts to `[T,N,H]` and scales the state that the next step sees.
  Tensor mask = {};
  /// `[N]` integers from 0 to `T`. Past its length a sequence's output is 0 and its state stands still.
  Tensor lengths = {};
  /// Runs from the last step to the first. Ignored when bidirectional.
  bool reverse = false;
  bool bidirectional = false;
  GateActivation activation = GateActivation::tanh;
};

struct RnnResult {
  /// `[T,N,H]`.
  Tensor output = {};
  /// `[N,H]`.
  Tensor last_state = {};
};

/// A recurrent layer with a single gate over `x`, `[T,N,I]`. `recurrent_weight` is `[H,H]`.
RnnResult rnn(const Tensor& x, const Tensor& recurrent_weight, const RnnOptions& options = {}, Site = {});

/// A `4H` axis holds the input, forget, cell and output gates i, f, z, o, as in PyTorch. One step from state
/// `p` and cell `q`, with `P` the blocks of `x[t] @ W' + b + (p * mask) @ R'`:
///
///     i = fi(Pi + peephole_i * q)    f = ff(Pf + peephole_f * q)    z = fz(Pz + peephole_z * q)
///     c = f * q + i * z              o = fo(Po + peephole_o * c)    h = o * activation(c)
struct LstmOptions {
  /// `[4H,I]`. Without it the source is already projected.
  Tensor input_weight = {};
  /// `[4H]`.
  Tensor bias = {};
  /// `[N,H]` each; zeros by default.
  Tensor init_state = {};
  Tensor init_cell = {};
  /// `[4H]`; zeros by default.
  Tensor peephole = {};
  /// As for `rnn`.
  Tensor mask = {};
  Tensor lengths = {};
  bool reverse = false;
  bool bidirectional = false;
  /// Orders the gates i, z, f, o.
  bool forget_gate_last = false;
  GateActivation input_activation = GateActivation::sigmoid;
  GateActivation forget_activation = GateActivation::sigmoid;
  GateActivation cell_activation = GateActivation::tanh;
  GateActivation output_activation = GateActivation::sigmoid;
  /// Of the cell, on its way to the output.
  GateActivation activation = GateActivation::tanh;
};

struct LstmResult {
  /// `[T,N,H]`.
  Tensor output = {};
  /// `[N,H]` each.
  Tensor last_state = {};
  Tensor last_cell = {};
  /// `[T,N,H]`, the cell after each step. It costs nothing unless it is used.
  Tensor cells = {};
};

/// A long short-term memory over `x`, `[T,N,I]`. `recurrent_weight` is `[4H,H]`.
LstmResult lstm(const Tensor& x, const Tensor& recurrent_weight, const LstmOptions& options = {}, Site = {});

}  // namespace plait
