#include "backends/cpu/narrow/excess_precision.hpp"

#include <algorithm>

#include "backends/cpu/narrow/narrow_rewrites.hpp"
#include "backends/shared/operands.hpp"

namespace plait::detail::cpu {
namespace {

/// Undefined unless `x` was `loosely_rounded`.
Tensor before_rounding(const Tensor& x) {
  const Tensor whole = node_of(x).is(Op::view) ? call_of(x)[0] : x;
  if (!node_of(whole).is(Op::cast) || !node_of(whole).attributes.flag("is_loose")) return {};
  return whole.is(x) ? call_of(whole)[0] : view(call_of(whole)[0], window_in_memory(x));
}

Tensors with_type_replaced(const Call& call, DType narrow, DType wide) {
  std::vector<Tensor> operands = call.operands();
  for (Tensor& operand : operands) {
    if (!operand.is_defined() || operand.dtype() != narrow) continue;
    const Tensor unrounded = before_rounding(operand);
    operand = unrounded.is_defined() ? unrounded : operand.to(wide);
  }
  Tensors results = apply_all(call.op(), operands, call.node().attributes);
  for (int i = 0; Tensor & result : results) result = loosely_rounded(result, call.result_type(i++).dtype);
  return results;
}

/// Casts, comparisons and whatever else jumps at some value must see the number that the type holds.
bool is_continuous(const Node& node) {
  using enum Op;
  return node.is_one_of({abs,
                         add,
                         subtract,
                         multiply,
                         divide,
                         negate,
                         square,
                         sqrt,
                         rsqrt,
                         reciprocal,
                         power,
                         exp,
                         erf,
                         tanh,
                         minimum,
                         maximum,
                         clamp,
                         clamp_min,
                         clamp_max,
                         where,
                         keep_if_positive,
                         copy,
                         contiguous,
                         concat,
                         pad,
                         resize,
                         resize_gradient,
                         sum,
                         mean,
                         max,
                         variance,
                         relu,
                         leaky_relu,
                         sigmoid,
                         swish,
                         gelu,
                         gelu_tanh,
                         softplus,
                         softmax,
                         log_softmax,
                         batch_norm,
                         group_norm,
                         layer_norm,
                         rms_norm,
                         standardize,
                         standardize_channels,
                         rotary_embedding,
                         max_pool_2d,
                         convolution_transpose});
}

/// A short formula in `f32` of 16-bit values and weights, as ONNX's activations are, on those values
/// unrounded. Undefined if `x` is anything else, and `x` itself if none of them was `loosely_rounded`.
Tensor formula_unrounded(const Tensor& x, DType dtype, const std::function<bool(const Tensor&)>& is_weight,
                         int& budget) {
  if (is_weight(x)) return x;
  if (const Tensor narrow = before_widening(x); !narrow.is(x)) {
    if (narrow.dtype() != dtype) return {};
    const Tensor unrounded = before_rounding(narrow);
    return unrounded.is_defined() ? unrounded : x;
  }
  const Node& node = node_of(x);
  if (node.op->kind != OpKind::elementwise || !is_continuous(node) || --budget < 0) return {};
  std::vector<Tensor> operands = call_of(x).operands();
  for (Tensor& operand : operands) {
    operand = formula_unrounded(operand, dtype, is_weight, budget);
    if (!operand.is_defined()) return {};
  }
  return apply_all(node.op->id, operands, node.attributes)[0];
}

}  // namespace

Tensor loosely_rounded(const Tensor& x, DType dtype) {
  return is_half(dtype) && x.dtype() == f32 ? apply(Op::cast, {x}, {{"dtype", dtype}, {"is_loose", true}})
                                            : x.to(dtype);
}

Tensors in_wider_type(const Call& call, DType wide) { return with_type_replaced(call, call.dtype(0), wide); }

std::optional<Tensors> without_rounding(const Call& call,
                                        const std::function<bool(const Tensor&)>& is_weight) {
  const DType dtype = call.result_type().dtype;
  if (is_half(dtype) && call.node().is(Op::cast) && call.dtype(0) == f32 && !call->flag("is_loose")) {
    int budget = 8;
    const Tensor unrounded = formula_unrounded(call[0], dtype, is_weight, budget);
    if (unrounded.is_defined() && !unrounded.is(call[0])) return loosely_rounded(unrounded, dtype);
  }
  const auto is_loose = [&](const Tensor& x) {
    return x.is_defined() && x.dtype() == dtype && before_rounding(x).is_defined();
  };
  if (!is_half(dtype) || !is_continuous(call.node()) || std::ranges::none_of(call.operands(), is_loose))
    return std::nullopt;
  return with_type_replaced(call, dtype, f32);
}

}  // namespace plait::detail::cpu
