#pragma once

#include <string>

#include "plait/nn/layer.hpp"
#include "plait/ops/recurrent.hpp"

namespace plait::nn {

/// See `plait::GruOptions`. The defaults here give PyTorch's cell.
struct GruOptions {
  bool reverse = false;
  bool bidirectional = false;
  bool reset_gate_first = true;
  bool reset_after = true;
  bool flip_z = false;
  GateActivation update_activation = GateActivation::sigmoid;
  GateActivation reset_activation = GateActivation::sigmoid;
  GateActivation output_activation = GateActivation::tanh;
  bool bias = true;
  std::string name = "gru";
};

/// The optional inputs of one application of a `Gru`. See `plait::GruOptions`.
struct GruInputs {
  Tensor init_state = {};
  Tensor mask = {};
  Tensor lengths = {};
};

/// A gated recurrent unit over `[T,N,I]`, with "input_weight", "recurrent_weight", "bias" and, with
/// `reset_after`, "secondary_bias". As a stage of a `Sequential` it gives `GruResult::output`.
class Gru : public Layer {
 public:
  explicit Gru(std::int64_t units, GruOptions options = {});

  GruResult operator()(const Tensor& x, const GruInputs& inputs = {}, Site = {}) const;

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  GruResult recur(const Tensor& x, const GruInputs& inputs) const;

  std::int64_t units_;
  GruOptions options_;
};

/// The defaults give PyTorch's cell, with its two biases as one.
struct LstmOptions {
  bool reverse = false;
  bool bidirectional = false;
  bool bias = true;
  bool peephole = false;
  std::string name = "lstm";
};

/// See `plait::LstmOptions`.
struct LstmInputs {
  Tensor init_state = {};
  Tensor init_cell = {};
  Tensor mask = {};
  Tensor lengths = {};
};

/// A long short-term memory over `[T,N,I]`, with "input_weight", "recurrent_weight", "bias" and, if asked
/// for, "peephole". As a stage of a `Sequential` it gives `LstmResult::output`.
class Lstm : public Layer {
 public:
  explicit Lstm(std::int64_t units, LstmOptions options = {});

  LstmResult operator()(const Tensor& x, const LstmInputs& inputs = {}, Site = {}) const;

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  LstmResult recur(const Tensor& x, const LstmInputs& inputs) const;

  std::int64_t units_;
  LstmOptions options_;
};

}  // namespace plait::nn
