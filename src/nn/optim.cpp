#include "plait/optim.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

#include "nn/errors.hpp"
#include "plait/ops.hpp"

namespace plait {
namespace detail {

struct OptimizerState {
  std::string name;
  /// Set by the first step.
  std::string scope_name;
  /// By the parameter's name and the state's.
  std::map<std::pair<std::string, std::string>, Tensor> variables;
  /// By the parameter's name.
  std::map<std::string, Tensor> counters;

  std::mutex rate_mutex;
  double rate = 0;
  /// Once it exists it has the last word, since a checkpoint or a run may write it too.
  Tensor rate_variable;
};

}  // namespace detail

namespace optim {
namespace {

using detail::building_error;
using detail::in_quotes;

void check_range(const std::string& what, double value, double limit = INFINITY) {
  if (value >= 0 && value < limit) return;
  std::ostringstream message;
  message << what << " must be at least 0 and below " << limit << ", got " << value;
  throw Error(message.str());
}

void check_parameters(const std::string& optimizer, const std::vector<Tensor>& parameters, const Site& site) {
  const auto refuse = [&](const std::string& message) { throw building_error(optimizer, message, site); };
  if (parameters.empty()) refuse("there is no unfrozen parameter to update");
  std::set<std::string> seen;
  for (const Tensor& parameter : parameters) {
    if (!parameter.is_defined() || !parameter.is_variable()) refuse("a parameter must be a variable");
    const std::string subject = "parameter " + in_quotes(parameter.name());
    if (!is_floating(parameter.dtype()))
      refuse(subject + " is " + to_string(parameter) + ", not floating point");
    if (parameter.graph() != parameters.front().graph()) refuse(subject + " belongs to another graph");
    if (!seen.insert(parameter.name()).second) refuse(subject + " is listed twice");
  }
}

/// Narrow parameters are updated in `f32`, where epsilon and small steps do not vanish.
DType working_type(const Tensor& parameter) { return parameter.dtype() == f64 ? f64 : f32; }

Array zeros_like(const Tensor& parameter, DType dtype) {
  Shape shape;
  for (const Dim& dim : parameter.shape()) shape.push_back(dim.size());
  return Array::zeros({dtype, shape});
}

Tensor write(const Tensor& variable, const Tensor& value) {
  return assign(variable, value.to(variable), {.optimizer = true});
}

}  // namespace

Optimizer::Optimizer(std::string name, double learning_rate)
    : state_(std::make_shared<detail::OptimizerState>()) {
  state_->name = std::move(name);
  set_learning_rate(learning_rate);
}

std::vector<Tensor> Optimizer::minimize(const Tensor& loss, const std::vector<Tensor>& parameters,
                                        Site site) const {
  const SiteScope scope(site);
  const std::vector<Tensor> chosen = parameters.empty() ? parameters_of(loss) : parameters;
  check_parameters(state_->name, chosen, site);
  return apply_gradients(chosen, gradients(loss, chosen), site);
}

std::vector<Tensor> Optimizer::apply_gradients(const std::vector<Tensor>& parameters,
                                               const std::vector<Tensor>& gradients, Site site) const {
  const SiteScope scope(site);
  const auto refuse = [&](const std::string& message) { throw building_error(state_->name, message, site); };
  check_parameters(state_->name, parameters, site);
  if (gradients.size() != parameters.size()) {
    refuse(std::to_string(parameters.size()) + " parameters have " + std::to_string(gradients.size()) +
           " gradients");
  }
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const Tensor& parameter = parameters[index];
    const auto agree = [](const Dim& given, const Dim& wanted) {
      return !given.is_known() || given == wanted;
    };
    if (!std::ranges::equal(gradients[index].shape(), parameter.shape(), agree)) {
      refuse("parameter " + in_quotes(parameter.name()) + " is " + to_string(parameter) +
             ", but its gradient is " + to_string(gradients[index]));
    }
  }

