#include "backends/gpu/levels.hpp"

#include "backends/shared/operands.hpp"
#include "ops/math/quantized_matmul.hpp"

namespace plait::detail::gpu {
namespace {

/// `x` in the 16-bit type that it was widened from, if it was.
Tensor before_widening(const Tensor& x) {
  const Tensor whole = node_of(x).is(Op::view) ? call_of(x)[0] : x;
  if (!node_of(whole).is(Op::cast) || !is_half(call_of(whole).dtype(0))) return x;
  return view(call_of(whole)[0], window_in_memory(x));
}

/// `levels` has a line for each column.
Tensor level_words(const Tensor& levels, const LevelFormat& format) {
  const int64_t depth = sizes_of(levels)[1], pairs = 16 / format.bits;
  const Tensor cut = levels.pad(PadMode::zero, {0, 0}, {0, round_up(depth, format.span_depth()) - depth})
                         .reshape({-1, pairs, 4, 2});
  Tensor words;
  for (int64_t i = 0; i < 2 * pairs; ++i) {
    const Tensor level = cut.slice(1, {i / 2, i / 2 + 1}).slice(3, {i % 2, i % 2 + 1}).to(u32);
    words = i == 0 ? level : words | left_shift(level, i / 2 * format.bits + i % 2 * 16);
  }
  return words.flatten();
}

/// Each of `planes` is `[blocks, columns]`.
Tensor parameter_words(std::vector<Tensor> planes, int64_t block_size, int64_t depth,
                       const LevelFormat& format) {
  const int64_t spans = ceil_div(depth, format.span_depth());
  for (Tensor& plane : planes) {
    const Shape shape = sizes_of(plane);
    const int64_t repeats = ceil_div(block_size, format.span_depth());
    const Tensor each =
        plane.to(format.parameter).expand_dims(1).broadcast_to({shape[0], repeats, shape[1]}).flatten(0, 1);
    const int64_t count = spans * format.groups;
    plane = each.pad(PadMode::zero, {0, 0}, {std::max<int64_t>(count - shape[0] * repeats, 0), 0})
                .slice(0, {0, count})
                .reshape({spans, format.groups, shape[1]})
                .transpose(1, 2);
  }
  const Tensor all = concat(planes, 2).flatten();
  if (format.parameter == f32) return reinterpret(all, u32);
  const Tensor halves = reinterpret(all, u16).reshape({-1, 2}).to(u32);
  return (halves.slice(1, {0, 1}) | left_shift(halves.slice(1, {1}), 16)).flatten();
}

}  // namespace

LevelFormat LevelFormat::of(const Attributes& attributes) {
  const Ints& numbers = attributes.ints("format");
  return {static_cast<DType>(numbers[0]), numbers[1],      numbers[2],
          static_cast<DType>(numbers[3]), numbers[4] != 0, numbers[5]};
}

Attributes LevelFormat::attributes() const {
  return {{"format", Ints{static_cast<int64_t>(dtype), bits, groups, static_cast<int64_t>(parameter),
                          has_zeros ? 1 : 0, common_zero}}};
}

std::optional<PackedLevels> PackedLevels::of(const Call& call, DType dtype) {
  LevelFormat format = {dtype, call->integer("bits")};
  const int64_t depth = call.sizes(1)[0], block = call->integer("block_size");
  const bool fits_spans = block == depth || block % format.span_depth() == 0 ||
                          (block % 16 == 0 && format.span_depth() % block == 0);
  if (depth % half_lanes != 0 || !fits_spans) return std::nullopt;

  const int64_t offset = level_offset(call.dtype(1), format.bits);
  const double zero = call.has(3) ? single_number(call[3]).value_or(-1000) + static_cast<double>(offset)
                                  : static_cast<double>(offset);
  format.has_zeros = zero < 0 || zero > 128;
  format.common_zero = format.has_zeros ? 0 : static_cast<int64_t>(zero);
  const Tensor levels = level_words((call[1].transpose().to(i32) + offset).to(u8), format);
  if (block == depth && !format.has_zeros) return PackedLevels{format, levels, call[2].flatten().to(f32)};

  std::vector<Tensor> planes = {before_widening(call[2])};
  if (format.has_zeros) planes.push_back(call[3].to(i32) + offset);
  format.groups = block == depth ? 1 : ceil_div(format.span_depth(), block);
  // A copy takes at least a word.
  format.parameter = format.groups * std::ssize(planes) == 1 ? f32 : planes[0].dtype();
  return PackedLevels{format, concat({levels, parameter_words(planes, block, depth, format)})};
}

Tensor PackedLevels::product(const Call& call) const {
  const Attributes attributes = format.attributes()
                                    .with("batch_rank", int64_t{0})
                                    .with("depth_rank", int64_t{1})
                                    .with("packed_width", int64_t{16})
                                    .with("columns", Ints{call->integer("columns")})
                                    .with("dtype", scales.is_defined() ? f32 : call.dtype(0));
  const Tensor sums =
      apply(Op::contract, {densely(call[0].to(format.dtype)), words.expand_dims(0)}, attributes);
  return (scales.is_defined() ? sums * scales : sums).to(call[0]);
}

}  // namespace plait::detail::gpu
