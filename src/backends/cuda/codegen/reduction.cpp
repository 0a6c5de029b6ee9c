#include <algorithm>
#include <numeric>

#include "backends/cuda/codegen/instructions.hpp"

namespace plait::detail::cuda {
namespace {

/// Leaves each thread 128 registers.
constexpr int64_t max_block_threads = 512;
constexpr int64_t min_block_threads = 128;
/// The elements of a row that a thread prefers to hold, and the most that it can.
constexpr int64_t preferred_elements = 8;
constexpr int64_t max_resident_elements = 32;
constexpr int64_t longest_warp_row = 24 * int64_t{warp_size};
constexpr int64_t longest_block_row = max_block_threads * max_resident_elements;
/// About four for each processor of a large GPU.
constexpr int64_t blocks_to_fill = 512;
/// The neighbouring columns that a block takes when there is work enough.
constexpr int64_t block_columns = 128;

/// How a block's threads share its rows.
struct RowLayout {
  int64_t threads_per_row = 1;
  int64_t rows_per_block = 1;
  /// The blocks that share a row, each with `threads_per_row`.
  int64_t cluster = 1;
  Tile tile;
  /// Whether a thread's lanes are neighbouring rows. Each of `rows_per_block` then stands for that many.
  bool spans_rows = false;
  /// Whether one tile for each thread covers a row, so that values stay in registers between passes.
  bool is_resident = true;
  /// Whether it is too small to hide latency, so that all loads should start as soon as they can.
  bool loads_ahead = false;

  int64_t threads() const { return threads_per_row * rows_per_block; }
  int64_t member_step() const { return spans_rows ? 1 : tile.lanes; }
  int64_t slot_step() const { return spans_rows ? tile.lanes : 1; }
  int64_t chunk_step() const { return cluster * threads_per_row * member_step(); }

