#include <algorithm>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/matmul/tensor_product.hpp"
#include "backends/cuda/vendor/library_product.hpp"
#include "core/process/made_once.hpp"

namespace plait::detail::cuda {
namespace {

constexpr int64_t narrowest_tile = 64, widest_tile = 192, tile_step = 16;

struct LargeTiling {
  static constexpr int64_t rows = 128, depth = 64, slab_bytes = 8 * 32 * 2 * depth, barrier_bytes = 16;
  int64_t columns, cluster;

  int64_t steps(const ContractionStep& step) const { return ceil_div(step.depth(), depth); }
  int64_t row_tiles(const ContractionStep& step) const { return ceil_div(step.rows(), rows); }
  int64_t column_tiles(const ContractionStep& step) const {
    return round_up(ceil_div(step.columns(), columns), cluster);
  }
  int64_t tiles(const ContractionStep& step) const { return row_tiles(step) * column_tiles(step); }
  int64_t stage_bytes() const { return (rows + columns) * 2 * depth + barrier_bytes; }
  /// Shared memory sets the pace: a step's lines are written, and read for each 64 rows. A block that is
  /// alone also waits longer for them.
  int64_t step_cycles() const { return (2 * rows + 3 * columns) * (cluster == 1 ? 21 : 20) / 20; }
  /// Of the busiest processor. Only its last epilogue is not hidden.
  int64_t cycles(const ContractionStep& step, const Hardware& hardware) const {
    return ceil_div(tiles(step), hardware.processors) * steps(step) * step_cycles() + 4 * columns;
  }
};

/// With open lengths, the rows have no say.
LargeTiling choose_large_tiling(const ContractionStep& step, const StepContext& context) {
  std::vector<LargeTiling> candidates;
  for (int64_t columns = widest_tile; columns >= narrowest_tile;
       columns -= context.is_open ? narrowest_tile : tile_step) {
    for (const int64_t cluster : {2, 1}) candidates.push_back({columns, cluster});
  }
  return std::ranges::min(candidates, {}, [&](const LargeTiling& tiling) {
    return context.is_open ? tiling.column_tiles(step) * tiling.step_cycles()
                           : tiling.cycles(step, context.hardware);
  });
}

/// The instruction names every one of its sums, so each width has its own text.
std::string product_instruction(DType dtype, int64_t columns) {
  // The lists for each number of sums.
  const auto& lists = made_once([] {
    std::vector<std::array<std::string, 2>> all(1);
    for (int64_t i = 0; i < widest_tile / 2; ++i) {
      all.push_back({format("{}{}%{}", all[i][0], i > 0 ? "," : "", i),
                     format(R"({}{}"+f"(s[{}][{}]))", all[i][1], i > 0 ? "," : "", i / 4, i % 4)});
    }
    return all;
  });
  const auto& [names, sums] = lists[columns / 2];
  return format(R"(static void add_product(f32 (&s)[columns / 8][4], u64 a, u64 b) {{
asm volatile("wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {{{2}}}, %{3}, %{4}, 1, 1, 1, 0, 0;"
: {5} : "l"(a), "l"(b));
}})",
                columns, dtype, names, columns / 2, columns / 2 + 1, sums);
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
  if (step.rows() < LargeTiling::rows || step.columns() < 128 || step.depth() < 2 * LargeTiling::depth)
    return false;
  const auto cycles = static_cast<double>(choose_large_tiling(step, context).cycles(step, hardware));
  constexpr double cycles_per_microsecond = 1750, products_per_cycle = 2048, start = 1,
                   least_busy_share = 0.75;
  // With open lengths, a call of the library would keep the CUDA graph from being updated, which costs more
  // than a small layer can lose.
  if (!suits_library(step, hardware) || (context.is_open && step.columns() * step.depth() <= 1 << 20))
    return start + cycles / cycles_per_microsecond < tensor_product_microseconds(step, context);
  // cuBLASLt has more tilings, and splits the depth.
  const double products = static_cast<double>(step.epilogue.rows()) * static_cast<double>(step.depth());
  return products >= least_busy_share * cycles * products_per_cycle * hardware.processors;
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
{}
}};)",
                     step.dtype, tiling.columns, tiling.cluster, stages, chunks,
                     context.is_settled(step.b.buffer), product_instruction(step.dtype, tiling.columns)));
  out.awaits_by_itself();
  out.keep_resident(1);
  const auto map_of = [&](const ContractionStep::Factor& factor, int64_t tile_lines) {
    return out.tile_map(Word::address(factor.buffer, step.dtype, factor.offset), factor.free.size(),
                        factor.free.strides[0], step.depth(), tile_lines);
  };
  const auto number = [&](int64_t value) { return out.parameter("int", {{value}}); };
  out.line("const LargeProduct<Plan> work({});",
           join({map_of(step.a, tiling.rows / tiling.cluster), map_of(step.b, tiling.columns),
                 format("{{{}}}", join({number(tiling.steps(step)), number(tiling.row_tiles(step)),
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
