#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plait/graph.hpp"

namespace plait::detail {
struct OptimizerState;
}

namespace plait::optim {

/// Builds the writes of a training step, for `CompileOptions::updates`. Its state is variables of the graph,
/// which copies of the handle and repeated calls share.
class Optimizer {
 public:
  Optimizer(const Optimizer&) = default;
  Optimizer& operator=(const Optimizer&) = default;
  virtual ~Optimizer() = default;

  /// One step down the gradient of the scalar `loss`, for `parameters`, or else for every unfrozen parameter
  /// that it depends on.
  std::vector<Tensor> minimize(const Tensor& loss, const std::vector<Tensor>& parameters = {},
                               Site = {}) const;
  /// One step with gradients of your own, such as clipped ones.
  std::vector<Tensor> apply_gradients(const std::vector<Tensor>& parameters,
                                      const std::vector<Tensor>& gradients, Site = {}) const;

  double learning_rate() const;
  /// Takes effect in the next run, with no new compilation.
  void set_learning_rate(double learning_rate) const;

 protected:
  Optimizer(std::string name, double learning_rate);

  /// The writes of one step. `learning_rate` is an `f64` scalar.
  virtual std::vector<Tensor> step(const std::vector<Tensor>& parameters,
                                   const std::vector<Tensor>& gradients,
                                   const Tensor& learning_rate) const = 0;
  /// This optimiser's state `name` for `parameter`, created from `initial` on first use.
  Tensor state(const Tensor& parameter, const std::string& name, const Array& initial) const;
  /// For each parameter, an `f64` variable that starts at 0. Those that are first seen together share one.
  std::vector<Tensor> step_counters(const std::vector<Tensor>& parameters) const;

 private:
  std::shared_ptr<detail::OptimizerState> state_;
};

struct AdamOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  /// Adds this much of each parameter to its gradient.
  double weight_decay = 0;
  bool amsgrad = false;
  /// Shrinks the parameters by `learning_rate * weight_decay` instead, as AdamW does.
  bool decoupled_weight_decay = false;
};

/// Adam as in `torch.optim.Adam`. Its moments are `f32` whatever the parameter's type.
class Adam : public Optimizer {
 public:
  explicit Adam(const AdamOptions& options = {});

 protected:
  std::vector<Tensor> step(const std::vector<Tensor>& parameters, const std::vector<Tensor>& gradients,
                           const Tensor& learning_rate) const override;

 private:
  AdamOptions options_;
};

struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// Gradient descent as in `torch.optim.SGD`.
class Sgd : public Optimizer {
 public:
  explicit Sgd(const SgdOptions& options = {});

 protected:
  std::vector<Tensor> step(const std::vector<Tensor>& parameters, const std::vector<Tensor>& gradients,
                           const Tensor& learning_rate) const override;

 private:
  SgdOptions options_;
};

}  // namespace plait::optim
