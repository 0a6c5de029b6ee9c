#pragma once

#include "plait/nn/layer.hpp"
#include "plait/ops/lstm.hpp"

namespace plait::nn {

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
