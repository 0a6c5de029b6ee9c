#include "backends/cuda/matmul/levels.hpp"

#include "backends/cuda/matmul/tensor_product.hpp"
#include "backends/cuda/matmul/thin_product.hpp"
#include "backends/shared/operands.hpp"
#include "ops/math/quantized_matmul.hpp"

namespace plait::detail::cuda {
namespace {

const OpDef& expanding_operation() {
  static const auto& op = *new OpDef{
      .id = Op::expand_levels, .kind = OpKind::kernel, .optional_from = 1, .infer = [](const Call& call) {
        return TensorType{call.dtype(2), {call->integer("columns"), call->integer("depth")}};
      }};
  return op;
}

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
  const Ints numbers = attributes.ints("format");
  return {static_cast<DType>(numbers[0]), numbers[1],      numbers[2],
          static_cast<DType>(numbers[3]), numbers[4] != 0, numbers[5]};
}

Attributes LevelFormat::attributes() const {
  return {{"format", Ints{static_cast<int64_t>(dtype), bits, groups, static_cast<int64_t>(parameter),
                          has_zeros ? 1 : 0, common_zero}}};
}

std::string LevelFormat::settings() const {
  return format(
      "using T = {};\nusing Parameter = {};\nstatic constexpr int bits = {}, groups = {};\n"
      "static constexpr bool has_zeros = {};\n",
      dtype, parameter, bits, groups, has_zeros);
}

std::optional<Tensors> with_tensor_core_levels(const Call& call) {
  const bool rounds = call.dtype(0) == f32 && call->flag("rounds_activations");
  LevelFormat format = {rounds ? bf16 : call.dtype(0), call->integer("bits")};
  const int64_t depth = call.sizes(1)[0], columns = call->integer("columns"),
                block = call->integer("block_size");
  const bool fits_spans = block == depth || block % format.span_depth() == 0 ||
                          (block % 16 == 0 && format.span_depth() % block == 0);
  if (!is_half(format.dtype) || depth % half_lanes != 0 || !fits_spans) return std::nullopt;

  const int64_t offset = level_offset(call.dtype(1), format.bits);
  const double zero = call.has(3) ? single_number(call[3]).value_or(-1000) + static_cast<double>(offset)
                                  : static_cast<double>(offset);
  format.has_zeros = zero < 0 || zero > 128;
  format.common_zero = format.has_zeros ? 0 : static_cast<int64_t>(zero);
  std::vector<Tensor> words = {level_words((call[1].transpose().to(i32) + offset).to(u8), format)};
  const bool scales_columns = block == depth && !format.has_zeros;
  if (!scales_columns) {
    std::vector<Tensor> planes = {before_widening(call[2])};
    if (format.has_zeros) planes.push_back(call[3].to(i32) + offset);
    format.groups = block == depth ? 1 : ceil_div(format.span_depth(), block);
    // A copy takes at least a word.
    format.parameter = format.groups * std::ssize(planes) == 1 ? f32 : planes[0].dtype();
    words.push_back(parameter_words(planes, block, depth, format));
  }
  const Tensor packed = concat(words), x = densely(call[0].to(format.dtype));
  const Tensor scales = scales_columns ? call[2].flatten().to(f32) : Tensor();
  if (call.lengths(0)[0] > most_thin_rows) {
    const Attributes attributes = format.attributes().with("columns", columns).with("depth", depth);
    return contract(x, apply_own(expanding_operation(), {packed, scales, x}, attributes)[0].transpose(), 0, 1)
        .to(call[0]);
  }
  const Attributes attributes = format.attributes()
                                    .with("batch_rank", int64_t{0})
                                    .with("depth_rank", int64_t{1})
                                    .with("packed_width", int64_t{16})
                                    .with("columns", Ints{columns})
                                    .with("dtype", scales_columns ? f32 : call.dtype(0));
  const Tensor sums = apply(Op::contract, {x, packed.expand_dims(0)}, attributes);
  return (scales_columns ? sums * scales : sums).to(call[0]);
}

Launches expand_levels_launches(const CallStep& step, const StepContext& /*context*/) {
  constexpr int64_t threads = 256;
  const LevelFormat levels = LevelFormat::of(step.attributes);
  const int64_t columns = step.attributes.integer("columns"), depth = step.attributes.integer("depth");
  const int64_t line_bytes = levels.line_bytes(depth), vectors = columns * depth / half_lanes;
  KernelWriter out("expand_levels", "levels.cu", columns * round_up(depth, levels.span_depth()));
  out.declare(format("struct Format {{\n{}}};", levels.settings()));
  out.line("const Index first = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * 8, columns = {};",
           out.index(columns));
  out.line("Index column = first;\nconst Index k = {}.split(column);\nif (column >= columns) return;",
           out.divisor(depth));
  out.line("const Index record = k / Levels<Format>::span_depth * columns + column;");
  const int packed = step.inputs[0].buffer;
  out.call("expand_levels<Format>",
           {out.input(packed, u32) + " + column * " + out.index(line_bytes / 4),
            out.input(packed, levels.parameter, columns * line_bytes / bytes_in(levels.parameter)) +
                " + record * Levels<Format>::count",
            "k", levels.groups == 0 ? out.input(step.inputs[1]) + "[column]" : "1",
            out.number(levels.common_zero, f32), out.output(step.outputs[0]) + " + first"});
  return {{out.finish(ceil_div(vectors, threads), threads)}};
}

}  // namespace plait::detail::cuda
