#include "backends/cuda/matmul/thin_product.hpp"

#include <algorithm>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/matmul/levels.hpp"
#include "backends/cuda/matmul/tensor_product.hpp"
#include "compiler/program/instance.hpp"

namespace plait::detail::cuda {
namespace {

struct ThinTiling {
  LevelFormat format;
  int64_t row_tiles = 1, column_tiles = 1;
  /// That shared memory holds.
  int64_t rows = 1;
  int64_t across = 1, deep = 1, parts = 1, steps = 1, stages = 1;
  bool makes_row = false;

  int64_t columns() const { return 16 * column_tiles * across; }
  int64_t threads() const { return across * deep * warp_size; }
  int64_t made_length() const { return makes_row ? steps * deep * format.span_depth() : 0; }
  int64_t shared_bytes() const {
    const int64_t row_bytes = makes_row ? 0 : 2 * deep * format.span_depth() + vector_bytes;
    const int64_t stage = deep * columns() * (span_bytes + format.parameter_bytes()) + rows * row_bytes;
    return 2 * made_length() + std::max(stages * stage, deep * rows * (columns() + 4) * bytes_in(f32));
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
  while (hardware.has_clusters() && tiling.row_tiles > 1 && tiling.parts < knob("PARTS", 4) &&
         4 * tiling.parts <= spans && block_tiles() * tiling.format.bits < knob("RATIO", 4) * tiling.rows)
    tiling.parts *= 2;
  tiling.column_tiles = tiling.row_tiles >= 4 && block_tiles() >= knob("CT", 4) ? 2 : 1;
  // It takes half a processor, so that the next product can fetch its weights beside it.
  const int64_t room = std::min(hardware.block_shared_bytes / 2 - (3 << 10), knob("ROOM", 112) << 10);
  const int64_t warps = tiling.row_tiles == 1 ? knob("WARPS", 16) : 8;
  tiling.across = std::min({ceil_div(block_tiles(), tiling.column_tiles), warps, knob("ACROSS", 16)});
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

void define_work(const ContractionStep& step, const ThinTiling& tiling, KernelWriter& out) {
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
                 out.divisor(step.pair_distance != 0 ? step.pair_distance : 8)}));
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

/// Ends a lambda, in which a kernel's coordinates are defined, with its loads and a lambda for the rest. That
/// one finds what the kernel reads of the buffer `results` in `own` and `partner`.
void write_in_two_calls(const Kernel& kernel, int results, std::string_view parameters,
                        std::string_view ending, const StepContext& context, KernelWriter& out) {
  InstructionWriter writer(out, {&kernel, 1}, context);
  std::vector<int> loads, given, rest;
  for (int index = 0; const Instruction& instruction : kernel.instructions) {
    const bool is_load = instruction.kind == Instruction::Kind::load;
    (!is_load                                                ? rest
     : kernel.accesses[instruction.access].buffer == results ? given
                                                             : loads)
        .push_back(index++);
  }
  std::ranges::sort(given, {},
                    [&](int index) { return kernel.accesses[kernel.instructions[index].access].offset; });
  writer.write_once(loads, "");
  out.line("return [=, has_failed = failed]({}) {{\nbool failed = has_failed;", parameters);
  for (const int index : given)
    out.line("const auto v{} = {};", index, index == given[0] ? "own" : "partner");
  writer.write_once(rest, "valid");
  out.line("{}\n}};\n}};", ending);
}

/// Finds the element of a follower that reads the result `at` as its own, if there is one.
void locate_follower(const Kernel& kernel, int results, KernelWriter& out) {
  const KernelAccess own = std::ranges::min(kernel.accesses, {}, [&](const KernelAccess& access) {
    return std::pair(access.buffer != results, access.offset);
  });
  out.line("at -= {};\nvalid &= at >= 0;\nat = valid ? at : 0;", out.index(own.offset));
  for (const int64_t axis : Window{kernel.shape, own.strides}.memory_order()) {
    out.line("Index c{0} = at;\nat = {1}.split(c{0});\nvalid &= c{0} < {2};\nc{0} = valid ? c{0} : 0;", axis,
             out.divisor(own.strides[axis]), out.index(kernel.shape[axis]));
  }
  out.line("valid &= at == 0;");
}

void write_results(const ContractionStep& step, const StepContext& context, KernelWriter& out) {
  const Instruction& store = step.epilogue.instructions.back();
  const int results = step.epilogue.accesses[store.access].buffer;
  out.line("const auto epilogue = [&](Index c1, Index c2, bool valid) {{\nconst Index c0 = 0;");
  write_in_two_calls(step.epilogue, -1, "f32 product",
                     format("return rounded<{}>(v{});", stored_type(store.dtype), store.operands[0]), context,
                     out);
  std::string early, late;
  for (int index = 0; const Kernel& follower : step.followers) {
    out.line("const auto follower{} = [&](Index at, bool valid) {{", index);
    locate_follower(follower, results, out);
    write_in_two_calls(follower, results, "auto own, auto partner", "", context, out);
    early += format("const auto then{0} = follower{0}(row * weights.count + column, valid);\n", index);
    late += format("then{}(own, partner);\n", index++);
  }
  out.line(
      "work.run([&](Index row, Index column, Index other, bool valid) {{\n"
      "const auto finish = epilogue(row, column, valid), finish_other = epilogue(row, other, false);\n{}"
      "return [=](f32 sum, f32 other_sum) {{\n"
      "const auto own = finish(sum), partner = finish_other(other_sum);\n{}}};\n}});",
      early, late);
}

}  // namespace

bool is_thin_product(const ContractionStep& step) {
  if (step.packing) return true;
  // With more rows, the kernel is only for weights so large that reading them is what takes the time.
  const int64_t least_weights = step.rows() == 1 ? 1 << 16 : step.rows() <= 16 ? 1 << 20 : 1 << 21;
  return !step.form && is_half(step.dtype) && step.batches() == 1 &&
         step.rows() <= knob("THIN", most_thin_rows) && step.a.depth.shape.size() == 1 &&
         step.b.depth.shape.size() == 1 && runs_along_depth(step.a) && runs_along_depth(step.b) &&
         step.columns() * step.depth() >= least_weights &&
         step.columns() >= std::min<int64_t>(step.depth() / 16, 512);
}

bool is_always_thin(const OpenContraction& step) {
  Lengths all = joined(step.epilogue.shape, Lengths{step.a.offset, step.b.offset});
  for (const OpenWindow* window :
       {&step.a.batch, &step.a.free, &step.a.depth, &step.b.batch, &step.b.free, &step.b.depth})
    all = joined(all, window->shape, window->strides);
  return !step.form && all.are_fixed() &&
         is_thin_product(std::get<ContractionStep>(instantiate({.work = step}, {}).work));
}

KernelLaunch thin_product_launch(const ContractionStep& step, const StepContext& context) {
  const ThinTiling tiling = choose_thin_tiling(step, context.hardware);
  int64_t largest =
      std::max(largest_contraction_index(step), (step.columns() + 1024) * round_up(step.depth(), 256));
  ContractionStep::for_each_kernel(
      step, [&](const Kernel& kernel) { largest = std::max(largest, gpu::largest_index(kernel)); });
  KernelWriter out(
      "thin_product",
      knob("KEEP", 0) ? "numbers.cu\"\n#define KEEP\n#include \"thin_product.cu" : "thin_product.cu",
      largest);
  out.declare(
      format("struct Plan {{\n{}static constexpr int row_tiles = {}, column_tiles = {}, rows = {}, across = "
             "{}, deep = {};\n"
             "static constexpr int parts = {}, stages = {}, made_length = {};\nstatic constexpr bool refills "
             "= {};\n}};",
             tiling.format.settings(), tiling.row_tiles, tiling.column_tiles, tiling.rows, tiling.across,
             tiling.deep, tiling.parts, tiling.stages, tiling.made_length(), tiling.steps > tiling.stages));
  out.awaits_by_itself();
  out.keep_resident(2);
  define_work(step, tiling, out);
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
  KernelLaunch launch =
      out.finish(ceil_div(step.columns(), tiling.columns()) * tiling.parts, tiling.threads(), tiling.parts);
  launch.source.shared_bytes = static_cast<unsigned>(tiling.shared_bytes());
  launch.source.leaves_room = knob("CARVE", 1);
  return launch;
}

}  // namespace plait::detail::cuda
