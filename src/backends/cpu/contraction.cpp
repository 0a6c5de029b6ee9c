// Cuts a matrix product into blocks that fit the caches, and runs its epilogue on each while it is warm.
#include "backends/cpu/gemm.hpp"
#include "backends/cpu/machine.hpp"
#include "backends/cpu/tile_program.hpp"

namespace plait::detail::cpu {
namespace {

/// Rows multiplied between two runs of the epilogue: whole strips, and whole vectors when they are packed.
constexpr int64_t band_rows = 48;
/// With several blocks of depth, the sums of this many rows wait in the second-level cache.
constexpr int64_t most_waiting_rows = 8 * band_rows;

constexpr std::size_t most_fetched = 3;

/// The size of equal blocks, each a multiple of `unit`, that cut `length` into at most `count`.
int64_t block_size(int64_t length, int64_t count, int64_t unit) {
  return round_up(ceil_div(length, count), unit);
}

class ContractionTask final : public Task {
 public:
  ContractionTask(const ContractionStep& step, int threads)
      : step_(step), a_rows_(offsets_of(step.a.free)), a_depth_(offsets_of(step.a.depth)) {
    const auto work = static_cast<double>(step.batches() * std::max<int64_t>(step.rows(), 4) *
                                          round_up(step.columns(), gemm_.lanes));
    choose_threads(threads, work * static_cast<double>(step.depth() + 8) / (2 * gemm_.lanes));
    choose_packing();
    choose_blocks();
    if (packs_b_) {
      b_depth_ = offsets_of(step.b.depth);
      b_columns_ = offsets_of(step.b.free);
      b_scratch_ = reserve_for_each_thread(depth_block_ * column_block_ * sizeof(float));
    }
    if (packs_a_) {
      band_rows_ = sequence(0, band_rows);
      band_depth_ = offsets_of({{depth_block_}, {band_rows}});
      a_scratch_ = reserve_for_each_thread(depth_block_ * band_rows * sizeof(float));
    }
    const Kernel& epilogue = step.epilogue;
    const Instruction& last = epilogue.instructions.back();
    const bool only_stores =
        epilogue.instructions.size() == 2 && epilogue.accesses[last.access].strides[2] == 1;
    if (only_stores && step.columns() % gemm_.lanes == 0) return;
    // Rows that are a multiple of the cache's way size apart would evict each other.
    sum_stride_ = column_block_ + (column_block_ % 256 == 0 ? 16 : 0);
    sum_scratch_ =
        reserve_for_each_thread((is_one_pass() ? band_rows : row_block_) * sum_stride_ * sizeof(float));
    epilogue_.emplace(epilogue, Tiling{.row_axis = 1,
                                       .column_axis = 2,
                                       .shape = {band_rows, column_block_},
                                       .product_stride = sum_stride_});
    epilogue_scratch_ = reserve_for_each_thread(epilogue_->scratch_bytes());
    for (const Instruction& instruction : epilogue.instructions) {
      if (instruction.access < 0 || instruction.dtype != f32 || fetched_.size() == most_fetched) continue;
      const Strides& strides = epilogue.accesses[instruction.access].strides;
      if (strides[1] != 0 && strides[2] == 1) fetched_.push_back(instruction.access);
    }
  }

  void run(const Frame& frame) const override {
    const int64_t row_blocks = ceil_div(step_.rows(), row_block_);
    const int64_t column_blocks = ceil_div(step_.columns(), column_block_);
    const int64_t blocks = row_blocks * column_blocks;
    parallel_for(threads(), step_.batches() * blocks, [&](int64_t task, int thread) {
      const int64_t block = task % blocks;
      const int64_t row = shares_rows_ ? block / column_blocks : block % row_blocks;
      const int64_t column = shares_rows_ ? block % column_blocks : block / row_blocks;
      run_block(frame, thread, task / blocks, row * row_block_, column * column_block_);
    });
  }

 private:
  bool is_one_pass() const { return depth_block_ >= step_.depth(); }

