#include <algorithm>
#include <cstdlib>

#include "backends/cuda/codegen/instructions.hpp"

namespace plait::detail::cuda {
namespace {

// `contraction.cu` explains the tiling.
constexpr int64_t block_threads = 256;
constexpr int64_t results_per_thread = 16;
constexpr int64_t largest_side = 64;
/// Of one factor.
constexpr int64_t stage_bytes = 16384;

struct Tiling {
  int64_t rows;
  int64_t columns;
  int64_t depth = 0;

  int64_t blocks(const ContractionStep& step) const {
    return step.batches() * ceil_div(step.rows(), rows) * ceil_div(step.columns(), columns);
  }
};

Tiling choose_tiling(const ContractionStep& step, const Hardware& hardware) {
  // With tensor cores, a slice is at least one warp.
  const Tiling least = is_half(step.dtype) ? Tiling{32, 16, 16} : Tiling{8, 8, 1};
  Tiling tiling = {std::clamp(power_of_two_above(step.rows()), least.rows, largest_side),
                   std::clamp(power_of_two_above(step.columns()), least.columns, largest_side)};
  // Smaller tiles reread more, but reach more processors.
  while (3 * tiling.blocks(step) < 2 * int64_t{hardware.processors} &&
         (tiling.rows > least.rows || tiling.columns > least.columns)) {
    (tiling.rows > least.rows && tiling.rows >= tiling.columns ? tiling.rows : tiling.columns) /= 2;
  }
  // A stage gives every thread something to load and to multiply.
  const int64_t slices = block_threads * results_per_thread / (tiling.rows * tiling.columns);
  const int64_t shallowest = std::max({std::max<int64_t>(slices, 2) * least.depth,
                                       block_threads / std::min(tiling.rows, tiling.columns), int64_t{8}});
  const int64_t line_bytes =
      bytes_in(compute_type(step.dtype)) * std::max({tiling.rows, tiling.columns, int64_t{16}});
  const int64_t deepest = std::min(stage_bytes / line_bytes, 16 * slices * least.depth);
  tiling.depth = std::max(shallowest, std::min(deepest, power_of_two_above(step.depth())));
  return tiling;
}

/// Whether a step along `first` moves less in memory than one along `second`.
bool is_closer(int64_t first_length, int64_t first_stride, int64_t second_length, int64_t second_stride) {
  if (first_length == 1 || second_length == 1) return second_length == 1;
  return first_stride != 0 && (second_stride == 0 || std::abs(first_stride) < std::abs(second_stride));
}

std::string factor(const ContractionStep::Factor& factor, DType dtype, KernelWriter& out) {
  const bool along_depth = is_closer(factor.depth.shape.back(), factor.depth.strides.back(),
                                     factor.free.shape.back(), factor.free.strides.back());
  return format("make_factor<{}>({})", along_depth,
                join({out.input(factor.buffer, dtype, factor.offset), out.locator(factor.batch),
                      out.locator(factor.free), out.locator(factor.depth), out.index(factor.free.size())},
                     ",\n"));
}

bool stores_along_rows(const Kernel& epilogue) {
  const auto store = std::ranges::find(epilogue.instructions, Instruction::Kind::store, &Instruction::kind);
  const Strides& strides = epilogue.accesses[store->access].strides;
  return is_closer(epilogue.shape[1], strides[1], epilogue.shape[2], strides[2]);
}

}  // namespace

KernelLaunch contraction_launch(const ContractionStep& step, const StepContext& context) {
  const Tiling tiling = choose_tiling(step, context.hardware);
  KernelWriter out("contraction", "contraction.cu", largest_contraction_index(step));
  InstructionWriter writer(out, {&step.epilogue, 1}, context);
  out.line("const auto epilogue = [&](Index c0, Index c1, Index c2, {} product, bool valid) {{",
           wide_type(step.dtype));
  writer.write_once(split_into_phases(step.epilogue, false).front().element_instructions, "valid");
  out.line("}};");
  out.call(format("contract<{}, {}, {}, {}, {}>", block_threads, tiling.rows, tiling.columns, tiling.depth,
                  stores_along_rows(step.epilogue)),
           {factor(step.a, step.dtype, out), factor(step.b, step.dtype, out), out.index(step.depth()),
            out.divisor(ceil_div(step.rows(), tiling.rows)),
            out.divisor(ceil_div(step.columns(), tiling.columns)), "epilogue"});
  return out.finish(tiling.blocks(step), block_threads);
}

int64_t contraction_parts(int64_t results, int64_t depth) {
  // Enough for a few hundred tiles of 32 by 32, each still deep enough to pay for its partial results.
  constexpr int64_t results_to_fill = int64_t{256} * 32 * 32;
  constexpr int64_t shortest_part = 512;
  if (depth < 4 * shortest_part || 4 * results > results_to_fill) return 1;
  return std::min(results_to_fill / results, depth / shortest_part);
}

}  // namespace plait::detail::cuda