  void cover(int64_t extent) {
    tile.chunks = ceil_div(extent, chunk_step());
    is_resident = tile.chunks * tile.lanes <= max_resident_elements;
    if (!is_resident) tile.chunks = max_resident_elements / 2 / tile.lanes;
    loads_ahead &= is_resident;
  }
};

bool fits_cluster(int64_t extent, const Hardware& hardware) {
  return hardware.has_clusters() && extent <= max_cluster_blocks * longest_block_row;
}

RowLayout column_layout(const Kernel& kernel, const Hardware& hardware) {
  RowLayout layout = {.spans_rows = true};
  const int64_t lanes = std::gcd(preferred_lanes(kernel), kernel.shape[lane_axis(kernel)]);
  const int64_t vectors = kernel.rows() / lanes, members = power_of_two_above(ceil_div(kernel.extent(), 4));
  int64_t slots = std::min({power_of_two_above(vectors), block_columns / lanes, int64_t{warp_size}});
  const auto fills_device = [&] { return ceil_div(vectors, slots) >= hardware.processors; };
  // Narrower blocks reach more processors, down to a sector of memory.
  while (!fills_device() && slots * lanes > 8 && slots * members > max_block_threads / 2) slots /= 2;
  layout.tile.lanes = lanes;
  layout.threads_per_row = std::min(members, max_block_threads / (fills_device() ? 2 : 1) / slots);
  layout.rows_per_block = std::max(slots, min_block_threads / layout.threads_per_row);
  layout.cover(kernel.extent());
  const auto count_of = [&](Instruction::Kind kind) {
    return std::ranges::count_if(kernel.instructions, [&](const Instruction& instruction) {
      return instruction.kind == kind && !instruction.per_row;
    });
  };
  // Only a plain sum has the registers for eight vectors on their way.
  const bool is_plain = count_of(Instruction::Kind::store) == 0 && count_of(Instruction::Kind::compute) <= 1;
  if (!layout.is_resident && count_of(Instruction::Kind::load) == 1)
    layout.tile.chunks = std::max<int64_t>(layout.tile.chunks, lanes == half_lanes && is_plain ? 8 : 4);
  return layout;
}

RowLayout row_layout(const Kernel& kernel, const StepContext& context) {
  const Hardware& hardware = context.hardware;
  RowLayout layout;
  layout.tile.lanes = std::gcd(preferred_lanes(kernel), kernel.shape.back());

  // A small kernel waits for latency, which more threads shorten as long as they all run at once.
  const int64_t size = kernel.rows() * kernel.extent();
  // One kernel serves any number of rows that fit a warp.
  const bool serves_all =
      context.is_open && layout.tile.lanes == half_lanes && kernel.extent() <= longest_warp_row;
  const bool fills_device =
      serves_all ||
      size >= (context.is_open ? layout.tile.lanes * 512 : preferred_elements * 1024) * hardware.processors;
  const int64_t elements =
      fills_device ? std::max(preferred_elements, 2 * layout.tile.lanes)
                   : std::max(layout.tile.lanes,
                              std::min(preferred_elements,
                                       power_of_two_above(ceil_div(size, hardware.processors * 512))));
  layout.threads_per_row =
      std::min(power_of_two_above(ceil_div(kernel.extent(), elements)), max_block_threads);
  // A row that nearly fits one warp is better off without barriers.
  if (fills_device && layout.threads_per_row == 2 * int64_t{warp_size} && kernel.extent() <= longest_warp_row)
    layout.threads_per_row = warp_size;
  layout.rows_per_block = std::max<int64_t>(min_block_threads / layout.threads_per_row, 1);
  // Rows enough to fill the GPU are better read again from its cache than wait for each other's blocks.
  if (kernel.extent() > longest_block_row && fits_cluster(kernel.extent(), hardware) &&
      kernel.rows() < 2 * int64_t{hardware.processors})
    layout.cluster = std::min(ceil_div(kernel.extent(), longest_block_row / 2), max_cluster_blocks);
  layout.loads_ahead = serves_all || !fills_device;
  layout.cover(kernel.extent());
  return layout;
}

/// Keeps each value that a later pass reads.
void keep_values(const Kernel& kernel, const std::vector<Phase>& phases, const RowLayout& layout,
                 InstructionWriter& writer) {
  for (int index = 0; layout.spans_rows && index < std::ssize(kernel.instructions); ++index) {
    const Instruction& instruction = kernel.instructions[index];
    if (instruction.per_row && instruction.kind != Instruction::Kind::store) writer.keep(index, layout.tile);
  }
  for (const Phase& phase : phases) {
    for (const int user : phase.element_instructions) {
      for (const int operand : kernel.instructions[user].operands) {
        if (operand >= 0 && !kernel.instructions[operand].per_row &&
            !contains(phase.element_instructions, operand)) {
          writer.keep(operand, layout.tile);
        }
      }
    }
  }
}

void write_fold(int index, const Instruction& reduction, const RowLayout& layout, KernelWriter& out) {
  if (layout.spans_rows) {
    out.line("fold_lanes<{}, {}>(kept{}[0], fold::{}{{}});", layout.rows_per_block, layout.threads_per_row,
             index, reduction.op);
    return out.line("UNROLL for (auto& sum : kept{}[0]) sum = rounded<{}>(sum);", index,
                    stored_type(reduction.dtype));
  }
  out.line("v{0} = fold_threads<1, {1}, {2}>(v{0}, fold::{3}{{}});", index, layout.threads_per_row,
           layout.threads(), reduction.op);
  if (layout.cluster > 1)
    out.line("v{0} = fold_cluster<{1}>(v{0}, fold::{2}{{}});", index, layout.cluster, reduction.op);
  out.line("v{0} = rounded<{1}>(v{0});", index, stored_type(reduction.dtype));
}

void write_pass(const Kernel& kernel, const RowLayout& layout, const std::vector<int>& instructions,
                InstructionWriter& writer, KernelWriter& out) {
  std::vector<int> reductions;
  std::ranges::copy_if(instructions, std::back_inserter(reductions), [&](int index) {
    return kernel.instructions[index].kind == Instruction::Kind::reduce;
  });
  for (const int index : reductions) {
    const Instruction& reduction = kernel.instructions[index];
    out.line(layout.spans_rows ? "UNROLL for (auto& sum : kept{}[0]) sum = {};" : "auto v{} = {};", index,
             out.number(reduction_identity(reduction.op, reduction.dtype), reduction.dtype));
  }
  if (!layout.is_resident)
    out.line("for (Index start = 0; start < extent; start += {})", layout.chunk_step() * layout.tile.chunks);
  out.line("{{");
  writer.write_tile(instructions, layout.tile);
  out.line("}}");
  for (const int index : reductions) write_fold(index, kernel.instructions[index], layout, out);
}

/// It awaits the earlier kernels, and expects a thread's `row`, and which `member` of it the thread is.
void write_rows(
    const Kernel& kernel, RowLayout layout, const StepContext& context, KernelWriter& out,
    const std::function<void(InstructionWriter&)>& adapt = [](InstructionWriter&) {}) {
  // A failed check of an earlier kernel must be seen.
  const bool awaits_first = !layout.loads_ahead || !context.guarded_buffers.empty();
  if (awaits_first) out.line("await_earlier_kernels();");
  InstructionWriter writer(out, {&kernel, 1}, context);
  adapt(writer);
  out.line("const Index extent = {}, start = 0;", out.index(kernel.extent()));
  // Threads past the last row repeat the first, since they must reach the same barriers and pass its checks.
  out.line("const bool has_row = row < {};", out.index(kernel.rows()));
  const std::span<const int64_t> shape = kernel.shape;
  out.line("{}", out.unravel("has_row ? row : 0", shape.first(kernel.kept_rank())));
  layout.tile.locate = format(
      "const Index next = start + chunk * {} + member * {}; const bool is_inside = next < extent;"
      "const bool valid = has_row && is_inside; {}",
      layout.chunk_step(), layout.member_step(),
      out.unravel("is_inside ? next : 0", shape.last(kernel.reduced_rank), kernel.kept_rank()));

  const std::vector<Phase> phases = split_into_phases(kernel, !layout.is_resident);
  for (const bool settled : {true, false}) {
    for (const Phase& phase : phases) {
      if (layout.loads_ahead) writer.load_ahead(phase.element_instructions, layout.tile, settled);
    }
    if (settled && !awaits_first) out.line("await_earlier_kernels();");
  }
  keep_values(kernel, phases, layout, writer);
  for (const Phase& phase : phases) {
    if (!layout.spans_rows) {
      writer.write_once(phase.row_instructions, "has_row && member == 0");
    } else if (!phase.row_instructions.empty()) {
      writer.write_tile(phase.row_instructions,
                        {1, layout.tile.lanes, "const bool valid = has_row && member == 0;"});
    }
    if (!phase.element_instructions.empty())
      write_pass(kernel, layout, phase.element_instructions, writer, out);
  }
}

}  // namespace

KernelLaunch reduction_launch(const Kernel& kernel, const StepContext& context) {
  const RowLayout layout =
      kernel.columns_are_contiguous ? column_layout(kernel, context.hardware) : row_layout(kernel, context);
  KernelWriter out(layout.spans_rows ? "columns" : "rows", "prelude.cu", largest_index(kernel));
  out.awaits_by_itself();
  // Long sums of 16-bit columns need the threads more than the registers to keep the memory busy.
  if (layout.spans_rows && !layout.is_resident && layout.tile.lanes == half_lanes)
    out.keep_resident(2 * max_block_threads / layout.threads());
  if (layout.loads_ahead) out.line("let_next_kernel_start();");
  // Neighbouring threads must touch neighbouring memory: columns, or else the vectors of one row.
  if (layout.spans_rows) {
    out.line("const int slot = threadIdx.x % {0}, member = threadIdx.x / {0};", layout.rows_per_block);
  } else {
    out.line("const int slot = threadIdx.x / {0}, member = blockIdx.x % {1} * {0} + threadIdx.x % {0};",
             layout.threads_per_row, layout.cluster);
  }
  out.line("const Index row = (Index(blockIdx.x / {}) * {} + slot) * {};", layout.cluster,
           layout.rows_per_block, layout.slot_step());
  write_rows(kernel, layout, context, out);
  return out.finish(ceil_div(kernel.rows(), layout.rows_per_block * layout.slot_step()) * layout.cluster,
                    layout.threads(), layout.cluster);
}

void write_prologue(Kernel kernel, int buffer, const std::string& array, int64_t threads,
                    const StepContext& context, KernelWriter& out) {
  if (kernel.reduced_rank == 0) {
    kernel.reduced_rank = static_cast<int>(kernel.shape.size());
    kernel.shape.insert(kernel.shape.begin(), 1);
    for (KernelAccess& access : kernel.accesses) access.strides.insert(access.strides.begin(), 0);
  }
  RowLayout layout = {.threads_per_row = threads, .loads_ahead = true};
  layout.tile.lanes = std::min(std::gcd(preferred_lanes(kernel), kernel.shape.back()),
                               power_of_two_above(ceil_div(kernel.extent(), threads)));
  layout.cover(kernel.extent());
  out.line("{{\nconst Index row = 0, member = threadIdx.x;");
  write_rows(kernel, layout, {.hardware = context.hardware, .buffers = context.buffers}, out,
             [&](InstructionWriter& writer) { writer.localize(buffer, array); });
  out.line("}}");
}

int64_t reduction_parts(int64_t rows, int64_t extent, bool columns_are_contiguous, const Hardware& hardware) {
  // A second launch costs as much as several passes of a block over this much.
  constexpr int64_t block_pass = max_block_threads * max_resident_elements / 2;
  if (!columns_are_contiguous) {
    if (extent <= 4 * block_pass || fits_cluster(extent, hardware)) return 1;
    return std::clamp<int64_t>(blocks_to_fill / rows, 1, extent / block_pass);
  }
  const int64_t blocks = ceil_div(rows, block_columns), columns = std::min(rows, block_columns);
  const bool is_brief = extent <= 4 * block_pass / std::min<int64_t>(rows, 8) && rows <= (4 << 20) / extent;
  if (is_brief || 2 * blocks >= blocks_to_fill) return 1;
  return std::min(blocks_to_fill / blocks, std::max<int64_t>(extent / (block_pass / columns), 1));
}

}  // namespace plait::detail::cuda
