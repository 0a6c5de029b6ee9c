// The launches of `row_product.cu`.
#include <algorithm>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/matmul/thin_product.hpp"
#include "backends/cuda/matmul/thin_weights.hpp"
#include "backends/gpu/neighbours.hpp"

namespace plait::detail::cuda {
namespace {

constexpr int64_t longest_row = 24 << 10;
/// Warps. More would leave each too few registers, beside the next kernel's block.
constexpr int64_t multipliers = 8, fetchers = 2, most_finishers = 2;
/// Of a `Stretch`.
constexpr int64_t stretch_depth = 256, stretch_bytes = 4 * stretch_depth + vector_bytes;

struct RowTiling {
  LevelFormat format;
  bool makes_row = false;
  int64_t spans = 1, strips = 1, blocks = 1, stages = 1, finishers = 1;
  /// None if the row is multiplied as numbers.
  int64_t stretches = 0;
  int64_t least_bytes = 0;

  int64_t threads() const { return (multipliers + fetchers + finishers) * warp_size; }
  int64_t row_length() const { return makes_row || stretches == 0 ? spans * format.span_depth() : 0; }
  int64_t shared_bytes() const {
    const int64_t barrier_bytes = round_up(8 * (2 * stages + 3), 128),
                  sum_bytes = multipliers * finishers * warp_size * bytes_in(f32);
    const int64_t row_bytes = round_up(
        std::max<int64_t>(stretches, 1) * stretch_bytes + std::max(2 * row_length(), vector_bytes), 128);
    const int64_t stage_bytes = multipliers * 16 * (span_bytes + format.parameter_bytes());
    return std::max(least_bytes, barrier_bytes + sum_bytes + row_bytes + stages * stage_bytes);
  }
};

RowTiling choose_row_tiling(const ContractionStep& step, const Hardware& hardware) {
  RowTiling tiling = {.format = weight_format(step),
                      .makes_row = !step.prologue.empty(),
                      .strips = ceil_div(step.columns(), 16)};
  tiling.spans = ceil_div(step.depth(), tiling.format.span_depth());
  tiling.blocks = std::min<int64_t>(tiling.strips, hardware.processors);
  const int64_t own_strips = ceil_div(tiling.strips, tiling.blocks);
  tiling.finishers = std::min<int64_t>(ceil_div(own_strips, 2), most_finishers);

  // Two products share a processor, so that the next can fetch its weights beside this one. But the GPU would
  // as soon pair the blocks of one product, and leave processors idle. So every other product takes just over
  // half, on every processor, which spreads its neighbours too. Those are the ones that narrow, since they
  // follow attention, which leaves gaps. In a small model they have too few columns.
  const bool shares = hardware.has_early_launch() && hardware.block_shared_bytes > 2 * most_shared_bytes;
  const bool is_small = std::min(step.columns(), step.depth()) < 8 * int64_t{hardware.processors};
  const int64_t half = hardware.block_shared_bytes / 2;
  int64_t room = shares ? half - (3 << 10) : 90 << 10;
  if (shares && is_small == (step.columns() > step.depth())) {
    if (!is_small) tiling.blocks = hardware.processors;
    room = tiling.least_bytes = half;
  }
  // Writing the row as digits costs about what it saves on two strips.
  if (step.packing && own_strips > 2 && 4 * step.depth() <= room * 5 / 9)
    tiling.stretches = ceil_div(step.depth(), stretch_depth);
  tiling.stages = std::min<int64_t>(ceil_div(own_strips * tiling.spans, multipliers), 16);
  while (tiling.stages > 1 && tiling.shared_bytes() > room) --tiling.stages;
  return tiling;
}

/// Writes what does not depend on the values that are `awaited`, and gives the other instructions.
std::vector<int> write_early(const Kernel& kernel, const std::vector<int>& awaited,
                             InstructionWriter& writer) {
  std::vector<int> early, late;
  for (int index = 0; index < std::ssize(kernel.instructions); ++index) {
    if (contains(awaited, index)) continue;
    const Instruction& instruction = kernel.instructions[index];
    const bool waits = instruction.kind == Instruction::Kind::store ||
                       instruction.kind == Instruction::Kind::product ||
                       std::ranges::any_of(instruction.operands, [&](int operand) {
                         return contains(awaited, operand) || contains(late, operand);
                       });
    (waits ? late : early).push_back(index);
  }
  writer.write_once(early, "");
  return late;
}

/// Each kernel becomes a function, which holds what it could compute without the product.
void write_finishers(const ContractionStep& step, StepContext context, KernelWriter& out) {
  context.buffers = {};  // Or the compiler could put off loading the weights.
  out.line("if (work.is_finisher()) {{\nawait_earlier_kernels();");
  out.line("return work.finish([&](Index column, bool is_inside, auto total) {{\nconst Index row = 0;");
  for (int number = 0; const Kernel& kernel : step.followers) {
    const Follower follower(kernel, step);
    out.line("const auto follow{} = [&] {{", number++);
    locate_follower(follower.own, step.columns(), out);
    InstructionWriter writer(out, {&kernel, 1}, context);
    const std::vector<int> late = write_early(kernel, follower.given, writer);
    out.line("return [=](auto own, auto partner) {{");
    for (const int index : follower.given)
      out.line("const auto v{} = {};", index, index == follower.given[0] ? "own" : "partner");
    writer.write_once(late, "valid");
    out.line("}};\n}}();");
  }
  out.line("const Index c0 = 0, c1 = 0, c2 = column;");
  InstructionWriter writer(out, {&step.epilogue, 1}, context);
  const std::vector<int> late = write_early(step.epilogue, {}, writer);
  out.line("const f32 product = total();");
  writer.write_once(late, "is_inside");
  const Instruction& store = step.epilogue.instructions.back();
  out.line("const auto own = rounded<{}>(v{}), partner = partner_of(own);", stored_type(store.dtype),
           store.operands[0]);
  for (std::size_t number = 0; number < step.followers.size(); ++number)
    out.line("follow{}(own, partner);", number);
  out.line("}});\n}}");
}

}  // namespace

bool is_row_product(const ContractionStep& step, const StepContext& context) {
  if (step.rows() != 1 || step.depth() > longest_row) return false;
  if (!context.is_open || !step.prologue.empty()) return true;
  // The kernel is compiled for its depth, which only weights are sure to keep.
  using enum Buffer::Role;
  return contains(std::array{variable, constant, prepared}, context.buffers[step.b.buffer].role);
}

KernelLaunch row_product_launch(const ContractionStep& step, const StepContext& context) {
  const RowTiling tiling = choose_row_tiling(step, context.hardware);
  KernelWriter out("row_product", "row_product.cu", largest_thin_index(step));
  out.declare(format(R"(struct Plan {{
{}static constexpr int column_tiles = 1, spans = {}, stages = {}, shared_bytes = {};
static constexpr int multipliers = {}, fetchers = {}, finishers = {}, stretches = {}, row_length = {};
static constexpr bool makes_row = {};
}};)",
                     thin_settings(step), tiling.spans, tiling.stages, tiling.shared_bytes(), multipliers,
                     fetchers, tiling.finishers, tiling.stretches, tiling.row_length(), tiling.makes_row));
  out.awaits_by_itself();
  out.keep_resident(2);
  out.line("let_next_kernel_start();");
  define_weights(step, out);
  out.line(
      "const RowProduct<Plan, decltype(weights)> work({});",
      join({"weights", out.index(tiling.strips / tiling.blocks), out.index(tiling.strips % tiling.blocks)}));
  out.line("if (work.is_fetcher()) {{\n{}return work.fetch();\n}}",
           context.is_settled(step.b.buffer) ? "" : "await_earlier_kernels();\n");
  prefetch_small_weights(step, context, out);
  write_finishers(step, context, out);
  if (tiling.makes_row) {
    write_prologue(step.prologue[0], step.a.buffer, "work.row()", multipliers * warp_size, context, out);
  } else {
    out.line("await_earlier_kernels();");
  }
  out.call("work.take_row",
           {tiling.makes_row ? "work.row()" : out.input(step.a.buffer, tiling.format.dtype, step.a.offset),
            out.index(step.depth())});
  out.line("work.multiply();");
  KernelLaunch launch = out.finish(tiling.blocks, tiling.threads());
  launch.source.shared_bytes = static_cast<unsigned>(tiling.shared_bytes());
  launch.source.leaves_room = true;
  return launch;
}

}  // namespace plait::detail::cuda
