#include "backends/cuda/matmul/thin_weights.hpp"

#include <algorithm>

namespace plait::detail::cuda {

LevelFormat weight_format(const ContractionStep& step) {
  return step.packing ? LevelFormat::of(*step.packing) : LevelFormat{step.dtype};
}

std::string thin_settings(const ContractionStep& step) {
  const LevelFormat levels = weight_format(step);
  return format("{}static constexpr bool has_whole_spans = {};\n", settings_of(levels),
                step.packing || step.depth() % levels.span_depth() == 0);
}

int64_t largest_thin_index(const ContractionStep& step) {
  int64_t largest =
      std::max(largest_contraction_index(step), (step.columns() + 1024) * round_up(step.depth(), 256));
  ContractionStep::for_each_kernel(
      step, [&](const Kernel& kernel) { largest = std::max(largest, gpu::largest_index(kernel)); });
  return largest;
}

std::string thin_lines(int buffer, int64_t offset, const Window& lines, int64_t length, KernelWriter& out) {
  return format("ThinLines{{{}}}", join({out.input(buffer, u16, offset), out.locator(lines),
                                         out.index(lines.size()), out.index(length / half_lanes)}));
}

void define_weights(const ContractionStep& step, KernelWriter& out) {
  const LevelFormat format = weight_format(step);
  const int64_t length = step.packing ? format.line_bytes(step.depth()) / 2 : step.depth();
  out.line("const auto lines = {};",
           thin_lines(step.b.buffer, step.b.offset,
                      step.packing ? Window{{step.columns()}, {length}} : step.b.free, length, out));
  out.line("const ThinWeights<Plan, decltype(lines)> weights = {{lines, {}}};",
           join({out.input(step.packing ? step.b.buffer : -1, u8, 2 * length * step.columns()),
                 out.number(format.common_zero, i32),
                 out.divisor(step.pair_distance != 0 ? step.pair_distance : 8)}));
}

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

void locate_follower(const Window& own, int64_t columns, KernelWriter& out) {
  const auto split = [&](const std::string& position, const Ints& axes, int64_t unit) {
    out.line("at = {};\nvalid &= at >= 0, at = greatest<Index>(at, 0);", position);
    for (const int64_t axis : axes) {
      const int64_t stride = own.strides[axis] / unit;
      out.line("Index c{} = at;", axis);
      out.line("at = {};", stride == 1 ? "0" : format("{}.split(c{})", out.divisor(stride), axis));
      out.line("if (c{0} >= {1}) valid = false, c{0} = 0;", axis, out.index(own.shape[axis]));
    }
    out.line("valid &= at == 0;");
  };
  Ints of_rows, of_columns;
  int64_t last_column = own.offset % columns;
  for (const int64_t axis : own.memory_order()) {
    const bool steps_rows = own.strides[axis] % columns == 0;
    (steps_rows ? of_rows : of_columns).push_back(axis);
    if (!steps_rows) last_column += (own.shape[axis] - 1) * own.strides[axis];
  }
  out.line("Index at;\nbool valid = is_inside;");
  if (last_column >= columns) {
    split("row * lines.count + column - " + out.index(own.offset), own.memory_order(), 1);
  } else {
    // What follows from the column alone is then worked out once for all of a thread's rows.
    split("column - " + out.index(own.offset % columns), of_columns, 1);
    split("row - " + out.index(own.offset / columns), of_rows, columns);
  }
}

}  // namespace plait::detail::cuda
