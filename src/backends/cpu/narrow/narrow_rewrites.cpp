#include "backends/cpu/narrow/narrow_rewrites.hpp"

#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/matmul/gemm.hpp"
#include "backends/cpu/narrow/exact_halves.hpp"
#include "backends/cpu/narrow/excess_precision.hpp"
#include "backends/cpu/narrow/integer_gemm.hpp"
#include "backends/shared/operands.hpp"
#include "core/process/made_once.hpp"

namespace plait::detail::cpu {
namespace {

/// What is behind `x`, if that is a view.
Tensor viewed_by(const Tensor& x) { return node_of(x).is(Op::view) ? call_of(x)[0] : x; }

/// The one integer that fills a constant of bytes.
std::optional<int64_t> uniform_level(const Tensor& x) {
  const Node& node = node_of(viewed_by(x));
  if (!node.is(Op::constant)) return std::nullopt;
  const Array& array = node.attributes.array();
  const std::span bytes(static_cast<const std::uint8_t*>(array.data()), array.size());
  if (std::ranges::count(bytes, bytes[0]) != std::ssize(bytes)) return std::nullopt;
  return scalar_as<int64_t>(load_scalar(array.dtype(), array.data()));
}

/// `x` as `f32`, with each row along memory.
Tensor in_rows(const Tensor& x) {
  const Tensor wide = widened(x);
  return window_in_memory(wide).strides.back() == 1 ? wide : wide.contiguous();
}

/// Levels that a mask keeps to 5 or 6 bits are stored in as many.
WeightFormat format_of_levels(const Call& call) {
  if (call->integer("bits") == 4) return WeightFormat::levels4;
  const Tensor whole = viewed_by(call[1]);
  const bool is_masked =
      call->flag("rounds_activations") && whole.dtype() == u8 && node_of(whole).is(Op::bitwise_and);
  const int64_t mask = is_masked ? uniform_level(call_of(whole)[1]).value_or(255) : 255;
  return mask < 32 ? WeightFormat::levels5 : mask < 64 ? WeightFormat::levels6 : WeightFormat::levels8;
}

/// A "quantized_matmul" or its gradient, which share their panels.
Tensor multiply_levels(const Call& call) {
  const int64_t shift = call.dtype(1) == i8 ? 1 << (call->integer("bits") - 1) : 0;
  const std::optional<int64_t> zero_point = call.has(3) ? uniform_level(call[3]) : 0;
  const Tensor scales = before_widening(call[2]).dtype() == f16 ? before_widening(call[2]) : widened(call[2]);
  const Packing packing = {format_of_levels(call),
                           call.sizes(1)[0],
                           call.sizes(1)[1],
                           call->integer("block_size"),
                           zero_point ? std::optional(*zero_point + shift) : std::nullopt,
                           call->flag("rounds_activations"),
                           scales.dtype() == f16};
  const Tensor panels =
      pack_weights(call[1], packing, scales, zero_point ? Tensor() : call[3].to(f32) + shift);
  if (call.op() == Op::quantized_matmul_gradient)
    return apply(call.op(), {widened(call[0]), panels}, packing.attributes()).to(call[0]);
  return multiply_packed(in_rows(call[0]), 1, panels, packing).to(call[0]);
}

/// Weights in 16 bits stay so. The product of a convolution is left to the `f32` kernels, which know more
/// ways.
std::optional<Tensor> multiply_halves(const Call& call, const std::function<bool(const Tensor&)>& is_weight) {
  if (call->has("packed_width") || call->integer("batch_rank") != 0 || call->integer("depth_rank") != 1 ||
      call.type(1).rank() != 2 || !is_weight(call[1]))
    return std::nullopt;
  if (call.count(1) < 4096 || call.sizes(1)[1] < 16) return std::nullopt;
  const Shape shape = call.sizes(1);
  const bool multiplies_pairs =
      call.dtype(0) == bf16 && integer_gemm().multiply_bf16 != nullptr && shape[0] % 2 == 0;
  // Small weights stay in the cache either way, and decoding them would only cost.
  if (!multiplies_pairs && (call.dtype(0) != f32 || call.count(1) < 1 << 16)) return std::nullopt;
  // Decoding costs a product of many rows a little, and doubles the speed of one with few.
  const Length row_count = call.count(0) / shape[0];
  const bool has_many_rows = row_count.is_fixed() && row_count > 48;
  const Tensor weights = has_many_rows ? before_widening(call[1]) : in_exact_halves(before_widening(call[1]));
  if (!is_half(weights.dtype())) return std::nullopt;
  const Packing packing = {.format = weights.dtype() == f16 ? WeightFormat::f16 : WeightFormat::bf16,
                           .depth = shape[0],
                           .columns = shape[1],
                           .block_size = shape[0],
                           .rounds_activations = multiplies_pairs};
  const Tensor rows = multiplies_pairs ? densely(call[0]) : in_rows(call[0]);
  return loosely_rounded(multiply_packed(rows, 1, pack_weights(weights, packing), packing), call.dtype(0));
}

Tensor multiply_bytes(const Call& call) {
  const auto [depth, columns] = std::pair(call.sizes(1)[0], call.sizes(1)[1]);
  const int64_t padded = round_up(depth, integer_gemm().depth_unit);
  const auto [format, input] = exact_format_for(call[1], 0);
  const Levels x(call[0], call[2], input), weights(call[1], call[3], i8);
  Lengths padding(call.type(0).rank(), 0);
  padding.back() = padded - depth;
  const Tensor rows = padded == depth
                          ? x.shifted()
                          : padded_with(x.shifted(), int64_t{0}, Lengths(padding.size(), 0), padding);
  // The words past the depth hold zeros.
  const Packing packing = {format, depth, columns, padded};
  return without_zero_points(
      multiply_packed(densely(rows), 1, pack_weights(weights.given, packing), packing), depth, x,
      [&] { return x.sums({-1}, depth).expand_dims(-1); }, weights, [&] { return weights.sums({0}, depth); });
}

}  // namespace

Tensor before_widening(const Tensor& x) {
  const Tensor whole = viewed_by(x);
  const bool is_widened =
      whole.dtype() == f32 && node_of(whole).is(Op::cast) && is_half(call_of(whole).dtype(0));
  return is_widened ? view(call_of(whole)[0], window_in_memory(x)) : x;
}

Tensor pack_weights(const Tensor& weights, const Packing& packing, const Tensor& scales,
                    const Tensor& zero_points) {
  const OpDef& op = made_once([] {
    return OpDef{.id = Op::pack_weights,
                 .kind = OpKind::kernel,
                 .optional_from = 1,
                 .takes_strides = true,
                 .infer = [](const Call& call) {
                   const PanelLayout layout(Packing::of(call.node().attributes));
                   return TensorType{
                       u32, {ceil_div(layout.columns, layout.width), layout.panel_rows, layout.width}};
                 }};
  });
  // It is told where each weight lies, so that it can read 4-bit integers without unpacking them.
  const OpenWindow window = window_in_memory(weights);
  const Tensor whole = viewed_by(weights);
  const bool is_packed = packing.format == WeightFormat::levels4 && node_of(whole).is(Op::unpack_4bit);
  const FormatTraits traits = traits_of(packing.format);
  const bool is_flipped = traits.bits <= 8 && weights.dtype() == (traits.is_exact ? u8 : i8);
  Attributes attributes = packing.attributes();
  attributes.set("rounds_activations", false);
  attributes.set("source_bits", is_packed ? 4 : 8 * static_cast<int64_t>(size_of(weights.dtype())));
  attributes.set("offset", window.offset);
  attributes.set("strides", window.strides);
  attributes.set("flipped", int64_t{!is_flipped ? 0 : traits.bits == 4 ? 0x88888888 : 0x80808080});
  const Tensor source = is_packed ? call_of(whole)[0] : whole;
  const bool is_dense = !node_of(source).is(Op::view) || window_in_memory(source).is_contiguous();
  return apply_own(op, {is_dense ? source : source.contiguous(), scales, zero_points}, attributes)[0];
}

Tensor multiply_packed(const Tensor& x, int64_t depth_rank, const Tensor& panels, const Packing& packing) {
  Attributes attributes = packing.attributes();
  attributes.set("batch_rank", int64_t{0});
  attributes.set("depth_rank", depth_rank);
  attributes.set("packed_width", panels.dim(2).size());
  attributes.set("columns", Ints{packing.columns});
  attributes.set("dtype", traits_of(packing.format).is_exact ? i32 : f32);
  return apply(Op::contract, {x, panels}, attributes);
}

std::pair<WeightFormat, DType> exact_format_for(const Tensor& weights, int64_t axis) {
  const std::pair usual(WeightFormat::bytes, integer_gemm().input);
  const Node& source = node_of(viewed_by(weights));
  if (integer_gemm().multiply_byte_pairs == nullptr || !source.is(Op::constant)) return usual;
  const OpenWindow open = window_in_memory(weights);
  const Window all = {open.shape.pinned(), open.strides.pinned(), open.offset.pinned()};
  const Window firsts = all.sliced(axis, {0, all.shape[axis] / 2, 2});
  const auto level = [&, bytes =
                             static_cast<const std::uint8_t*>(source.attributes.array().data())](int64_t at) {
    return weights.dtype() == u8 ? bytes[at] - 128 : static_cast<std::int8_t>(bytes[at]);
  };
  // A sample of a few runs. Pairs cost a quarter more, and so does a tenth of the rows of a panel saturating.
  constexpr int64_t runs = 32, run_length = 64;
  int64_t seen = 0, large = 0;
  for (int64_t run = 0, size = firsts.size(); run < runs; ++run) {
    for (int64_t i = size * run / runs, end = std::min(i + run_length, size * (run + 1) / runs); i < end;
         ++i, ++seen) {
      const int64_t at = firsts.position(i);
      large += std::abs(level(at) + level(at + all.strides[axis])) > 128 ? 1 : 0;
    }
  }
  return 10 * large * 2 * gemm().panel_width > seen ? std::pair(WeightFormat::byte_pairs, i16) : usual;
}

Levels::Levels(const Tensor& bytes, const Tensor& given_zero_point, DType wanted)
    : given(bytes),
      type(wanted),
      shift(bytes.dtype() == wanted || wanted == i16 ? 0
            : wanted == u8                           ? 128
                                                     : -128) {
  const std::optional<int64_t> level = given_zero_point.is_defined() ? uniform_level(given_zero_point) : 0;
  if (!level) zero_point = given_zero_point.to(i32) + shift;
  if (level && *level + shift != 0) zero_point = constant(bytes.graph(), *level + shift, i32);
}

Tensor Levels::shifted() const { return (shift == 0 ? given : given.to(i32) + shift).to(type); }

Tensor Levels::sums(const Ints& axes, int64_t count) const { return given.to(i32).sum(axes) + shift * count; }

Tensor without_zero_points(Tensor products, int64_t depth, const Levels& x,
                           const std::function<Tensor()>& x_sums, const Levels& weights,
                           const std::function<Tensor()>& weight_sums) {
  if (weights.zero_point.is_defined()) products = products - weights.zero_point * x_sums();
  if (!x.zero_point.is_defined()) return products;
  return products -
         x.zero_point *
             (weights.zero_point.is_defined() ? weight_sums() - weights.zero_point * depth : weight_sums());
}

std::optional<Tensors> rewrite_narrow_product(const Call& call,
                                              const std::function<bool(const Tensor&)>& is_weight) {
  switch (call.op()) {
    case Op::contract: return multiply_halves(call, is_weight);
    case Op::quantized_matmul:
    case Op::quantized_matmul_gradient:
      return call.dtype(0) == f64 || call->has("format") ? std::nullopt
                                                         : std::optional(multiply_levels(call));
    case Op::integer_matmul:
      return is_integer(call.dtype(0)) && call.type(1).rank() == 2 ? std::optional(multiply_bytes(call))
                                                                   : std::nullopt;
    case Op::integer_convolution:
      return is_integer(call.dtype(0)) ? convolve_bytes(call, is_weight(call[1])) : std::nullopt;
    default: return std::nullopt;
  }
}

}  // namespace plait::detail::cpu
