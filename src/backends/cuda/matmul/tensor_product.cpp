#include "backends/cuda/matmul/tensor_product.hpp"

#include <algorithm>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/cuda/convolution/convolution.hpp"
#include "backends/shared/operands.hpp"

namespace plait::detail::cuda {
namespace {

constexpr int64_t stage_depth = 64;
/// With fewer, a deep product waits for each fetch.
constexpr int64_t least_stages = 3, most_stages = 8;
/// Steps with open lengths keep to the tilings for these.
constexpr int64_t few_rows = 128, many_rows = 8192;

struct TensorTiling {
  int64_t rows = 128;
  int64_t columns = 128;
  int64_t parts = 1;
  int64_t stages = 1;

  int64_t threads() const { return 2 * rows; }
  int64_t blocks(const ContractionStep& step) const {
    return parts * step.batches() * ceil_div(step.rows(), rows) * ceil_div(step.columns(), columns);
  }
  /// Of each part.
  int64_t steps(const ContractionStep& step) const { return ceil_div(step.depth(), parts * stage_depth); }
  int64_t chunks() const { return ceil_div(rows / parts * columns / half_lanes, threads()); }
  int64_t stage_bytes() const { return (rows + columns) * stage_depth * 2; }
  int64_t shared_bytes() const {
    const int64_t results = rows * (columns + 8);
    return parts > 1 ? stages * stage_bytes() + 4 * results : std::max(stages * stage_bytes(), 2 * results);
  }
};

/// In microseconds on an H100, where what limits a processor is how fast it can fetch from the second-level
/// cache.
double estimated_time(const TensorTiling& tiling, const ContractionStep& step, const Hardware& hardware) {
  constexpr double bytes_per_microsecond = 75e3;
  constexpr double results_per_microsecond = 16e3;
  constexpr double block_overhead = 0.15;
  constexpr double cluster_overhead = 1.5;
  const auto fetched = static_cast<double>(tiling.steps(step) * tiling.stage_bytes());
  const int64_t results = tiling.rows * tiling.columns / tiling.parts;
  const auto blocks = static_cast<double>(ceil_div(tiling.blocks(step), hardware.processors));
  return blocks * (block_overhead + fetched / bytes_per_microsecond +
                   static_cast<double>(results) / results_per_microsecond) +
         (tiling.parts > 1 ? cluster_overhead : 0);
}

TensorTiling choose_tensor_tiling(const ContractionStep& step, const Hardware& hardware) {
  // A shallow product only streams memory, which takes more resident blocks than the widest tile allows.
  const int64_t widest = step.depth() <= 2 * stage_depth ? 64 : 128;
  std::vector<TensorTiling> candidates;
  for (const int64_t rows : {64, 128}) {
    for (int64_t columns = 32; columns <= widest; columns *= 2) {
      TensorTiling tiling = {rows, columns};
      do {
        tiling.stages = std::min(tiling.steps(step), least_stages);
        if (tiling.shared_bytes() <= hardware.usable_shared_bytes()) candidates.push_back(tiling);
        tiling.parts *= 2;
      } while (hardware.has_clusters() && tiling.parts <= max_cluster_blocks &&
               tiling.blocks(step) <= hardware.processors && rows == 64);
    }
  }
  TensorTiling tiling = std::ranges::min(
      candidates, {}, [&](const TensorTiling& each) { return estimated_time(each, step, hardware); });
  // The blocks of a processor share its memory, and leave room for one of a kernel that starts early.
  const int64_t resident = std::clamp<int64_t>(ceil_div(tiling.blocks(step), hardware.processors),
                                               hardware.has_early_launch() ? 2 : 1, 4);
  tiling.stages = std::min(tiling.steps(step), most_stages);
  while (tiling.stages > least_stages && resident * tiling.shared_bytes() > hardware.usable_shared_bytes())
    --tiling.stages;
  return tiling;
}

TensorTiling best_for(int64_t rows, const ContractionStep& step, const Hardware& hardware) {
  return choose_tensor_tiling(
      {.a = {.depth = step.a.depth}, .epilogue = {.shape = {step.batches(), rows, step.columns()}}},
      hardware);
}

/// The best tiling for a few rows or the best for many, unless both are far from the best for these.
TensorTiling choose_common_tiling(const ContractionStep& step, const Hardware& hardware) {
  constexpr double most_slowdown = 1.6;
  const auto time_of = [&](const TensorTiling& tiling) { return estimated_time(tiling, step, hardware); };
  const TensorTiling common = std::ranges::min(
      {best_for(few_rows, step, hardware), best_for(many_rows, step, hardware)}, {}, time_of);
  const TensorTiling own = choose_tensor_tiling(step, hardware);
  return time_of(common) <= most_slowdown * time_of(own) ? common : own;
}

std::string lines(const ContractionStep::Factor& factor, DType dtype, KernelWriter& out) {
  return format("Lines{{{}}}",
                join({out.input(factor.buffer, dtype, factor.offset), out.locator(factor.batch),
                      out.locator(factor.free), out.locator(factor.depth)},
                     ",\n"));
}

void write_epilogue(const ContractionStep& step, const TensorTiling& tiling, const StepContext& context,
                    KernelWriter& out) {
  InstructionWriter writer(out, {&step.epilogue, 1}, context);
  out.line("Pack<{}, 8> products[{}];", step.dtype, tiling.chunks());
  out.line("const Index c0 = work.batch(), c2 = least(work.column(), shape.columns - 8);");
  Tile tile = {
      tiling.chunks(), half_lanes,
      "const bool valid = work.has(chunk); const Index c1 = least(work.row(chunk), shape.rows - 1);"};
  // Where the registers allow, the epilogue's operands arrive during the product.
  const std::string multiply = "work.multiply(products);";
  if (tile.chunks * std::max<int64_t>(loaded_registers(step.epilogue), 1) <= 16) {
    tile.after_loads = multiply;
  } else {
    out.line("{}", multiply);
  }
  writer.write_tile(split_into_phases(step.epilogue, false).front().element_instructions, tile);
}

}  // namespace

int64_t loaded_registers(const Kernel& epilogue) {
  int64_t bytes = 0;
  for (const Instruction& instruction : epilogue.instructions) {
    if (instruction.kind == Instruction::Kind::load && epilogue.accesses[instruction.access].strides[1] != 0)
      bytes += half_lanes * bytes_in(instruction.dtype);
  }
  return bytes / 4;
}

bool is_tensor_product(const ContractionStep& step) {
  if (step.form) return runs_by(step, Method::product);
  return is_half(step.dtype) && step.columns() % half_lanes == 0 && runs_along_depth(step.a, half_lanes) &&
         runs_along_depth(step.b, half_lanes);
}

double tensor_product_microseconds(const ContractionStep& step, const StepContext& context) {
  return estimated_time(best_for(context.is_open ? few_rows : step.rows(), step, context.hardware), step,
                        context.hardware);
}

KernelLaunch tensor_product_launch(const ContractionStep& step, const StepContext& context) {
  const TensorTiling tiling =
      (context.is_open && !step.form ? choose_common_tiling : choose_tensor_tiling)(step, context.hardware);
  KernelWriter out(step.form ? "convolution" : "tensor_product", "tensor_product.cu",
                   largest_contraction_index(step));
  out.declare(format(
      "struct Plan {{\nusing T = {};\nstatic constexpr int rows = {}, columns = {}, parts = {}, stages = "
      "{};\n"
      "static constexpr bool warpgroups = {}, refills = {}, b_is_settled = {};\n}};",
      step.dtype, tiling.rows, tiling.columns, tiling.parts, tiling.stages, context.hardware.has_warpgroups(),
      tiling.steps(step) > tiling.stages, context.is_settled(step.b.buffer)));
  out.awaits_by_itself();
  out.keep_resident(tiling.columns < 128 ? 3 : 2);
  if (step.form) {
    out.line("const auto a = {};", patches(Convolution::of(*step.form), step.a.buffer, step.dtype, out));
    const Window filters = Window::dense({step.columns(), step.depth()});
    out.line("const auto b = {};",
             lines({step.b.buffer, 0, {{1}, {0}}, filters.axes(0, 1), filters.axes(1, 2)}, step.dtype, out));
  } else {
    out.line("const auto a = {};", lines(step.a, step.dtype, out));
    out.line("const auto b = {};", lines(step.b, step.dtype, out));
  }
  out.line("const ProductShape shape = {{{}}};",
           join({out.index(step.rows()), out.index(step.columns()), out.index(step.depth()),
                 out.index(tiling.steps(step) * stage_depth), out.divisor(ceil_div(step.rows(), tiling.rows)),
                 out.divisor(ceil_div(step.columns(), tiling.columns))}));
  out.line("const TensorProduct<Plan, decltype(a), decltype(b)> work(a, b, shape);");
  write_epilogue(step, tiling, context, out);
  KernelLaunch launch = out.finish(tiling.blocks(step), tiling.threads(), tiling.parts);
  launch.source.shared_bytes = static_cast<unsigned>(tiling.shared_bytes());
  return launch;
}

}  // namespace plait::detail::cuda
