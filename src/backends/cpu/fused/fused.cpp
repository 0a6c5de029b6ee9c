// Cuts fused kernels into tiles, and tiles into tasks for threads.
#include "backends/cpu/fused/tile_program.hpp"
#include "backends/cpu/support/machine.hpp"

namespace plait::detail::cpu {
namespace {

/// A tile's temporaries, with what is loaded, should stay in the first-level cache beside what is prefetched.
int64_t tile_bytes() { return l1_bytes() * 2 / 3; }
/// A row up to this size is kept whole between passes. The second-level cache is cheaper than recomputing.
int64_t longest_kept_row_bytes() { return l2_bytes() * 3 / 4; }
/// A result this large would be gone from the caches before anything read it, so it is not read in to be
/// overwritten.
constexpr int64_t smallest_streamed_bytes = 24 << 20;
/// The vector machine works on multiples of these.
constexpr int64_t column_multiple = 128;
constexpr int64_t row_multiple = 8;

/// Any rank that coalescing can leave.
using Position = std::array<int64_t, max_rank + 2>;

int64_t round_down(int64_t count, int64_t multiple) {
  return count < multiple ? std::max<int64_t>(count, 1) : count / multiple * multiple;
}

/// For a kernel that reduces nothing: an axis other than the last that some access runs along.
int transposed_axis(const Kernel& kernel) {
  for (const KernelAccess& access : kernel.accesses) {
    const auto unit = std::ranges::find(access.strides, 1);
    if (access.buffer >= 0 && std::abs(access.strides.back()) > 1 && unit != access.strides.end())
      return static_cast<int>(unit - access.strides.begin());
  }
  return -1;
}

/// The axes that tiles lie along, and what those allow.
struct TileAxes {
  Tiling tiling;
  int64_t widest;
  bool is_transposing;
};

TileAxes choose_axes(const Kernel& kernel) {
  const int last = static_cast<int>(kernel.shape.size()) - 1;
  const int last_kept = kernel.kept_rank() - 1;
  Tiling tiling{.row_axis = last - 1, .column_axis = last, .shape = {2, 2}};
  int64_t widest = std::numeric_limits<int64_t>::max();
  bool is_transposing = false;
  if (kernel.columns_are_contiguous) {
    tiling.row_axis = last;
    tiling.column_axis = last_kept;
    widest = 4 * column_multiple;
  } else if (kernel.reduced_rank > 0) {
    tiling.row_axis = last_kept;
  } else if (const int axis = transposed_axis(kernel); axis >= 0) {
    tiling.row_axis = axis;
    widest = std::max<int64_t>(2048 / kernel.shape[axis] / 64, 1) * 64;
    is_transposing = true;
  } else if (last >= 2 && kernel.shape[last - 1] * kernel.shape[last] < 128) {
    // So small a tile would be all overhead.
    tiling.row_axis = static_cast<int>(std::max_element(kernel.shape.begin(), kernel.shape.end() - 1) -
                                       kernel.shape.begin());
  }
  return {tiling, widest, is_transposing};
}

/// It depends on shapes alone, because it decides the order of sums. `smallest` has tiles along `axes`.
Tiling choose_tile(const Kernel& kernel, const TileAxes& axes, const TileProgram& smallest, int64_t longest) {
  auto [tiling, widest, is_transposing] = axes;
  const auto element_bytes = static_cast<int64_t>(smallest.bytes_per_element() + 2 * sizeof(float));
  const int64_t capacity = std::max(tile_bytes() / element_bytes, column_multiple);
  const int64_t columns = kernel.shape.size() == 1 ? longest : kernel.shape[tiling.column_axis];
  const int64_t rows = tiling.row_axis < 0 ? 1 : kernel.shape[tiling.row_axis];
  const bool keeps_row = kernel.reduced_rank == 1 && !kernel.columns_are_contiguous &&
                         columns * element_bytes <= longest_kept_row_bytes();
  widest = std::min(widest, capacity);
  tiling.shape.columns = keeps_row || columns <= widest ? columns : round_down(widest, column_multiple);
  // The end of a row that is no multiple of the accumulator goes faster when several rows do it together.
  int64_t least_rows =
      tiling.shape.columns % column_multiple != 0 && tiling.shape.columns <= capacity / 2 ? row_multiple : 1;
  if (is_transposing) least_rows = 32;  // Two cache lines of each column.
  tiling.shape.rows =
      std::min(rows, std::max(round_down(capacity / tiling.shape.columns, row_multiple), least_rows));
  tiling.recomputes =
      kernel.extent() > (kernel.columns_are_contiguous ? tiling.shape.rows : tiling.shape.columns);
  return tiling;
}

Tiling choose_tiling(const FusedStep& step, const TileAxes& axes, const TileProgram& smallest) {
  const Kernel& first = step.kernels[0];
  Tiling tiling =
      choose_tile(first, axes, smallest, std::ranges::max(step.kernels, {}, &Kernel::rows).rows());
  int64_t bytes = 0;  // Of one operand.
  for (const Kernel& kernel : step.kernels) bytes += kernel.rows() * kernel.extent() * int64_t{sizeof(float)};
  // Far enough ahead to cover the latency of memory, and in a kernel of several passes to reach the next
  // tile.
  const int64_t tile =
      first.reduced_rank > 0 && !tiling.recomputes ? tiling.shape.rows * tiling.shape.columns : 0;
  // The hardware keeps up with one light pass as far as the last cache.
  const bool is_light = first.reduced_rank == 0 && first.instructions.size() <= 4;
  if (bytes > (is_light ? 12 : 3) * l2_bytes()) tiling.prefetch_distance = std::max<int64_t>(tile, 1024);
  // Several passes store in bursts, which makes reading the lines in dearer.
  tiling.streams = bytes >= smallest_streamed_bytes / (first.reduced_rank > 0 ? 2 : 1);
  return tiling;
}

class FusedTask final : public Task {
 public:
  FusedTask(const FusedStep& step, const TileAxes& axes, int threads)
      : kernels_(step.kernels),
        smallest_(TileProgram::of(kernels_[0], axes.tiling)),
        tiling_(choose_tiling(step, axes, *smallest_)),
        program_(TileProgram::of(kernels_[0], tiling_)) {
    double elements = 0;
    first_tiles_ = {0};
    for (const Kernel& kernel : kernels_) {
      elements += static_cast<double>(kernel.rows() * kernel.extent());
      int64_t tiles = 1;
      for (int axis = 0; axis < kernel.kept_rank(); ++axis)
        tiles *= ceil_div(kernel.shape[axis], step_along(axis));
      first_tiles_.push_back(first_tiles_.back() + tiles);
    }
    choose_threads(threads, elements * program_->cost());
    // Several tasks a thread even out a slow core; more would only cut streams short.
    tasks_ = std::min<int64_t>(first_tiles_.back(), this->threads() == 1 ? 1 : int64_t{this->threads()} * 16);
    reserve_for_each_thread(program_->scratch_bytes());
  }

