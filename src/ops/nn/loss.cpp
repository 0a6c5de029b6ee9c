#include "plait/ops/loss.hpp"

#include "ops/build.hpp"

namespace plait {

using namespace detail;

namespace {

double label_smoothing(const Call& call) {
  const double share = call->has("label_smoothing") ? call->real("label_smoothing") : 0;
  if (std::isnan(share) || share < 0 || share > 1) fail("label_smoothing must be from 0 to 1, got {}", share);
  return share;
}

Types infer_cross_entropy(const Call& call) {
  label_smoothing(call);
  require(Domain::floating, call.type(0), "the logits");
  Dims shape = call.type(0).shape;
  shape.erase(shape.begin() + axis_of(call));
  if (is_integer(call.dtype(1))) {
    require_type(call, 1, "class labels", call.dtype(1), shape);
  } else {
    if (call->has("ignored_index")) fail("ignored_index needs class labels, got {}", call.type(1));
    require_type(call, 1, "labels that are probabilities", call.dtype(0), call.type(0).shape);
  }
  return TensorType{call.dtype(0), shape};
}

/// `x`, which broadcasts against the labels, or 0 where they are ignored.
Tensor unless_ignored(const Call& call, const Tensor& x) {
  return call->has("ignored_index") ? where(call[1].to(i64) == call->integer("ignored_index"), 0, x) : x;
}

/// For class labels. It has the logits' shape.
Tensor is_label(const Call& call) {
  const int axis = axis_of(call);
  const Length classes = call.lengths(0)[axis];
  const Tensor labels = checked_index(unless_ignored(call, call[1]).expand_dims(axis), 0, classes, "label");
  const DType counter = classes < (1 << 24) ? f32 : i64;
  return labels.to(counter) == call.graph().iota(call[0].shape(), axis, counter);
}

Tensor decompose_cross_entropy(const Call& call) {
  const int axis = axis_of(call);
  const double smoothing = label_smoothing(call);
  const Tensor log_probabilities = widened(call[0]).log_softmax(axis);
  const auto smoothed_loss = [&](const Tensor& sum) {
    return -(smoothing == 0 ? sum : sum * (1 - smoothing) + log_probabilities.mean(axis) * smoothing)
                .to(call[0]);
  };
  if (is_integer(call.dtype(1))) {
    // The label's logit is found in the same pass as the largest.
    const Tensor x = widened(call[0]), largest = stop_gradient(x.max(axis, true));
    const Tensor own = where(is_label(call), x, 0).sum(axis, true) - largest;
    return unless_ignored(call, smoothed_loss((own - log(exp(x - largest).sum(axis, true))).squeeze(axis)));
  }
  // A class with no weight adds nothing, even where its logit is -inf.
  const Tensor is_masked = (call[1] == 0) & is_inf(log_probabilities);
  return smoothed_loss((where(is_masked, 0, log_probabilities) * widened(call[1])).sum(axis));
}

/// Class labels add up to 1, so that it needs no sum of its own.
Tensor cross_entropy_gradient(const Backward& node) {
  const int axis = axis_of(node);
  const double smoothing = label_smoothing(node);
  Tensor shares = exp(widened(node[0]).log_softmax(axis));
  Tensor wanted = is_integer(node.dtype(1)) ? is_label(node).to(shares) : widened(node[1]);
  if (smoothing != 0)
    wanted = wanted * (1 - smoothing) +
             constant(node.graph(), smoothing, shares.dtype()) / number_like(node.lengths(0)[axis], shares);
  if (!is_integer(node.dtype(1))) shares = shares * wanted.sum(axis, true);
  return ((shares - wanted) * widened(unless_ignored(node, node.gradient())).expand_dims(axis)).to(node[0]);
}

Types infer_loss(const Call& call) {
  require_same_dtype(call.type(0), call.type(1));
  require_broadcasts_to(call.type(1), call.type(0).shape, "the second operand");
  return same_as_floating_input(call);
}

Tensor difference(const Call& call) { return widened(call[0]) - widened(call[1]); }

Tensor bounded_log(const Tensor& x) { return log(x).clamp_min(-100); }

Tensor decompose_binary_cross_entropy(const Call& call) {
  const Tensor p = widened(call[0]);
  const Tensor labels = widened(call[1]);
  return ((labels - 1) * bounded_log(1 - p) - labels * bounded_log(p)).to(call[0]);
}

/// It stays finite at 0 and 1.
Tensors binary_cross_entropy_gradient(const Backward& node) {
  const Tensor p = widened(node[0]);
  const Tensor gradient = widened(node.gradient());
  return {(gradient * difference(node) / (p * (1 - p)).clamp_min(1e-12)).to(node[0]),
          (gradient * (bounded_log(1 - p) - bounded_log(p))).to(node[0])};
}

Tensor decompose_sigmoid_cross_entropy(const Call& call) {
  const Tensor x = widened(call[0]);
  const Tensor labels = widened(call[1]);
  return (labels * softplus(-x) + (1 - labels) * softplus(x)).to(call[0]);
}

Types infer_smooth_l1(const Call& call) {
  if (!std::isfinite(call->real("beta")) || call->real("beta") < 0)
    fail("beta cannot be {}", call->real("beta"));
  return infer_loss(call);
}

Tensor decompose_smooth_l1(const Call& call) {
  const double beta = call->real("beta");
  const Tensor distance = abs(difference(call));
  return (beta == 0 ? distance : where(distance < beta, square(distance) / (2 * beta), distance - beta / 2))
      .to(call[0]);
}

}  // namespace

OpTable detail::loss_ops() {
  return {
      {.id = Op::softmax_cross_entropy,
       .signature = "logits, labels; axis: integer, label_smoothing?: real, ignored_index?: integer",
       .infer = infer_cross_entropy,
       .decompose = decompose_cross_entropy,
       .gradient = cross_entropy_gradient,
       .operands_with_gradient_rule = 1},
      {.id = Op::binary_cross_entropy,
       .signature = "probabilities, labels",
       .infer = infer_loss,
       .decompose = decompose_binary_cross_entropy,
       .gradient = binary_cross_entropy_gradient},
      {.id = Op::sigmoid_cross_entropy,
       .signature = "logits, labels",
       .infer = infer_loss,
       .decompose = decompose_sigmoid_cross_entropy},
      {.id = Op::mean_squared_error,
       .signature = "predictions, targets; axes?: integers",
       .infer =
           [](const Call& call) {
             infer_loss(call);
             return find_op(Op::mean).infer(call);
           },
       .decompose =
           [](const Call& call) { return square(difference(call)).mean(reduced_axes(call)).to(call[0]); }},
      {.id = Op::smooth_l1,
       .signature = "predictions, targets; beta: real",
       .infer = infer_smooth_l1,
       .decompose = decompose_smooth_l1},
  };
}

Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& labels, Site site) {
  return apply(Op::binary_cross_entropy, {probabilities, labels}, {}, site);
}

Tensor sigmoid_cross_entropy(const Tensor& logits, const Tensor& labels, Site site) {
  return apply(Op::sigmoid_cross_entropy, {logits, labels}, {}, site);
}

Tensor mean_squared_error(const Tensor& predictions, const Tensor& targets, const Axes& axes, Site site) {
  Attributes attributes;
  if (const auto& list = axes.list()) attributes.set("axes", *list);
  return apply(Op::mean_squared_error, {predictions, targets}, attributes, site);
}

Tensor smooth_l1(const Tensor& predictions, const Tensor& targets, double beta, Site site) {
  return apply(Op::smooth_l1, {predictions, targets}, {{"beta", beta}}, site);
}

Tensor softmax_cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options,
                             Site site) {
  Attributes attributes = {{"axis", options.axis}};
  if (options.label_smoothing != 0) attributes.set("label_smoothing", options.label_smoothing);
  if (options.ignored_index) attributes.set("ignored_index", *options.ignored_index);
  return apply(Op::softmax_cross_entropy, {logits, labels}, attributes, site);
}

}  // namespace plait
