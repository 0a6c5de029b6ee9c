#include <algorithm>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/matmul/tensor_product.hpp"

namespace plait::detail::cuda {
namespace {

struct LargeTiling {
  static constexpr int64_t rows = 128, line_bytes = 128, slab_bytes = 8 * 32 * line_bytes, barrier_bytes = 16;
  int64_t columns, cluster;

  int64_t row_tiles(const ContractionStep& step) const { return ceil_div(step.rows(), rows); }
  int64_t column_tiles(const ContractionStep& step) const { return ceil_div(step.columns(), columns); }
  int64_t tiles(const ContractionStep& step) const { return row_tiles(step) * column_tiles(step); }
  /// The results that the busiest processor makes.
  int64_t most_results(const ContractionStep& step, const Hardware& hardware) const {
    return ceil_div(tiles(step), hardware.processors) * rows * columns;
  }
  int64_t stage_bytes() const { return (rows + columns) * line_bytes + barrier_bytes; }
};

/// The one that wastes least. With open lengths, the rows have no say.
LargeTiling choose_large_tiling(const ContractionStep& step, const StepContext& context) {
  const auto with_columns = [&](int64_t columns) {
    return LargeTiling{columns, ceil_div(step.columns(), columns) % 2 == 0 ? 2 : 1};
  };
  const auto work = [&](const LargeTiling& tiling) {
    return context.is_open ? tiling.columns * tiling.column_tiles(step)
                           : tiling.most_results(step, context.hardware);
  };
  return std::ranges::min({with_columns(192), with_columns(128)}, {}, work);
}

}  // namespace

bool is_large_product(const ContractionStep& step, const StepContext& context) {
  const Hardware& hardware = context.hardware;
  const auto is_matrix = [](const ContractionStep::Factor& factor) {
    return factor.free.shape.size() == 1 && factor.depth.shape.size() == 1 &&
           factor.free.strides[0] >= factor.depth.size() &&
           std::max(factor.free.size(), factor.free.strides[0]) < 1 << 30;
  };
  if (!hardware.has_warpgroups() || !hardware.has_clusters() || step.form || !is_tensor_product(step) ||
      step.batches() != 1 || !is_matrix(step.a) || !is_matrix(step.b))
    return false;
  // A shallow product only streams memory.
  if (step.rows() < LargeTiling::rows || step.columns() < 128 || step.depth() < 256) return false;
  // Processors that stay idle in a brief product are no reason to compile more kernels.
  if (context.is_open && step.rows() > 2 * LargeTiling::rows && step.depth() <= 2048) return true;
  const int64_t room = hardware.processors * choose_large_tiling(step, context).most_results(step, hardware);
  return 5 * step.rows() * step.columns() >= 4 * room;
}

KernelLaunch large_product_launch(const ContractionStep& step, const StepContext& context) {
  const LargeTiling tiling = choose_large_tiling(step, context);
  const int64_t stages = (context.hardware.block_shared_bytes - tiling.slab_bytes) / tiling.stage_bytes();
  // The epilogue's loads are all on their way at once, as far as the registers allow.
  const int64_t chunks = std::clamp<int64_t>(
      std::bit_floor<std::uint64_t>(32 / std::max<int64_t>(loaded_registers(step.epilogue), 1)), 1, 8);
  KernelWriter out("large_product", "large_product.cu", largest_contraction_index(step));
  out.declare(format(R"(struct Plan {{
using T = {};
static constexpr int columns = {}, cluster = {}, stages = {}, chunks = {};
static constexpr bool b_is_settled = {};
}};)",
                     step.dtype, tiling.columns, tiling.cluster, stages, chunks,
                     context.is_settled(step.b.buffer)));
  out.awaits_by_itself();
  out.keep_resident(1);
  const auto map_of = [&](const ContractionStep::Factor& factor, int64_t tile_lines) {
    return out.tile_map(Word::address(factor.buffer, step.dtype, factor.offset), factor.free.size(),
                        factor.free.strides[0], step.depth(), tile_lines);
  };
  const auto number = [&](int64_t value) { return out.parameter("int", {{value}}); };
  out.line("const LargeProduct<Plan> work({});",
           join({map_of(step.a, tiling.rows / tiling.cluster), map_of(step.b, tiling.columns),
                 format("{{{}}}", join({number(ceil_div(step.depth(), tiling.line_bytes / 2)),
                                        number(tiling.row_tiles(step)),
                                        number(tiling.column_tiles(step) / tiling.cluster)}))}));
  out.line("work.run([&](Index row, Index column, const auto& products) {{");
  out.line("const Index rows = {};", out.index(step.rows()));
  out.line("if (column >= {}) return;\nconst Index c0 = 0, c2 = column;", out.index(step.columns()));
  InstructionWriter(out, {&step.epilogue, 1}, context)
      .write_tile(split_into_phases(step.epilogue, false).front().element_instructions,
                  {chunks, half_lanes,
                   "const bool valid = row + work.row_of(chunk) < rows; "
                   "const Index c1 = least<Index>(row + work.row_of(chunk), rows - 1);"});
  out.line("}});");
  const int64_t blocks =
      std::min(tiling.tiles(step), context.hardware.processors / tiling.cluster * tiling.cluster);
  KernelLaunch launch = out.finish(blocks, 3 * 4 * warp_size, tiling.cluster);
  launch.source.shared_bytes = static_cast<unsigned>(stages * tiling.stage_bytes() + tiling.slab_bytes);
  return launch;
}

}  // namespace plait::detail::cuda