  void run(const Frame& frame) const override {
    parallel_for(frame, threads(), tasks_, [&](int64_t task, int thread) {
      Slots slots;
      program_->prepare(slots, thread_scratch(frame, thread));
      int64_t tile = first_tiles_.back() * task / tasks_;
      const int64_t end = first_tiles_.back() * (task + 1) / tasks_;
      for (auto i = std::ranges::upper_bound(first_tiles_, tile) - first_tiles_.begin() - 1; tile < end;
           ++i) {
        const int64_t count = std::min(end, first_tiles_[i + 1]) - tile;
        run_tiles(kernels_[i], tile - first_tiles_[i], count, slots, frame);
        tile += count;
      }
      if (tiling_.streams) finish_streams();
    });
  }

 private:
  int64_t step_along(int axis) const {
    return axis == tiling_.column_axis ? tiling_.shape.columns
           : axis == tiling_.row_axis  ? tiling_.shape.rows
                                       : 1;
  }

  /// Moves to the next tile along the axes from `first` up to `last`. False when it wraps around.
  bool advance(const Kernel& kernel, Position& position, int first, int last) const {
    for (int axis = last - 1; axis >= first; --axis) {
      position[axis] += step_along(axis);
      if (position[axis] < kernel.shape[axis]) return true;
      position[axis] = 0;
    }
    return false;
  }

  TileShape shape_at(const Kernel& kernel, const Position& position) const {
    const auto left = [&](int axis) {
      return axis < 0 ? 1 : std::min(step_along(axis), kernel.shape[axis] - position[axis]);
    };
    return {left(tiling_.row_axis), left(tiling_.column_axis)};
  }

  void run_tiles(const Kernel& kernel, int64_t first, int64_t count, Slots& slots, const Frame& frame) const {
    const int kept_rank = kernel.kept_rank();
    const int rank = static_cast<int>(kernel.shape.size());
    Position position = {};
    for (int axis = kept_rank - 1; axis >= 0 && first != 0; --axis) {
      const int64_t tiles = ceil_div(kernel.shape[axis], step_along(axis));
      position[axis] = first % tiles * step_along(axis);
      first /= tiles;
    }
    const auto aim = [&] { program_->aim(slots, kernel, frame, std::span(position).first(rank)); };
    for (; count > 0; --count, advance(kernel, position, 0, kept_rank)) {
      frame.check_cancelled();
      aim();
      const TileShape shape = shape_at(kernel, position);
      for (int phase = 0; phase < program_->phase_count(); ++phase) {
        program_->run_rows(phase, slots, kernel.columns_are_contiguous ? shape.columns : shape.rows, frame);
        if (!program_->has_element_work(phase)) continue;
        program_->run_elements(phase, slots, shape, frame);
        if (!tiling_.recomputes) continue;
        while (advance(kernel, position, kept_rank, rank)) {
          frame.check_cancelled();
          aim();
          program_->run_elements(phase, slots, shape_at(kernel, position), frame);
        }
        aim();
      }
    }
  }

  const std::vector<Kernel>& kernels_;
  /// Kept for the next instance to find.
  std::shared_ptr<const TileProgram> smallest_;
  Tiling tiling_;
  std::shared_ptr<const TileProgram> program_;
  /// For each kernel, how many tiles of the kept axes come before it; then the total.
  std::vector<int64_t> first_tiles_;
  int64_t tasks_ = 1;
};

}  // namespace

std::unique_ptr<Task> make_fused_task(const FusedStep& step, int threads) {
  return std::make_unique<FusedTask>(step, choose_axes(step.kernels[0]), threads);
}

}  // namespace plait::detail::cpu
