#include "plait/nn/layers.hpp"

#include <cmath>

#include "nn/errors.hpp"
#include "plait/ops.hpp"

namespace plait::nn {
namespace {

using detail::fail_in_layer;
using std::int64_t;

int64_t positive(int64_t count, const std::string& what) {
  if (count < 1) throw Error(what + " must be at least 1, got " + std::to_string(count));
  return count;
}

/// The length of the axis that sizes a layer's parameters.
int64_t features(const Tensor& x, int64_t axis, int lowest_rank) {
  if (!is_floating(x.dtype())) fail_in_layer("the input must be floating point, got " + to_string(x));
  if (x.rank() < lowest_rank) {
    fail_in_layer("the input must have rank " + std::to_string(lowest_rank) + " or more, got " +
                  to_string(x));
  }
  if (!x.dim(axis).is_known()) {
    fail_in_layer("the length of axis " + std::to_string(axis) + " must be known, got " + to_string(x));
  }
  return x.dim(axis).size();
}

int64_t channel_axis(const Tensor& x, std::optional<Layout> chosen) {
  const Layout layout = chosen.value_or(x.layout().value_or(Layout::nchw));
  return layout == Layout::nchw ? 1 : layout == Layout::nhwc ? -1 : 0;
}

Initializer scaled_uniform(int64_t fan_in) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  return uniform(-bound, bound);
}

}  // namespace

Dense::Dense(int64_t units, DenseOptions options)
    : Layer(options.name), units_(positive(units, "Dense: units")), options_(std::move(options)) {}

Tensor Dense::forward(const Tensor& x) const {
  const int64_t inputs = features(x, -1, 1);
  const Initializer initializer = scaled_uniform(inputs);
  const Tensor product =
      matmul(x, parameter("weight", {x.dtype(), {units_, inputs}}, initializer).transpose());
  return options_.bias ? product + parameter("bias", {x.dtype(), {units_}}, initializer) : product;
}

Convolution::Convolution(int64_t channels, ConvolutionOptions options)
    : Layer(options.name),
      channels_(positive(channels, "Convolution: channels")),
      options_(std::move(options)) {
  positive(options_.groups, "Convolution: groups");
  for (const int64_t length : options_.kernel) positive(length, "Convolution: a kernel's length");
}

Tensor Convolution::forward(const Tensor& x) const {
  const int64_t inputs = features(x, channel_axis(x, options_.layout), 3);
  if (inputs % options_.groups != 0 || channels_ % options_.groups != 0) {
    fail_in_layer(std::to_string(options_.groups) + " groups do not divide both " + std::to_string(inputs) +
                  " input channels and " + std::to_string(channels_) + " output channels");
  }
  const std::size_t spatial_rank = x.rank() - 2;
  Shape shape = options_.kernel.size() == 1 ? Shape(spatial_rank, options_.kernel[0]) : options_.kernel;
  if (shape.size() != spatial_rank) {
    fail_in_layer("kernel " + to_string(shape) + " does not match the spatial axes of " + to_string(x));
  }
  shape.insert(shape.begin(), {channels_, inputs / options_.groups});

  const ArrayDescriptor descriptor{x.dtype(), shape};
  const Initializer initializer = scaled_uniform(descriptor.size() / channels_);
  const Tensor weight = parameter("weight", descriptor, initializer);
  const Tensor bias = options_.bias ? parameter("bias", {x.dtype(), {channels_}}, initializer) : Tensor();
  return convolution(x, weight,
                     {.bias = bias,
                      .strides = options_.strides,
                      .dilations = options_.dilations,
                      .padding = options_.padding,
                      .padding_end = options_.padding_end,
                      .padding_style = options_.padding_style,
                      .groups = options_.groups,
                      .layout = options_.layout});
}

Gru::Gru(int64_t units, GruOptions options)
    : Layer(options.name), units_(positive(units, "Gru: units")), options_(std::move(options)) {
  if (units > INT64_MAX / 6) throw Error("Gru: " + std::to_string(units) + " units are too many");
}