  const Graph graph = parameters.front().graph();
  Tensor& rate = state_->rate_variable;
  if (rate.is_defined() && rate.graph() != graph) refuse("it belongs to another graph; make a new optimiser");
  if (!rate.is_defined()) state_->scope_name = graph.unique_name(state_->name);
  const NameScope names = graph.scope(state_->scope_name);
  if (!rate.is_defined()) {
    const std::scoped_lock lock(state_->rate_mutex);
    rate = graph.variable("learning_rate", Array::scalar(state_->rate), {.trainable = false});
  }
  return step(parameters, gradients, rate);
}

double Optimizer::learning_rate() const {
  const std::scoped_lock lock(state_->rate_mutex);
  return state_->rate_variable.is_defined() ? state_->rate_variable.value().item<double>() : state_->rate;
}

void Optimizer::set_learning_rate(double learning_rate) const {
  check_range(state_->name + ": the learning rate", learning_rate);
  const std::scoped_lock lock(state_->rate_mutex);
  state_->rate = learning_rate;
  if (state_->rate_variable.is_defined()) state_->rate_variable.set(Array::scalar(learning_rate));
}

Tensor Optimizer::state(const Tensor& parameter, const std::string& name, const Array& initial) const {
  Tensor& variable = state_->variables[{parameter.name(), name}];
  if (!variable.is_defined()) {
    variable = parameter.graph().variable(parameter.name() + "/" + name, initial, {.trainable = false});
  }
  return variable;
}

std::vector<Tensor> Optimizer::step_counters(const std::vector<Tensor>& parameters) const {
  std::vector<Tensor> counters;
  Tensor newest;
  for (const Tensor& parameter : parameters) {
    Tensor& counter = state_->counters[parameter.name()];
    if (!counter.is_defined()) {
      if (!newest.is_defined()) newest = state(parameter, "step", Array::scalar(0.0));
      counter = newest;
    }
    counters.push_back(counter);
  }
  return counters;
}

Adam::Adam(const AdamOptions& options) : Optimizer("adam", options.learning_rate), options_(options) {
  check_range("adam: beta1", options.beta1, 1);
  check_range("adam: beta2", options.beta2, 1);
  check_range("adam: epsilon", options.epsilon);
  check_range("adam: weight_decay", options.weight_decay);
}

std::vector<Tensor> Adam::step(const std::vector<Tensor>& parameters, const std::vector<Tensor>& gradients,
                               const Tensor& learning_rate) const {
  struct Correction {
    Tensor rate;
    Tensor epsilon;
  };
  std::vector<Tensor> writes;
  std::map<std::string, Correction> corrections;
  const std::vector<Tensor> counters = step_counters(parameters);
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const Tensor& parameter = parameters[index];
    const Tensor& count = counters[index];
    const auto [entry, is_first] = corrections.try_emplace(count.name());
    Correction& correction = entry->second;
    if (is_first) {
      const Tensor steps = count + 1;
      const Tensor root = sqrt(1 - power(options_.beta2, steps));
      correction = {learning_rate * root / (1 - power(options_.beta1, steps)), options_.epsilon * root};
      writes.push_back(write(count, steps));
    }

    const DType dtype = working_type(parameter);
    Tensor values = parameter.to(dtype);
    Tensor gradient = gradients[index].to(dtype);
    if (options_.weight_decay != 0 && options_.decoupled_weight_decay) {
      values = values * (1 - learning_rate * options_.weight_decay).to(dtype);
    } else if (options_.weight_decay != 0) {
      gradient = gradient + options_.weight_decay * values;
    }

    const Array zeros = zeros_like(parameter, f32);
    const Tensor momentum = state(parameter, "momentum", zeros);
    const Tensor velocity = state(parameter, "velocity", zeros);
    const Tensor maximum = options_.amsgrad ? state(parameter, "maximum_velocity", zeros) : Tensor();
    const AdamState next = adam_with_current_rate(
        {values, momentum.to(dtype), velocity.to(dtype), options_.amsgrad ? maximum.to(dtype) : Tensor()},
        gradient, correction.rate.to(dtype), {options_.beta1, options_.beta2, correction.epsilon.to(dtype)});
    writes.push_back(write(parameter, next.values));
    writes.push_back(write(momentum, next.momentum));
    writes.push_back(write(velocity, next.velocity));
    if (options_.amsgrad) writes.push_back(write(maximum, next.maximum_velocity));
  }
  return writes;
}

Sgd::Sgd(const SgdOptions& options) : Optimizer("sgd", options.learning_rate), options_(options) {
  check_range("sgd: momentum", options.momentum);
  check_range("sgd: weight_decay", options.weight_decay);
  if (options.nesterov && options.momentum == 0) throw Error("sgd: nesterov needs a momentum above 0");
}

std::vector<Tensor> Sgd::step(const std::vector<Tensor>& parameters, const std::vector<Tensor>& gradients,
                              const Tensor& learning_rate) const {
  std::vector<Tensor> writes;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const Tensor& parameter = parameters[index];
    const DType dtype = working_type(parameter);
    const Tensor values = parameter.to(dtype);
    Tensor direction = gradients[index].to(dtype);
    if (options_.weight_decay != 0) direction = direction + options_.weight_decay * values;
    if (options_.momentum != 0) {
      const Tensor momentum = state(parameter, "momentum", zeros_like(parameter, dtype));
      const Tensor next = options_.momentum * momentum + direction;
      writes.push_back(write(momentum, next));
      direction = options_.nesterov ? direction + options_.momentum * next : next;
    }
    writes.push_back(write(parameter, values - learning_rate.to(dtype) * direction));
  }
  return writes;
}

}  // namespace optim
}  // namespace plait
