#include "backends/cuda/matmul/thin_product.hpp"

#include <algorithm>
#include <numeric>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/matmul/tensor_product.hpp"
#include "backends/cuda/matmul/thin_weights.hpp"
#include "backends/gpu/neighbours.hpp"

namespace plait::detail::cuda {
namespace {

struct ThinTiling {
  LevelFormat format;
  int64_t row_tiles = 1, column_tiles = 1;
  int64_t across = 1, deep = 1, parts = 1, steps = 1, stages = 1;
  /// Whether no two of its blocks fit on one processor.
  bool is_alone = false;

  int64_t columns() const { return 16 * column_tiles * across; }
  /// The columns of a warp are a strip.
  int64_t strips(const ContractionStep& step) const { return ceil_div(step.columns(), 16 * column_tiles); }
  int64_t threads() const { return across * deep * warp_size; }
  int64_t rows() const { return 8 * row_tiles; }
  int64_t total_bytes() const { return rows() * (columns() + 4) * bytes_in(f32); }
  int64_t shared_bytes() const {
    const int64_t row_bytes = 2 * deep * format.span_depth() + vector_bytes;
    const int64_t stage = deep * columns() * (span_bytes + format.parameter_bytes()) + rows() * row_bytes;
    return (parts > 1 ? total_bytes() : 0) + std::max(stages * stage, deep * total_bytes());
  }
};

ThinTiling choose_thin_tiling(const ContractionStep& step, const Hardware& hardware) {
  ThinTiling tiling = {.format = weight_format(step),
                       .row_tiles = power_of_two_above(ceil_div(step.rows(), 8))};
  const int64_t spans = ceil_div(step.depth(), tiling.format.span_depth());
  const auto block_tiles = [&] {
    return ceil_div(ceil_div(step.columns(), 16) * tiling.parts, hardware.processors);
  };
  // Every block reads the rows. Where those would outweigh its weights, it takes more columns and less depth.
  while (hardware.has_clusters() && tiling.row_tiles > 1 && tiling.parts < 4 && 4 * tiling.parts <= spans &&
         block_tiles() * tiling.format.bits < tiling.rows())
    tiling.parts *= 2;
  tiling.column_tiles = tiling.row_tiles >= 4 && block_tiles() >= 8 ? 2 : 1;
  const int64_t warps = tiling.row_tiles == 1 ? 16 : 8, wanted = ceil_div(block_tiles(), tiling.column_tiles);
  // Where there are more blocks than processors, each line is read in longer pieces instead.
  tiling.across = wanted <= warps ? wanted : std::min(128 / tiling.format.bits / tiling.column_tiles, warps);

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

void define_work(const ContractionStep& step, const ThinTiling& tiling, int64_t clusters, KernelWriter& out) {
  out.line("const auto x = {};", thin_lines(step.a.buffer, step.a.offset, step.a.free, step.depth(), out));
  define_weights(step, out);
  out.line("const ThinShape shape = {{{}}};",
           join({out.index(tiling.steps), out.index(tiling.strips(step) / clusters),
                 out.index(tiling.strips(step) % clusters)}));
  out.line("const ThinProduct<Plan, decltype(x), decltype(weights)> work(x, weights, shape);");
}

void write_results(const ContractionStep& step, const StepContext& context, KernelWriter& out) {
  const Instruction& store = step.epilogue.instructions.back();
  out.line(
      "const auto epilogue = [&](Index c1, Index c2, bool is_inside, f32 product) {{\nconst Index c0 = 0;");
  std::vector<int> all(step.epilogue.instructions.size());
  std::iota(all.begin(), all.end(), 0);
  InstructionWriter(out, {&step.epilogue, 1}, context).write_once(all, "is_inside");
  out.line("return rounded<{}>(v{});\n}};", stored_type(store.dtype), store.operands[0]);
  out.line("work.run(epilogue, [&](Index row, Index column, bool is_inside, auto own, auto partner) {{");
  for (const Kernel& kernel : step.followers) {
    const Follower follower(kernel, step);
    out.line("[&] {{");
    locate_follower(follower.own, step.columns(), out);
    for (const int index : follower.given)
      out.line("const auto v{} = {};", index, index == follower.given[0] ? "own" : "partner");
    InstructionWriter(out, {&kernel, 1}, context).write_once(follower.rest, "valid");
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
  KernelWriter out("thin_product", "thin_product.cu", largest_thin_index(step));
  out.declare(format(R"(struct Plan {{
{}static constexpr int row_tiles = {}, column_tiles = {}, across = {}, deep = {}, parts = {}, stages = {};
static constexpr bool refills = {};
}};)",
                     thin_settings(step), tiling.row_tiles, tiling.column_tiles, tiling.across, tiling.deep,
                     tiling.parts, tiling.stages, tiling.steps > tiling.stages));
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
  out.line("await_earlier_kernels();");
  if (!is_settled) out.line("work.start();");
  write_results(step, context, out);
  KernelLaunch launch = out.finish(blocks * tiling.parts, tiling.threads(), tiling.parts);
  const int64_t least_bytes = tiling.is_alone ? context.hardware.block_shared_bytes / 2 + 1024 : 0;
  launch.source.shared_bytes = static_cast<unsigned>(std::max(tiling.shared_bytes(), least_bytes));
  launch.source.leaves_room = true;
  return launch;
}

}  // namespace plait::detail::cuda