GruResult Gru::operator()(const Tensor& x, const GruInputs& inputs, Site site) const {
  const Scope scope(*this, x.graph(), site);
  return recur(x, inputs);
}

Tensor Gru::forward(const Tensor& x) const { return recur(x, {}).output; }

GruResult Gru::recur(const Tensor& x, const GruInputs& inputs) const {
  const int64_t width = features(x, -1, 3);
  const int64_t states = options_.bidirectional ? 2 * units_ : units_;
  const auto make = [&](const std::string& name, Shape shape) {
    return parameter(name, {x.dtype(), std::move(shape)}, scaled_uniform(units_));
  };
  const Tensor input_weight = make("input_weight", {3 * states, width});
  const Tensor recurrent_weight = make(
      "recurrent_weight", options_.bidirectional ? Shape{2, 3 * units_, units_} : Shape{3 * units_, units_});
  const Tensor bias = options_.bias ? make("bias", {3 * states}) : Tensor();
  const Tensor secondary_bias =
      options_.bias && options_.reset_after ? make("secondary_bias", {states}) : Tensor();
  return gru(x, recurrent_weight,
             {.input_weight = input_weight,
              .bias = bias,
              .secondary_bias = secondary_bias,
              .init_state = inputs.init_state,
              .mask = inputs.mask,
              .lengths = inputs.lengths,
              .reverse = options_.reverse,
              .bidirectional = options_.bidirectional,
              .reset_gate_first = options_.reset_gate_first,
              .reset_after = options_.reset_after,
              .flip_z = options_.flip_z,
              .update_activation = options_.update_activation,
              .reset_activation = options_.reset_activation,
              .output_activation = options_.output_activation});
}

Embedding::Embedding(int64_t count, int64_t width, EmbeddingOptions options)
    : Layer(std::move(options.name)),
      table_{options.dtype, {positive(count, "Embedding: count"), positive(width, "Embedding: width")}} {
  if (!is_floating(table_.dtype))
    throw Error("Embedding: " + to_string(table_.dtype) + " is not floating point");
}

Tensor Embedding::forward(const Tensor& x) const { return gather(parameter("weight", table_, normal()), x); }

LayerNorm::LayerNorm(LayerNormOptions options) : Layer(options.name), options_(std::move(options)) {}

Tensor LayerNorm::forward(const Tensor& x) const {
  plait::LayerNormOptions options{.epsilon = options_.epsilon};
  if (options_.affine) {
    const ArrayDescriptor row{x.dtype(), {features(x, -1, 1)}};
    options.scale = parameter("scale", row, constant(1));
    options.bias = parameter("bias", row, constant(0));
  }
  return layer_norm(x, options);
}

BatchNorm::BatchNorm(BatchNormOptions options) : Layer(options.name), options_(std::move(options)) {}

Tensor BatchNorm::forward(const Tensor& x) const {
  const ArrayDescriptor channels{x.dtype(), {features(x, channel_axis(x, options_.layout), 2)}};
  plait::BatchNormOptions options{
      .momentum = options_.momentum, .epsilon = options_.epsilon, .layout = options_.layout};
  if (options_.affine) {
    options.scale = parameter("scale", channels, constant(1));
    options.bias = parameter("bias", channels, constant(0));
  }
  const Tensor mean = state("running_mean", channels, constant(0));
  const Tensor variance = state("running_variance", channels, constant(1));
  return batch_norm(x, mean, variance, options);
}

Dropout::Dropout(double rate) : Model([=](const Tensor& x) { return dropout(x, rate); }, "dropout") {}

MaxPool::MaxPool(const PoolOptions& options)
    : Model([=](const Tensor& x) { return max_pool_2d(x, options); }, "max_pool") {}

AveragePool::AveragePool(const PoolOptions& options)
    : Model([=](const Tensor& x) { return average_pool_2d(x, options); }, "average_pool") {}

Flatten::Flatten() : Model([](const Tensor& x) { return x.flatten(1); }, "flatten") {}

}  // namespace plait::nn
