#include "backends/cuda/matmul/quantized.hpp"

#include <algorithm>

#include "backends/cuda/matmul/levels.hpp"
#include "backends/shared/operands.hpp"
#include "ops/math/quantized_matmul.hpp"
#include "plait/ops/quantization.hpp"

namespace plait::detail::cuda {
namespace {

/// Without the tensor cores. Beyond this many rows, a product with a dequantised copy does better.
constexpr int64_t most_quantized_rows = 16;

/// Whether runs of so many 32-bit words of levels stay within a row, and within a block.
bool has_runs_of(int64_t words, int64_t depth, const Attributes& attributes) {
  const int64_t run = words * 32 / attributes.integer("bits");
  return depth % run == 0 && attributes.integer("block_size") % run == 0;
}

}  // namespace

std::optional<Tensors> with_packed_weights(const Call& call) {
  const Attributes& attributes = call.node().attributes;
  if (attributes.has("is_packed") || call.dtype(0) == f64) return std::nullopt;
  if (std::optional<Tensors> product = with_tensor_core_levels(call)) return product;
  if (call.lengths(0)[0] > most_quantized_rows || !has_runs_of(1, call[0].dim(1).size(), attributes))
    return std::nullopt;
  const int64_t bits = call->integer("bits"), offset = level_offset(call.dtype(1), bits);
  const auto by_column = [](const Tensor& x) { return densely(x.transpose()); };
  const Tensor levels = (call[1].transpose().to(i32) + offset).to(u8);
  // Unlike a level, a zero point need not fit in `bits`.
  const Tensor zeros = call.has(3) ? (by_column(call[3]).to(i32) + offset).to(i16) : Tensor();
  const Attributes packed = attributes.with("is_packed", true).with("common_zero", offset);
  return apply(Op::quantized_matmul,
               {call[0], bits == 4 ? pack_4bit(levels) : levels, by_column(call[2]), zeros}, packed);
}

Launches quantized_matmul_launches(const CallStep& step, const StepContext& context) {
  constexpr int64_t block_warps = 4;
  const BufferView &x = step.inputs[0], &scales = step.inputs[2];
  const int64_t rows = x.window.shape[0], depth = x.window.shape[1], columns = scales.window.shape[0];
  const int64_t tile_rows = std::min<int64_t>(rows, 8), row_groups = ceil_div(rows, tile_rows);
  // Columns of one warp share its loads of `x`, but there must be warps enough to keep memory busy.
  const int64_t tile_columns =
      std::min<int64_t>(power_of_two_above(columns / (context.hardware.processors * int64_t{4})), 4);
  KernelWriter out("multiply_quantized", "quantized.cu",
                   std::max(columns, rows) * std::max(depth, rows) + 4096);
  const std::string weights =
      join({out.input(step.inputs[1]), out.input(scales), out.input(step.inputs[3].buffer, i16),
            out.index(step.attributes.integer("common_zero")), out.index(columns), out.index(depth),
            out.index(scales.window.shape[1])});
  // Longer runs of levels scatter a warp's loads of `x`.
  out.call(
      format("quantized_matmul<{}, {}, {}, {}, {}>", step.attributes.integer("bits"),
             rows == 1 && has_runs_of(4, depth, step.attributes) ? 4 : 1, tile_rows, tile_columns, x.dtype),
      {out.input(x), "{" + weights + "}", out.output(step.outputs[0]), out.index(rows),
       out.divisor(row_groups), out.divisor(step.attributes.integer("block_size"))});
  return {{out.finish(ceil_div(ceil_div(columns, tile_columns) * row_groups, block_warps),
                      block_warps * warp_size)}};
}

}  // namespace plait::detail::cuda
