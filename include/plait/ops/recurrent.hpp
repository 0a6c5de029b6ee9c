#pragma once

#include "plait/tensor.hpp"

// For `T` steps, `N` sequences, `I` inputs and `H` units. When bidirectional, each `H`, `3H` or `4H` axis
// below doubles and holds the forward direction first, but the recurrent weight gains a first axis of
// length 2.
namespace plait {

/// `hard_sigmoid` is `clamp(0.2x + 0.5, 0, 1)`.
enum class GateActivation : std::uint8_t { none, relu, tanh, sigmoid, hard_sigmoid };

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

/// A `3H` axis holds the gates z, r, o.
struct GruOptions {
  /// `[3H,I]`. Without it the source is already projected.
  Tensor input_weight = {};
  /// `[3H]`.
  Tensor bias = {};
  /// `[H]`, added to the recurrent product of the output gate. Used only with `reset_after`.
  Tensor secondary_bias = {};
  /// `[N,H]`; zeros by default.
  Tensor init_state = {};
  /// Recurrent dropout: broadcasts to `[T,N,H]` and scales the state that the gates see.
  Tensor mask = {};
  /// `[N]` integers from 0 to `T`. Past its length a sequence's output is 0 and its state stands still.
  Tensor lengths = {};
  /// Runs from the last step to the first. Ignored when bidirectional.
  bool reverse = false;
  bool bidirectional = false;
  /// Also gives `GruResult::z_state`, for `gru_gradients`. `gradients` does not need it.
  bool training = false;
  /// Orders the gates r, z, o.
  bool reset_gate_first = false;
  /// Applies the reset gate after the recurrent product instead of before it.
  bool reset_after = false;
  /// `h = (1 - z) * p + z * o` instead of `z * p + (1 - z) * o`.
  bool flip_z = false;
  GateActivation update_activation = GateActivation::sigmoid;
  GateActivation reset_activation = GateActivation::sigmoid;
  GateActivation output_activation = GateActivation::tanh;
};

struct GruResult {
  /// `[T,N,H]`.
  Tensor output = {};
  /// `[N,H]`.
  Tensor last_state = {};
  /// `[T,N,3H]`, the gates after activation. Only with `GruOptions::training`.
  Tensor z_state = {};

  /// The results by position, in the order above.
  const Tensor& operator[](int index) const;
};

/// A gated recurrent unit over `x`, `[T,N,I]`. `recurrent_weight` is `[3H,H]`, or `[2,3H,H]` when
/// bidirectional.
GruResult gru(const Tensor& x, const Tensor& recurrent_weight, const GruOptions& options = {}, Site = {});

/// Each is undefined where the forward input was absent.
struct GruGradients {
  Tensor source = {};
  Tensor recurrent_weight = {};
  Tensor input_weight = {};
  Tensor bias = {};
  Tensor init_state = {};
  Tensor secondary_bias = {};
};

/// The gradients of a `gru` call from its `output` and `z_state`, given the gradient of `output` and,
/// optionally, of `last_state`.
GruGradients gru_gradients(const Tensor& x, const Tensor& recurrent_weight, const Tensor& output,
                           const Tensor& z_state, const Tensor& output_gradient,
                           const GruOptions& options = {}, const Tensor& state_gradient = {}, Site = {});

}  // namespace plait