  void choose_packing() {
    const ContractionStep::Factor& b = step_.b;
    // Rows of `b` that lie far apart are worth gathering only when several strips will read them.
    const bool is_readable =
        b.free.is_contiguous() && b.depth.shape.size() == 1 && step_.columns() % gemm_.lanes == 0;
    packs_b_ = step_.packed_width == 0 && !(is_readable && (step_.rows() <= 2 * int64_t{strip_rows} ||
                                                            b.depth.strides[0] <= gemm_.panel_width));
    // A transposed `a` costs a cache line for each step of depth, and long strides crowd them into few sets.
    packs_a_ = step_.a.free.strides.back() == 1 && std::abs(step_.a.depth.strides.back()) >= 128 &&
               step_.columns() > gemm_.panel_width;
  }

  void choose_blocks() {
    const int64_t rows = step_.rows(), columns = step_.columns(), width = gemm_.panel_width;
    const int64_t room = l2_bytes() / 2 / int64_t{sizeof(float)};  // For a block of `b`.
    const int64_t deepest = packs_a_ ? 256 : std::min<int64_t>(1024, room / (2 * width));
    depth_block_ =
        std::min(step_.depth(), block_size(step_.depth(), ceil_div(step_.depth(), deepest), gemm_.lanes));
    const int64_t widest = std::clamp(room / depth_block_ / width * width, width, int64_t{256});
    int64_t column_blocks = ceil_div(columns, widest);
    int64_t row_blocks = is_one_pass() ? 1 : ceil_div(rows, most_waiting_rows);
    // A thread that keeps its rows from step to step finds them in its own cache. It must then read all of
    // `b`, which is hidden behind the arithmetic of a few strips.
    shares_rows_ =
        !packs_b_ && step_.batches() == 1 && rows >= 5 * int64_t{strip_rows} * threads();
    if (shares_rows_) row_blocks = round_up(row_blocks, threads());
    // Cut further until the threads share evenly. Each cut of the rows reads `b` again, and each of the
    // columns `a`.
    while (true) {
      row_block_ =
          block_size(rows, row_blocks, shares_rows_ && rows < row_blocks * 4 * band_rows ? 1 : strip_rows);
      column_block_ = block_size(columns, column_blocks, width);
      const int64_t tasks = step_.batches() * ceil_div(rows, row_block_) * ceil_div(columns, column_block_);
      const bool can_cut_columns = column_block_ > width;
      // Large blocks are cut further where that repeats no packing, so that a slow core can hand work to a
      // fast one.
      const bool is_coarse = threads() > 1 && !packs_b_ && row_block_ > 4 * band_rows &&
                             row_block_ * column_block_ * step_.depth() > (8 << 20);
      const bool is_even = !is_coarse && (tasks % threads() == 0 || tasks >= 6 * int64_t{threads()});
      if (is_even || (row_block_ <= strip_rows && !can_cut_columns)) return;
      const bool prefers_columns =
          row_block_ <= strip_rows || (packs_b_ ? 4 : 1) * column_block_ >= row_block_;
      if (shares_rows_ && is_coarse) {
        row_blocks += threads();
        continue;
      }
      ++(can_cut_columns && prefers_columns ? column_blocks : row_blocks);
    }
  }

