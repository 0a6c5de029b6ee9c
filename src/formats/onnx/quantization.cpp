// Quantised operators, computed exactly in wider types. They save no time.
#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

/// A scale or a zero point for all of `x`, for each position along an axis, or for each block of it.
Tensor spread(const Op& op, const Tensor& parameter, const Tensor& x) {
  op.ignore({"axis"});
  const int64_t block = op.integer("block_size", 0);
  if (product(parameter.shape()) == Dim(1)) return parameter.reshape(Dims());
  const int axis = op.axis(1);
  if (block == 0) return with_trailing_axes(parameter, x.rank() - 1 - axis);
  return gather(parameter, floor_divide(op.iota(op.length(x, axis)), block), axis);
}

DType type_or(const Op& op, std::string_view name, DType fallback) {
  const int64_t number = op.integer(name, 0);
  return number != 0 ? element_type(number) : fallback;
}

/// The conversion saturates.
Tensor quantized(const Tensor& scaled, const Tensor& zero_point) {
  require(Domain::integer, type_of(zero_point), "a quantised tensor");
  return (rint(widened(scaled)) + zero_point.to(compute_type(scaled.dtype()))).to(zero_point);
}

Tensor translate_quantize(const Op& op) {
  op.ignore({"saturate"});
  const Tensor x = op[0];
  const DType precision = type_or(op, "precision", op[1].dtype());
  const Tensor nothing = op.graph().full({}, 0, type_or(op, "output_dtype", u8));
  return quantized(x.to(precision) / spread(op, op[1], x).to(precision),
                   op.has(2) ? spread(op, op[2], x) : nothing);
}

Tensor translate_dequantize(const Op& op) {
  const Tensor x = op[0];
  require(Domain::integer, type_of(x), "a quantised tensor");
  const Tensor scale = widened(spread(op, op[1], x));
  const Tensor centred = op.has(2) ? x.to(scale) - spread(op, op[2], x).to(scale) : x.to(scale);
  return (centred * scale).to(type_or(op, "output_dtype", op[1].dtype()));
}

Tensors translate_dynamic_quantize(const Op& op) {
  const Tensor x = op[0];
  const Tensor low = minimum(x.min(), 0);
  const Tensor range = maximum(x.max(), 0) - low;
  const Tensor scale = where(range == 0, 1, range / 255);
  const Tensor zero_point = rint(-low / scale).to(u8);
  return {quantized(x / scale, zero_point), scale, zero_point};
}

/// A number for all of an operand, or one for each position along the axis that has `trailing` axes after it.
Tensor along(const Tensor& parameter, int64_t trailing) {
  if (product(parameter.shape()) == Dim(1)) return parameter.reshape(Dims());
  return parameter.rank() == 1 ? with_trailing_axes(parameter, trailing) : parameter;
}

Tensor centred(const Op& op, int input, int zero_point, int64_t trailing) {
  const Tensor x = op[input].to(i32);
  return op.has(zero_point) ? x - along(op[zero_point], trailing).to(i32) : x;
}

/// Sums of products in the scales of inputs 1 and 4, as integers with the scale and zero point in 6 and 7.
Tensor requantized(const Op& op, const Tensor& sums, int64_t first_trailing, int64_t second_trailing) {
  const Tensor scale = along(op[1], first_trailing) * along(op[4], second_trailing) / along(op[6], 0);
  return quantized(sums.to(f64) * scale.to(f64), along(op[7], 0));
}

Tensor translate_qlinear_conv(const Op& op) {
  const int rank = op[0].rank();
  const Tensor sums = convolution_of(op, centred(op, 0, 2, 0), centred(op, 3, 5, rank - 1), op.optional(8));
  return requantized(op, sums, 0, rank - 2);
}

}  // namespace

Operators quantization_operators() {
  using Node = const Op&;
  return {
      {"ConvInteger",
       [](Node op) {
         return convolution_of(op, centred(op, 0, 2, 0), centred(op, 1, 3, op[1].rank() - 1), {});
       }},
      {"DequantizeLinear", translate_dequantize, 0},
      {"DynamicQuantizeLinear", translate_dynamic_quantize},
      {"MatMulInteger", [](Node op) { return matmul(centred(op, 0, 2, 1), centred(op, 1, 3, 0)); }},
      {"QLinearConv", translate_qlinear_conv, 0},
      {"QLinearMatMul",
       [](Node op) { return requantized(op, matmul(centred(op, 0, 2, 1), centred(op, 3, 5, 0)), 1, 0); }, 0},
      {"QuantizeLinear", translate_quantize, 0},
  };
}

}  // namespace plait::detail::onnx
