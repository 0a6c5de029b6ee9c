// Attention is built from its formula, like the spelled-out forms in earlier opsets.
#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

constexpr double blocked = -std::numeric_limits<double>::infinity();

/// `[batch, heads, steps, size]`, from that or from `[batch, steps, heads * size]`.
Tensor with_head_axis(const Op& op, const Tensor& x, std::string_view heads) {
  op.ignore({heads});
  if (x.rank() == 4) return x;
  if (x.rank() != 3) fail("expected three or four axes, got {}", x);
  const int64_t count = op.integer(heads);
  return op.reshape(x, {op.lengths(x, 0, 2), count, floor_divide(op.length(x, 2), count)}).transpose(1, 2);
}

/// The way back, if the node's first input came without a head axis.
Tensor like_first_input(const Op& op, const Tensor& x) {
  return op[0].rank() == 4 ? x : x.transpose(1, 2).flatten(2);
}

/// Repeats each head of a key or a value for the query heads that share it.
Tensor shared_heads(const Op& op, const Tensor& x, const Tensor& query) {
  if (x.dim(1).is_known() && x.dim(1) == query.dim(1)) return x;
  const Tensor repeats = floor_divide(op.length(query, 1), op.length(x, 1));
  return op.expand(x.expand_dims(2), op.list({repeats, 1, 1})).flatten(1, 2);
}

/// The mask that was given, as numbers to add. It may stop short of the last keys, which it then blocks.
Tensor given_bias(const Op& op, const Tensor& scores) {
  const Tensor mask = op[3];
  const Tensor bias = mask.dtype() == boolean ? where(mask, 0.0, blocked).to(scores) : mask.to(scores);
  if (op.opset() < 24 || (bias.dim(-1) != Dim() && bias.dim(-1) == scores.dim(-1))) return bias;
  const Tensor end =
      op.list({op.constant(Ints(bias.rank() - 1)), op.length(scores, -1) - op.length(bias, -1)});
  return op.pad(bias, op.constant(Ints(bias.rank())), end, PadMode::constant,
                op.graph().full({}, blocked, bias.dtype()));
}

/// What masks, causality, windows and lengths add to the scores. Undefined if there are none.
Tensor bias_of(const Op& op, const Tensor& scores) {
  Tensor bias = op.has(3) ? given_bias(op, scores) : Tensor();
  const auto allow = [&](const Tensor& is_allowed) {
    bias = where(is_allowed, bias.is_defined() ? bias : op.graph().full({}, 0, scores.dtype()), blocked);
  };
  const Tensor keys = op.positions(scores, -1);
  Tensor queries = op.positions(scores, -2);
  if (op.has(4)) queries = queries + op.length(op[4], 2);
  if (op.has(6)) {
    const Tensor key_count = with_trailing_axes(op[6], 3);
    queries = queries + key_count - op.length(scores, -2);
    allow(keys < key_count);
  }
  if (op.flag("is_causal")) allow(keys <= queries);
  if (const int64_t left = op.integer("left_window_size", -1); left >= 0) allow(queries - keys <= left);
  if (const int64_t right = op.integer("right_window_size", -1); right >= 0) allow(keys - queries <= right);
  return bias;
}

Tensors translate_attention(const Op& op) {
  const Tensor query = with_head_axis(op, op[0], "q_num_heads");
  const auto after_past = [&](int input, int past) {
    const Tensor x = with_head_axis(op, op[input], "kv_num_heads");
    return op.has(past) ? concat({op[past], x}, 2) : x;
  };
  const Tensor key = after_past(1, 4);
  const Tensor value = after_past(2, 5);

  const Tensor product = widened(op.multiply(query, shared_heads(op, key, query).transpose()));
  const Tensor scores =
      product * (op.has("scale") ? Operand(op.real("scale")) : rsqrt(op.length(query, 3).to(product)));
  const double cap = op.real("softcap", 0);
  const Tensor capped = cap > 0 ? tanh(scores / cap) * cap : scores;
  const Tensor bias = bias_of(op, scores);

  // A query that may attend to nothing gives zeros. Causality alone never leaves one.
  const bool may_be_idle = op.has(3) || op.has(6) || op.integer("left_window_size", -1) >= 0;
  const Tensor attends = may_be_idle ? (bias != blocked).any(-1, true) : Tensor();
  const auto unless_idle = [&](const Tensor& x) { return may_be_idle ? where(attends, x, 0) : x; };
  const Tensor logits = bias.is_defined() ? capped + unless_idle(bias) : capped;
  const bool is_double = element_type(op.integer("softmax_precision", 1)) == f64;
  const Tensor weights = softmax(is_double ? logits.to(f64) : logits).to(value);
  const Tensor y = unless_idle(op.multiply(weights, shared_heads(op, value, query))).to(query);

  const std::vector<Tensor> stages = {scores, capped, bias.is_defined() ? capped + bias : capped,
                                      unless_idle(weights)};
  const int64_t stage = op.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage >= std::ssize(stages)) fail("qk_matmul_output_mode cannot be {}", stage);
  return {like_first_input(op, y), key, value, stages[stage].to(query)};
}

Tensor translate_rotary_embedding(const Op& op) {
  const Tensor x = with_head_axis(op, op[0], "num_heads");
  const auto table = [&](int input) {
    return (op.has(3) ? gather(op[input], op[3]) : op[input]).expand_dims(1);
  };
  const Tensor cosines = table(1);
  const Tensor sines = table(2);
  const int64_t width = op.integer("rotary_embedding_dim", 0);
  const Tensor turned = width > 0 ? x.slice(-1, {0, width}) : x;
  const bool is_interleaved = op.flag("interleaved");
  const std::vector<Tensor> halves =
      is_interleaved ? std::vector{turned.slice(-1, {0, {}, 2}), turned.slice(-1, {1, {}, 2})}
                     : turned.chunk(2, -1);
  const Tensor y = stack({halves[0] * cosines - halves[1] * sines, halves[0] * sines + halves[1] * cosines},
                         is_interleaved ? -1 : -2)
                       .flatten(-2);
  return like_first_input(op, width > 0 ? concat({y, x.slice(-1, {width})}, -1) : y);
}

}  // namespace

Operators attention_operators() {
  return {{"Attention", translate_attention, 3}, {"RotaryEmbedding", translate_rotary_embedding, 1}};
}

}  // namespace plait::detail::onnx
