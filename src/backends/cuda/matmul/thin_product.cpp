#include "backends/cuda/matmul/thin_product.hpp"

#include <algorithm>
#include <numeric>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/matmul/levels.hpp"
#include "backends/cuda/matmul/tensor_product.hpp"
#include "backends/gpu/neighbours.hpp"

namespace plait::detail::cuda {
namespace {

struct ThinTiling {
  LevelFormat format;
  int64_t row_tiles = 1, column_tiles = 1;
  /// That shared memory holds.
  int64_t rows = 1;
  int64_t across = 1, deep = 1, parts = 1, steps = 1, stages = 1;
  bool makes_row = false;
  /// Whether no two of its blocks fit on one processor.
  bool is_alone = false;

  int64_t columns() const { return 16 * column_tiles * across; }
  /// The columns of a warp are a strip.
  int64_t strips(const ContractionStep& step) const { return ceil_div(step.columns(), 16 * column_tiles); }
  int64_t threads() const { return across * deep * warp_size; }
  int64_t made_length() const { return makes_row ? steps * deep * format.span_depth() : 0; }
  int64_t total_bytes() const { return rows * (columns() + 4) * bytes_in(f32); }
  int64_t shared_bytes() const {
    const int64_t row_bytes = makes_row ? 0 : 2 * deep * format.span_depth() + vector_bytes;
    const int64_t stage = deep * columns() * (span_bytes + format.parameter_bytes()) + rows * row_bytes;
    return 2 * made_length() + (parts > 1 ? total_bytes() : 0) +
           std::max(stages * stage, deep * total_bytes());
  }
};

ThinTiling choose_thin_tiling(const ContractionStep& step, const Hardware& hardware) {
  ThinTiling tiling = {.format = step.packing ? LevelFormat::of(*step.packing) : LevelFormat{step.dtype},
                       .row_tiles = power_of_two_above(ceil_div(step.rows(), 8)),
                       .makes_row = !step.prologue.empty()};
  tiling.rows = step.rows() == 1 ? 1 : 8 * tiling.row_tiles;
  const int64_t spans = ceil_div(step.depth(), tiling.format.span_depth());
  const auto block_tiles = [&] {
    return ceil_div(ceil_div(step.columns(), 16) * tiling.parts, hardware.processors);
  };
  // Every block reads the rows. Where those would outweigh its weights, it takes more columns and less depth.
  while (hardware.has_clusters() && tiling.row_tiles > 1 && tiling.parts < 4 && 4 * tiling.parts <= spans &&
         block_tiles() * tiling.format.bits < tiling.rows)
    tiling.parts *= 2;
  tiling.column_tiles = tiling.row_tiles >= 4 && block_tiles() >= 8 ? 2 : 1;
  const int64_t warps = tiling.row_tiles == 1 ? 16 : 8, wanted = ceil_div(block_tiles(), tiling.column_tiles);
  // Where there are more blocks than processors, each line is read in longer pieces instead.
  tiling.across = wanted <= warps ? wanted : std::min(64 / tiling.format.bits / tiling.column_tiles, warps);

  // Two products share a processor, so that the next can fetch its weights beside this one. But the GPU would
  // as soon pair the blocks of one product, and leave half of the processors idle. So a product that widens
  // takes more than half, which spreads its own blocks, and then those of the narrowing one that follows it.
  const bool shares = hardware.has_early_launch() && hardware.block_shared_bytes > 2 * most_shared_bytes;
  tiling.is_alone = shares && tiling.parts == 1 && wanted <= warps && step.columns() > step.depth();
  const int64_t larger_share = hardware.block_shared_bytes * 7 / 12;
  const int64_t room = tiling.is_alone ? larger_share
                       : shares        ? hardware.block_shared_bytes - larger_share - 3584
                                       : 72 << 10;
  tiling.deep = std::min(warps / tiling.across, ceil_div(spans, tiling.parts));
  while (true) {
    tiling.steps = ceil_div(spans, tiling.deep * tiling.parts);
    tiling.stages = std::min<int64_t>(tiling.steps, 2);
    if (tiling.shared_bytes() <= room || tiling.across * tiling.deep == 1) break;
    --(tiling.deep > 1 ? tiling.deep : tiling.across);
  }
  const int64_t least_stages = tiling.stages;
  tiling.stages = std::min<int64_t>(tiling.steps, 8);
  while (tiling.stages > least_stages && tiling.shared_bytes() > room) --tiling.stages;
  return tiling;
}

std::string thin_lines(int buffer, int64_t offset, const Window& lines, int64_t length, KernelWriter& out) {
  return format("ThinLines{{{}}}", join({out.input(buffer, u16, offset), out.locator(lines),
                                         out.index(lines.size()), out.index(length / half_lanes)}));
}

void define_work(const ContractionStep& step, const ThinTiling& tiling, int64_t clusters, KernelWriter& out) {
  const LevelFormat& format = tiling.format;
  const int64_t length = step.packing ? format.line_bytes(step.depth()) / 2 : step.depth();
  out.line("const auto x = {};",
           thin_lines(tiling.makes_row ? -1 : step.a.buffer, step.a.offset, step.a.free, step.depth(), out));
  out.line("const auto weights = {};",
           thin_lines(step.b.buffer, step.b.offset,
                      step.packing ? Window{{step.columns()}, {length}} : step.b.free, length, out));
  out.line("const ThinShape shape = {{{}}};",
           join({out.input(step.packing ? step.b.buffer : -1, u8, 2 * length * step.columns()),
                 out.number(format.common_zero, f32), out.index(tiling.steps),
                 out.divisor(step.pair_distance != 0 ? step.pair_distance : 8),
                 out.index(tiling.strips(step) / clusters), out.index(tiling.strips(step) % clusters)}));
  out.line("const ThinProduct<Plan, decltype(x), decltype(weights)> work(x, weights, shape);");
}

/// A bias, say, would otherwise come from memory when all else is done.
void prefetch_small_weights(const ContractionStep& step, const StepContext& context, KernelWriter& out) {
  constexpr std::size_t most_bytes = 1 << 20;
  for (const Kernel& kernel : joined(step.followers, std::array{step.epilogue})) {
    for (const KernelAccess& access : kernel.accesses) {
      if (context.is_settled(access.buffer))
        out.call("prefetch_all", {out.input(access.buffer, u8),
                                  out.index(std::min(context.buffers[access.buffer].bytes, most_bytes))});
    }
  }
}

/// Finds the element of a follower that reads the result at `row` and `column` as its own, or else returns.
void locate_follower(const Window& own, int64_t columns, KernelWriter& out) {
  // Most results are told apart by their column alone.
  int64_t span = 0;
  for (std::size_t axis = 0; axis < own.shape.size(); ++axis)
    span += (own.shape[axis] - 1) * (own.strides[axis] % columns);
  const int64_t first = own.offset % columns + span < columns ? own.offset % columns : 0;
  out.line("if (column < {} || column > {}) return;", out.index(first),
           out.index(own.offset % columns + span));
  out.line("Index at = row * weights.count + column - {};\nif (at < 0) return;", out.index(own.offset));
  for (const int64_t axis : own.memory_order()) {
    out.line("Index c{} = at;", axis);
    out.line("at = {};",
             own.strides[axis] == 1 ? "0" : format("{}.split(c{})", out.divisor(own.strides[axis]), axis));
    out.line("if (c{} >= {}) return;", axis, out.index(own.shape[axis]));
  }
  out.line("if (at != 0) return;");
}

void write_results(const ContractionStep& step, const StepContext& context, KernelWriter& out) {
  const Instruction& store = step.epilogue.instructions.back();
  out.line("const auto epilogue = [&](Index c1, Index c2, f32 product) {{\nconst Index c0 = 0;");
  std::vector<int> all(step.epilogue.instructions.size());
  std::iota(all.begin(), all.end(), 0);
  InstructionWriter(out, {&step.epilogue, 1}, context).write_once(all, "true");
  out.line("return rounded<{}>(v{});\n}};", stored_type(store.dtype), store.operands[0]);
  out.line("work.run(epilogue, [&](Index row, Index column, auto own, auto partner) {{");
  for (const Kernel& kernel : step.followers) {
    const Follower follower(kernel, step);
    out.line("[&] {{");
    locate_follower(follower.own, step.columns(), out);
    for (const int index : follower.given)
      out.line("const auto v{} = {};", index, index == follower.given[0] ? "own" : "partner");
    InstructionWriter(out, {&kernel, 1}, context).write_once(follower.rest, "true");
    out.line("}}();");
  }
  out.line("}});");
}

}  // namespace

bool is_thin_product(const ContractionStep& step) {
  if (step.packing) return true;
  // With more rows, the kernel is only for weights so large that reading them is what takes the time.
  const int64_t least_weights = step.rows() == 1 ? 1 << 16 : step.rows() <= 16 ? 1 << 20 : 1 << 21;
  return !step.form && is_half(step.dtype) && step.batches() == 1 && step.rows() <= most_thin_rows &&
         step.a.depth.shape.size() == 1 && step.b.depth.shape.size() == 1 &&
         runs_along_depth(step.a, half_lanes) && runs_along_depth(step.b, half_lanes) &&
         step.columns() * step.depth() >= least_weights &&
         step.columns() >= std::min<int64_t>(step.depth() / 16, 512);
}

bool is_always_thin(const OpenContraction& step) {
  const std::optional<ContractionStep> fixed = as_fixed(step);
  return fixed && is_thin_product(*fixed);
}

KernelLaunch thin_product_launch(const ContractionStep& step, const StepContext& context) {
  const ThinTiling tiling = choose_thin_tiling(step, context.hardware);
  int64_t largest =
      std::max(largest_contraction_index(step), (step.columns() + 1024) * round_up(step.depth(), 256));
  ContractionStep::for_each_kernel(
      step, [&](const Kernel& kernel) { largest = std::max(largest, gpu::largest_index(kernel)); });
  KernelWriter out("thin_product", "thin_product.cu", largest);
  out.declare(format(R"(struct Plan {{
{}static constexpr int row_tiles = {}, column_tiles = {}, rows = {}, across = {}, deep = {};
static constexpr int parts = {}, stages = {}, made_length = {};
static constexpr bool refills = {}, is_alone = {};
}};)",
                     settings_of(tiling.format), tiling.row_tiles, tiling.column_tiles, tiling.rows,
                     tiling.across, tiling.deep, tiling.parts, tiling.stages, tiling.made_length(),
                     tiling.steps > tiling.stages, tiling.is_alone));
  out.awaits_by_itself();
  out.keep_resident(2);
  const int64_t clusters =
      tiling.is_alone ? std::min<int64_t>(tiling.strips(step), context.hardware.processors) : 0;
  const int64_t blocks = std::max(clusters, ceil_div(tiling.strips(step), tiling.across));
  out.line("let_next_kernel_start();");
  define_work(step, tiling, blocks, out);
  prefetch_small_weights(step, context, out);
  const bool is_settled = context.is_settled(step.b.buffer);
  if (is_settled) out.line("work.start();");
  if (tiling.makes_row) {
    write_prologue(step.prologue[0], step.a.buffer, "work.made_row()", tiling.threads(), context, out);
  } else {
    out.line("await_earlier_kernels();");
  }
  if (!is_settled) out.line("work.start();");
  write_results(step, context, out);
  KernelLaunch launch = out.finish(blocks * tiling.parts, tiling.threads(), tiling.parts);
  const int64_t least_bytes = tiling.is_alone ? context.hardware.block_shared_bytes / 2 + 1024 : 0;
  launch.source.shared_bytes = static_cast<unsigned>(std::max(tiling.shared_bytes(), least_bytes));
  launch.source.leaves_room = true;
  return launch;
}

}  // namespace plait::detail::cuda
