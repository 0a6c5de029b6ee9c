#pragma once

#include "plait/tensor.hpp"

// The arithmetic of one step. For training a model, see `optim::Adam`.
namespace plait {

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
