#include "backends/cuda/matmul/levels.hpp"

#include "backends/cuda/matmul/thin_product.hpp"
#include "backends/shared/operands.hpp"

namespace plait::detail::cuda {
namespace {

const OpDef& expanding_operation() {
  static const auto& op = *new OpDef{
      .id = Op::expand_levels, .kind = OpKind::kernel, .optional_from = 1, .infer = [](const Call& call) {
        return TensorType{call.dtype(2), {call->integer("columns"), call->integer("depth")}};
      }};
  return op;
}

}  // namespace

std::string settings_of(const LevelFormat& levels) {
  return format(
      "using T = {};\nusing Parameter = {};\nstatic constexpr int bits = {}, groups = {};\n"
      "static constexpr bool has_zeros = {}, is_centred = {};\n",
      levels.dtype, levels.parameter, levels.bits, levels.groups, levels.has_zeros,
      levels.common_zero == 128);
}

std::optional<Tensors> with_tensor_core_levels(const Call& call) {
  const DType dtype = call.dtype(0) == f32 && call->flag("rounds_activations") ? bf16 : call.dtype(0);
  const std::optional<PackedLevels> levels = is_half(dtype) ? PackedLevels::of(call, dtype) : std::nullopt;
  if (!levels) return std::nullopt;
  if (call.lengths(0)[0] <= most_thin_rows) return levels->product(call);
  const Tensor x = densely(call[0].to(dtype));
  const Attributes attributes =
      levels->format.attributes().with("columns", call->integer("columns")).with("depth", call.sizes(1)[0]);
  const Tensor weights = apply_own(expanding_operation(), {levels->words, levels->scales, x}, attributes)[0];
  return contract(x, weights.transpose(), 0, 1).to(call[0]);
}

Launches expand_levels_launches(const CallStep& step, const StepContext& /*context*/) {
  constexpr int64_t threads = 256;
  const LevelFormat levels = LevelFormat::of(step.attributes);
  const int64_t columns = step.attributes.integer("columns"), depth = step.attributes.integer("depth");
  const int64_t line_bytes = levels.line_bytes(depth), vectors = columns * depth / half_lanes;
  KernelWriter out("expand_levels", "levels.cu", columns * round_up(depth, levels.span_depth()));
  out.declare(format("struct Format {{\n{}}};", settings_of(levels)));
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
