#pragma once

#include "plait/tensor.hpp"

namespace plait {

struct CrossEntropyOptions {
  /// The axis of the classes.
  std::int64_t axis = -1;
  /// The share of each label's probability that is spread evenly over all classes.
  double label_smoothing = 0;
  /// A class number whose examples have no loss and no gradient. It need not be in range.
  std::optional<std::int64_t> ignored_index = {};
};

/// The loss of each example. `labels` are class numbers, shaped as `logits` without the class axis, or
/// probabilities shaped as `logits`.
Tensor softmax_cross_entropy(const Tensor& logits, const Tensor& labels,
                             const CrossEntropyOptions& options = {}, Site = {});

/// What an Adam step reads and gives back.
struct AdamState {
  Tensor values = {};
  Tensor momentum = {};
  Tensor velocity = {};
  /// Giving it selects AMSGrad.
  Tensor maximum_velocity = {};
};

/// Each is a number or a tensor, which may change from run to run.
struct AdamCoefficients {
  Operand beta1 = 0.9;
  Operand beta2 = 0.999;
  Operand epsilon = 1e-8;
};

/// One Adam step at `learning_rate * sqrt(1 - beta2_power) / (1 - beta1_power)`. It writes no variable.
AdamState adam(const AdamState& state, const Tensor& gradient, const Operand& learning_rate,
               const Operand& beta1_power, const Operand& beta2_power,
               const AdamCoefficients& coefficients = {}, Site = {});

/// One Adam step with no bias correction: `values - rate * momentum / (sqrt(velocity) + epsilon)`.
AdamState adam_with_current_rate(const AdamState& state, const Tensor& gradient, const Operand& rate,
                                 const AdamCoefficients& coefficients = {}, Site = {});

}  // namespace plait
