#include "ops/nn/fused_attention.hpp"

#include "ops/build.hpp"

namespace plait {

using namespace detail;

namespace {

namespace in = attention_input;

constexpr double no_score = -std::numeric_limits<double>::infinity();

/// `x`, or 0 where a key is hidden. Testing numbers keeps the CPU's loop in whole vectors.
Tensor where_visible(const Call& call, const Tensor& x) {
  const Tensor is_visible = call->flag("is_causal") ? call[in::mask] + 1 : visible_keys(call);
  return is_visible.is_defined() ? apply(Op::keep_if_positive, {is_visible.to(x), x}) : x;
}

Tensor attention_scores(const Call& call) {
  const double scale = call->real("scale");
  const Tensor products = call->flag("scales_query")
                              ? widened(matmul(call[in::query] * scale, call[in::key]))
                              : widened(matmul(call[in::query], call[in::key])) * scale;
  return call.has(in::mask) ? where_visible(call, products) + widened(call[in::mask]) : products;
}

/// A row that is all -inf gives zeros, and has a gradient.
Tensor softmax_unless_idle(const Tensor& scores) {
  const Tensor largest = stop_gradient(scores.max(-1, true));
  const Tensor weights = exp(scores - where(largest == no_score, 0, largest));
  const Tensor total = weights.sum(-1, true);
  return weights * reciprocal(where(total == 0, 1, total));
}

Tensor attention_weights(const Call& call) {
  const Tensor scores = attention_scores(call);
  if (call->flag("zeroes_idle")) return softmax_unless_idle(scores);
  const Tensor weights = scores.softmax();
  return call->flag("zeroes_nan") ? where(is_nan(weights), 0, weights) : weights;
}

Tensor decompose_fused_attention(const Call& call) {
  Tensor values = call[in::value];
  if (call.has(in::key_ends) && may_have_unused_keys(call)) {
    const Tensor last_end = call[in::key_ends].max(-1, true).expand_dims(-1);
    values = where(call.graph().iota({values.dim(-2), 1}) < last_end, values, 0);
  }
  return matmul(attention_weights(call).to(values), values);
}

Tensors attention_gradient(const Backward& node) {
  return apply_all(Op::attention_gradient, joined(node.operands(), std::vector{node.gradient()}),
                   node.node().attributes);
}

Types infer_attention_gradient(const Call& call) {
  Dims scores = call.type(in::query).shape;
  scores.back() = call.type(in::key).shape.back();
  return {call.type(in::query), call.type(in::key), call.type(in::value),
          TensorType{call.dtype(call.has(in::mask) ? in::mask : in::query), scores}};
}

Tensors decompose_attention_gradient(const Call& call) {
  const Tensor q = call[in::query], v = call[in::value], gradient = call[in::gradient];
  const bool drops_hidden = call->flag("drops_hidden"), has_unused = may_have_unused_keys(call);
  const Tensor k = drops_hidden ? finite_part(call[in::key]) : call[in::key];
  const Tensor weights = attention_weights(call);
  Tensor for_weights = widened(matmul(gradient, v.transpose()));
  if (drops_hidden && has_unused) for_weights = where_visible(call, for_weights);
  const Tensor for_scores = weights * (for_weights - (for_weights * weights).sum(-1, true));
  const Tensor for_product =
      ((has_unused ? where_visible(call, for_scores) : for_scores) * call->real("scale")).to(q);
  return {matmul(for_product, k.transpose()), matmul(for_product.transpose(), q).transpose(),
          matmul(weights.to(v).transpose(), gradient), for_scores.to(call.result_type(in::mask).dtype)};
}

}  // namespace

Tensor detail::visible_keys(const Call& attention) {
  if (!attention.has(in::key_ends)) return attention[in::seen];
  const Tensor is_before_end =
      attention.graph().iota({attention[in::key].dim(-1)}) < attention[in::key_ends].expand_dims(-1);
  return attention.has(in::seen) ? is_before_end & attention[in::seen] : is_before_end;
}

bool detail::may_have_unused_keys(const Call& attention) {
  if (!attention->flag("is_causal")) return attention.has(in::key_ends) || attention.has(in::seen);
  return Length(attention[in::key].dim(-1)) > Length(attention[in::query].dim(-2));
}

Tensor detail::finite_part(const Tensor& x) {
  return apply(Op::keep_if_positive, {std::numeric_limits<double>::infinity() - abs(x), x});
}

OpTable detail::fused_attention_ops() {
  return {
      {.id = Op::attention,
       .optional_from = 3,
       .takes_strides = true,
       .infer =
           [](const Call& call) {
             Dims shape = call.type(0).shape;
             shape.back() = call.type(2).shape.back();
             return TensorType{call.dtype(0), shape};
           },
       .decompose = decompose_fused_attention,
       .gradient = attention_gradient},
      {.id = Op::attention_gradient,
       .optional_from = 3,
       .infer = infer_attention_gradient,
       .decompose = decompose_attention_gradient},
  };
}

}  // namespace plait
