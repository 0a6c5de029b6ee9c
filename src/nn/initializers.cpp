#include <cmath>
#include <numbers>
#include <random>

#include "plait/nn/layer.hpp"

namespace plait::nn {
namespace {

/// The standard fixes the engine's output but not its distributions', so those are written here.
class Sampler {
 public:
  explicit Sampler(std::uint64_t seed) : engine_(seed) {}

  /// From 0 up to, but not including, 1.
  double uniform() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }

  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

 private:
  std::mt19937_64 engine_;
};

template <class Draw>
Initializer from_draws(Draw draw) {
  return [draw](const ArrayDescriptor& descriptor, std::uint64_t seed) {
    Sampler sampler(seed);
    const Array values = Array::empty({descriptor.dtype == f32 ? f32 : f64, descriptor.shape});
    if (values.dtype() == f32) {
      for (float& value : values.values<float>()) value = static_cast<float>(draw(sampler));
    } else {
      for (double& value : values.values<double>()) value = draw(sampler);
    }
    return values.to(descriptor.dtype);
  };
}

}  // namespace

Initializer constant(double value) {
  return from_draws([=](Sampler&) { return value; });
}

Initializer uniform(double low, double high) {
  return from_draws([=](Sampler& sampler) { return low + (high - low) * sampler.uniform(); });
}

Initializer normal(double mean, double deviation) {
  return from_draws([=](Sampler& sampler) { return mean + deviation * sampler.normal(); });
}

}  // namespace plait::nn