  void run_block(const Frame& frame, int thread, int64_t batch, int64_t first_row,
                 int64_t first_column) const {
    const auto start_of = [&](const ContractionStep::Factor& factor) {
      return reinterpret_cast<const float*>(frame.addresses[factor.buffer]) + factor.offset +
             factor.batch.position(batch);
    };
    const float* a = start_of(step_.a);
    const float* b = start_of(step_.b);
    const int64_t depth = step_.depth(), width = gemm_.panel_width;
    const int64_t end_row = std::min(first_row + row_block_, step_.rows());
    Slots slots;
    if (epilogue_) epilogue_->prepare(slots, thread_scratch(frame, thread, epilogue_scratch_));

    BlockProduct product{.columns = std::min(column_block_, step_.columns() - first_column)};
    for (int64_t k = 0; k < depth; k += depth_block_) {
      product.depth = std::min(depth_block_, depth - k);
      product.accumulates = k != 0;
      if (packs_b_) {
        auto* panels = thread_scratch<float>(frame, thread, b_scratch_);
        gemm_.pack({b, &b_depth_[k], &b_columns_[first_column]}, product.depth, product.columns, width,
                   panels);
        product.b = panels;
        product.b_depth_stride = width;
        product.b_panel_stride = product.depth * width;
      } else {
        product.b_depth_stride = step_.b.depth.strides[0];
        product.b_panel_stride = step_.packed_width != 0 ? depth * width : width;
        product.b = b + first_column / width * product.b_panel_stride + k * product.b_depth_stride;
      }

      if (step_.packed_width != 0) {
        const int64_t next_column =
            first_column + column_block_ < step_.columns() ? first_column + column_block_ : 0;
        product.next_panel =
            k + product.depth < depth ? product.b + product.depth * width : b + next_column * depth;
      }

      const int64_t band =
          block_size(end_row - first_row, ceil_div(end_row - first_row, band_rows), strip_rows);
      for (int64_t row = first_row; row < end_row; row += band) {
        product.rows = std::min(band, end_row - row);
        product.a = {a, &a_rows_[row], &a_depth_[k]};
        if (packs_a_) {
          auto* band = thread_scratch<float>(frame, thread, a_scratch_);
          gemm_.pack({a, &a_depth_[k], &a_rows_[row]}, product.depth, product.rows, band_rows, band);
          product.a = {band, band_rows_.data(), band_depth_.data()};
        }
        if (!epilogue_) {
          const KernelAccess& result = step_.epilogue.accesses[0];
          product.c_stride = result.strides[1];
          product.c = reinterpret_cast<float*>(frame.addresses[result.buffer]) + result.offset +
                      batch * result.strides[0] + row * product.c_stride + first_column;
          gemm_.multiply(product);
          continue;
        }
        product.c_stride = sum_stride_;
        product.c = thread_scratch<float>(frame, thread, sum_scratch_) +
                    (is_one_pass() ? 0 : (row - first_row) * sum_stride_);
        if (k + product.depth < depth) {
          gemm_.multiply(product);
          continue;
        }
        epilogue_->aim(slots, step_.epilogue, frame, std::array{batch, row, first_column});
        std::array<BlockProduct::Upcoming, most_fetched> upcoming;
        std::ranges::transform(fetched_, upcoming.begin(), [&](int access) {
          return BlockProduct::Upcoming{reinterpret_cast<const float*>(slots[access]),
                                        step_.epilogue.accesses[access].strides[1]};
        });
        product.upcoming = std::span(upcoming).first(fetched_.size());
        gemm_.multiply(product);
        slots[epilogue_->product_slot()] = reinterpret_cast<std::byte*>(product.c);
        epilogue_->run_elements(0, slots, {product.rows, product.columns}, frame);
      }
    }
  }

  const Gemm& gemm_ = gemm();
  const ContractionStep& step_;
  Ints a_rows_, a_depth_, b_depth_, b_columns_;
  Ints band_rows_, band_depth_;  ///< The offsets of a packed band of `a`.
  bool packs_a_ = false, packs_b_ = false;
  /// Whether threads take stretches of the rows rather than of the columns.
  bool shares_rows_ = false;
  int64_t row_block_ = 0, column_block_ = 0, depth_block_ = 0;
  /// Without one, the sums are made in the result itself.
  std::optional<TileProgram> epilogue_;
  /// The accesses of the epilogue that are prefetched during the product, such as the result and a residual.
  std::vector<int> fetched_;
  int64_t sum_stride_ = 0;
  std::size_t a_scratch_ = 0, b_scratch_ = 0, sum_scratch_ = 0, epilogue_scratch_ = 0;
};

}  // namespace

std::unique_ptr<Task> make_contraction_task(const ContractionStep& step, int threads) {
  return std::make_unique<ContractionTask>(step, threads);
}

}  // namespace plait::detail::cpu
