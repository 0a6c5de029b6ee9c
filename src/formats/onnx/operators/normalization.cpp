#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

double epsilon_of(const OpCall& op) { return op.real("epsilon", 1e-5); }

/// An input with one number a channel, shaped to broadcast against `x`.
Tensor per_channel(const OpCall& op, int input, const Tensor& x) {
  return with_trailing_axes(op[input].to(x), x.rank() - 1 - op[input].rank());
}

/// The first input, in at least the precision that the node asks for its statistics.
Tensor stashed(const OpCall& op) {
  return element_type(op.integer("stash_type", 1)) == f64 ? op[0].to(f64) : widened(op[0]);
}

Tensors translate_batch_norm(const OpCall& op) {
  op.ignore({"spatial"});  // The rank of the statistics shows it.
  const double momentum = op.real("momentum", 0.9);
  // A model that was exported for training is evaluated here, unless it is itself a training step.
  const bool is_training = op.flag("training_mode") && (op.is_read(1) || op.is_read(2) || !op.known(op[3]));
  const Tensor x = widened(op[0]);
  if (op[3].is_variable() && op[4].is_variable() && op[3].rank() == 1) {
    const BatchNormOptions options{op[1], op[2], 1 - momentum, epsilon_of(op), Layout::nchw};
    return {batch_norm(op.as_computed(0), op[3], op[4], options).to(op[0]), op[3].to(op[0]), op[4].to(op[0])};
  }
  // Not `batch_norm`, which would switch to the batch's statistics when something built on top is trained.
  Ints others = sequence(0, x.rank());
  std::erase(others, 1);
  const Tensor mean = is_training ? x.mean(others) : op[3].to(x);
  const Tensor variance = is_training ? x.variance(others) : op[4].to(x);
  const Tensor scale = op[1].to(x) * rsqrt(variance + epsilon_of(op));
  const auto spread = [&](const Tensor& values) {
    return with_trailing_axes(values, x.rank() - 1 - values.rank());
  };
  const Tensor y =
      ((x - spread(mean)) * spread(scale) + per_channel(op, 2, x)).to(op.as_computed(0)).to(op[0]);
  if (!is_training) return y;
  const auto running = [&](const Tensor& old, const Tensor& batch) {
    return old * momentum + batch.to(old) * (1 - momentum);
  };
  return {y, running(op[3], mean), running(op[4], variance)};
}

Tensors translate_layer_norm(const OpCall& op) {
  const Tensor x = stashed(op);
  const Ints axes = sequence(op.axis(-1), x.rank());
  const Tensor bias = op.has(2) ? op[2].to(x) : Tensor();
  Tensors results = layer_norm(x, {op[1].to(x), bias, axes, epsilon_of(op)}).to(op[0]);
  if (op.wants(1) || op.wants(2)) {
    const DType dtype = element_type(op.integer("stash_type", 1));
    results.push_back(x.mean(axes, true).to(dtype));
    results.push_back(rsqrt(x.variance(axes, true) + epsilon_of(op)).to(dtype));
  }
  return results;
}

Tensor translate_rms_norm(const OpCall& op) {
  return rms_norm(stashed(op), {.axes = sequence(op.axis(-1), op[0].rank()), .epsilon = epsilon_of(op)})
             .to(op[1]) *
         op[1];
}

/// ONNX Runtime's name for it, from before the standard had one.
Tensors translate_simplified_layer_norm(const OpCall& op) {
  const Tensor x = stashed(op);
  const Ints axes = sequence(op.axis(-1), x.rank());
  return {rms_norm(x, {.scale = op[1].to(x), .axes = axes, .epsilon = epsilon_of(op)}).to(op[1]),
          op.wants(1) ? rsqrt(square(x).mean(axes, true) + epsilon_of(op)) : Tensor()};
}

Tensor translate_image_scaler(const OpCall& op) {
  const Tensor bias = shared_constant(op.graph(), Array::from(op.attribute("bias").reals)).to(op[0]);
  return op[0] * op.real("scale", 1) + with_trailing_axes(bias, 2);
}

Tensor translate_instance_norm(const OpCall& op) {
  const Tensor x = op[0];
  return layer_norm(x, {per_channel(op, 1, x), per_channel(op, 2, x), sequence(2, x.rank()), epsilon_of(op)});
}

/// The scale and the bias are for each group before opset 21, and for each channel from then on.
Tensor translate_group_norm(const OpCall& op) {
  const Tensor x = stashed(op);
  const int64_t count = op.integer("num_groups");
  const auto parameter = [&](int input) {
    const Tensor given = op[input].to(x);
    return op.opset() >= 21
               ? given
               : op.expand(given.expand_dims(1), op.list({floor_divide(op.length(x, 1), count)})).flatten();
  };
  return group_norm(x, count, {parameter(1), parameter(2), epsilon_of(op), Layout::nchw}).to(op[0]);
}

Tensor translate_lp_norm(const OpCall& op) {
  const int64_t p = op.integer("p", 2);
  if (p != 1 && p != 2) fail("p must be 1 or 2, got {}", p);
  const Tensor x = op[0];
  const Tensor norm = p == 1 ? abs(x).sum(op.axis(-1), true) : x.norm2(op.axis(-1), true);
  return x / where(norm == 0, 1, norm);
}

Tensor translate_mean_variance_norm(const OpCall& op) {
  const Tensor x = widened(op[0]);
  const Ints given = op.ints("axes", op.flag("across_channels") ? Ints{0, 1, 2, 3} : Ints{0, 2, 3});
  const Axes axes = given.empty() ? Axes() : given;
  if (!op.flag("normalize_variance", true)) return (x - x.mean(axes, true)).to(op[0]);
  return ((x - x.mean(axes, true)) / (sqrt(x.variance(axes, true)) + op.real("epsilon", 1e-9))).to(op[0]);
}

/// The mean square over neighbouring channels is a pooling.
Tensor translate_local_response_norm(const OpCall& op) {
  const Tensor x = widened(op[0]);
  const int64_t size = op.integer("size");
  if (size < 1) fail("the size must be at least 1, got {}", size);
  const PoolOptions window{.kernel = {size, 1},
                           .strides = {1},
                           .padding = {(size - 1) / 2, 0},
                           .padding_end = {size / 2, 0},
                           .count_padding = true};
  const Tensor squares = square(x).expand_dims(-1).flatten(2).expand_dims(1);
  const Tensor mean_square = op.reshape(average_pool_2d(squares, window), shape_of(x));
  return (x / power(mean_square * op.real("alpha", 1e-4) + op.real("bias", 1), op.real("beta", 0.75)))
      .to(op[0]);
}

}  // namespace

Operators normalization_operators() {
  return {
      {.name = "BatchNormalization", .translate = translate_batch_norm, .is_layer = true},
      {.name = "GroupNormalization", .translate = translate_group_norm, .is_layer = true},
      {.name = "InstanceNormalization", .translate = translate_instance_norm, .is_layer = true},
      {.name = "LayerNormalization", .translate = translate_layer_norm, .is_layer = true},
      {.name = "RMSNormalization", .translate = translate_rms_norm, .is_layer = true},
      {.name = "SimplifiedLayerNormalization",
       .translate = translate_simplified_layer_norm,
       .is_layer = true},
      {"ImageScaler", translate_image_scaler},
      {"LpNormalization", translate_lp_norm},
      {"LRN", translate_local_response_norm},
      {"MeanVarianceNormalization", translate_mean_variance_norm},
  };
}

}  // namespace plait::detail::onnx
