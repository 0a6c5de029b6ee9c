// Cuts a matrix product into blocks that fit the caches, and runs its epilogue on each while it is warm.
#include <numeric>

#include "backends/cpu/matmul/epilogue.hpp"
#include "backends/cpu/narrow/block_gemm.hpp"
#include "backends/cpu/support/grid.hpp"
#include "backends/cpu/support/machine.hpp"

namespace plait::detail::cpu {
namespace {

/// Rows multiplied between two runs of the epilogue: whole strips, and whole vectors when they are packed.
constexpr int64_t band_rows = 48;
/// With several blocks of depth, the sums of this many rows wait in the second-level cache.
constexpr int64_t most_waiting_rows = 8 * band_rows;

/// The part of a matrix that starts at `(i, j)`.
OffsetMatrix corner(const float* data, const OffsetRuns& first, int64_t i, const OffsetRuns& second,
                    int64_t j) {
  return {data + first.start(i) + second.start(j), first.from(i), second.from(j)};
}

class ContractionTask final : public Task {
 public:
  ContractionTask(const ContractionStep& step, int threads) : step_(step), depth_(step.depth()) {
    const auto work = static_cast<double>(step.batches() * std::max<int64_t>(step.rows(), 4) *
                                          round_up(step.columns(), gemm_.lanes));
    choose_threads(threads, work * static_cast<double>(step.depth() + 16) / (2 * gemm_.lanes));
    if (step.packing) narrow_.emplace(Packing::of(*step.packing));
    choose_packing();
    choose_blocks();
    a_rows_ = {step.a.free, std::min(row_block_, 2 * band_rows)};
    a_depth_ = {step.a.depth, depth_block_};
    if (is_in_fours_) fours_scratch_ = reserve_for_each_thread(depth_block_ * gemm_.lanes * sizeof(float));
    if (packs_b_) {
      b_depth_ = {step.b.depth, depth_block_};
      b_columns_ = {step.b.free, column_block_};
    }
    if (packs_b_ || narrow_)
      b_scratch_ = reserve_for_each_thread(depth_block_ * column_block_ * sizeof(float));
    if (packs_a_) {
      band_rows_ = multiples(band_rows);
      band_depth_ = multiples(depth_block_, band_rows);
      a_scratch_ = reserve_for_each_thread(depth_block_ * band_rows * sizeof(float));
    }
    // Rows that are a multiple of the cache's way size apart would evict each other.
    sum_stride_ = column_block_ + (column_block_ % 256 == 0 ? 16 : 0);
    const int64_t band = std::min(band_rows, row_block_);
    epilogue_ = std::make_unique<Epilogue>(step.epilogue, TileShape{band, column_block_}, sum_stride_, true);
    if (epilogue_->only_stores()) {
      // A shallow product has no time to spare for short bands, or for fetching what a cache holds anyway.
      const bool is_shallow = depth_ < 32;
      if (is_shallow && !packs_a_ && row_block_ <= 2 * band_rows) band_ = row_block_;
      fetches_ = !is_shallow || step.epilogue.rows() * int64_t{sizeof(float)} > 8 * l2_bytes();
      return;
    }
    sum_scratch_ = reserve_for_each_thread((is_one_pass() ? band : row_block_) * sum_stride_ * sizeof(float));
    epilogue_scratch_ = reserve_for_each_thread(epilogue_->scratch_bytes());
  }

  void run(const Frame& frame) const override {
    const int64_t count = std::ssize(blocks_);
    parallel_for(frame, threads(), step_.batches() * count, [&](int64_t task, int thread) {
      const int64_t batches = step_.batches();
      const int64_t batch = has_groups_ ? task % batches : task < count ? 0 : task / count;
      const int64_t index = has_groups_ ? task / batches : task - batch * count;
      if (blocks_[index].rows > 0 && blocks_[index].columns > 0)
        run_block(frame, thread, batch, blocks_[index],
                  step_.batches() == 1 ? panel_after(frame, thread, index) : nullptr);
    });
  }

  const float* first_panel(const std::byte* weights, int thread) const override {
    return panel_of(weights, blocks_[thread < threads() ? std::ssize(blocks_) * thread / threads() : 0]);
  }

 private:
  bool is_one_pass() const { return depth_block_ >= depth_; }
  bool has_few_rows() const { return step_.rows() <= 2 * int64_t{strip_rows}; }

  void choose_packing() {
    const ContractionStep::Factor& b = step_.b;
    // Rows of `b` that lie far apart are worth gathering only when several strips will read them.
    const bool is_readable = b.free.is_contiguous() && b.depth.shape.size() == 1;
    const bool is_compact = b.depth.strides[0] <= gemm_.panel_width && b.depth.strides[0] % gemm_.lanes == 0;
    const bool is_small = step_.rows() <= 256 &&
                          std::abs(b.depth.strides[0]) <= l1_bytes() / 2 / int64_t{sizeof(float)} / depth_;
    packs_b_ = step_.packed_width == 0 && !(is_readable && (has_few_rows() || is_compact || is_small));
    // A transposed `a` costs a cache line for each step of depth, and long strides crowd them into few sets.
    packs_a_ = step_.a.free.strides.back() == 1 && std::abs(step_.a.depth.strides.back()) >= 128 &&
               step_.columns() > gemm_.panel_width;
    is_in_fours_ = gemm_.multiply_in_fours != nullptr && step_.columns() <= gemm_.lanes && !has_few_rows() &&
                   depth_ >= 32 && step_.a.depth.strides.back() == 1 && step_.a.depth.shape.back() % 4 == 0 &&
                   !packs_a_;
  }

  void choose_blocks() {
    const int64_t width = gemm_.panel_width, cache = l2_bytes() / int64_t{sizeof(float)};
    // Read in place, `b` comes from memory fastest as a few long rows at a time.
    const bool streams_b = step_.packed_width == 0 && !packs_b_ && step_.columns() > width;
    const int64_t deepest = streams_b ? (step_.columns() >= 1024 && step_.rows() > 1 ? 8 : 64)
                            : packs_a_ || is_in_fours_ ? 256
                                                       : std::min<int64_t>(1024, cache / (4 * width));
    depth_block_ = std::min(depth_, even_part(depth_, deepest, streams_b ? 1 : gemm_.lanes));
    // Narrow weights are decoded in the order that they lie in, so that the next can be fetched meanwhile.
    const int64_t widest = narrow_ && !is_one_pass() ? width
                           : streams_b || (step_.packed_width != 0 && step_.rows() == 1)
                               ? 4096 / step_.rows()
                               : std::min<int64_t>(cache / (packs_b_ ? 2 : 4) / depth_block_, 256);
    // Weights are fetched ahead, so it is `a` that should stay in the cache. Other blocks of rows pack again.
    const int64_t tallest = step_.packed_width != 0
                                ? std::clamp(cache / 3 / depth_block_, 2 * band_rows, most_waiting_rows)
                            : packs_b_ && is_one_pass() ? step_.rows()
                                                        : most_waiting_rows;
    const int64_t batches = step_.batches();
    const int64_t shares = has_groups_                         ? threads()
                           : batches >= 4 * int64_t{threads()} ? 1
                                                               : threads() / std::gcd(threads(), batches);
    using enum Grid::Access;
    const Grid grid({step_.rows(), step_.columns()}, shares,
                    packs_b_                  ? packing
                    : step_.packed_width != 0 ? panels
                                              : in_place,
                    {tallest, std::max(widest / width * width, width)});
    blocks_.reserve(grid.blocks());
    for (int64_t index = 0; index < grid.blocks(); ++index) blocks_.push_back(grid.block(index));
    row_block_ = grid.largest().rows;
    column_block_ = grid.largest().columns;
    band_ = even_part(row_block_, band_rows, strip_rows);
  }

  const float* panel_of(const std::byte* weights, const Block& block) const {
    return reinterpret_cast<const float*>(weights) + step_.b.offset +
           (block.columns > 0 ? block.column * depth_ : 0);
  }

  /// The first weights that a thread will need once it is done with a block. One strip fetches none.
  const float* panel_after(const Frame& frame, int thread, int64_t index) const {
    if (step_.packed_width == 0 || narrow_ || step_.rows() <= strip_rows) return nullptr;
    const std::byte* own = frame.addresses[step_.b.buffer];
    const int64_t count = std::ssize(blocks_);
    if (index + 1 < count && (index + 1) % ceil_div(count, threads()) != 0)
      return panel_of(own, blocks_[index + 1]);
    return frame.next_with_weights != nullptr
               ? frame.next_with_weights->first_panel(frame.next_weights, thread)
               : first_panel(own, thread);
  }

  void aim_at_b(BlockProduct& product, const float* b, const Block& block, int64_t k, float* scratch) const {
    const int64_t depth = depth_, width = gemm_.panel_width;
    if (packs_b_)
      gemm_.pack(corner(b, b_depth_, k, b_columns_, block.column), product.depth, block.columns, width,
                 scratch);
    if (narrow_) {
      const int64_t rows = narrow_->panel_rows;
      const auto* panels = reinterpret_cast<const std::uint32_t*>(b) + block.column * rows;
      product.rows = std::min(band_, block.rows);
      if (!traits_of(narrow_->format).has_scales && k % 2 == 0 && gemm_.widens(product) && !is_in_fours_) {
        product.halves = {panels + k / 2 * width, rows, narrow_->format == WeightFormat::bf16};
      } else {
        for (int64_t column = 0; column < block.columns; column += width)
          decode_(*narrow_, panels + column * rows, k, product.depth, scratch + column * product.depth);
      }
    }
    if (packs_b_ || narrow_) {
      product.b = scratch;
      product.b_depth_stride = width;
      product.b_panel_stride = product.depth * width;
      return;
    }
    product.b_depth_stride = step_.b.depth.strides[0];
    product.b_panel_stride = step_.packed_width != 0 ? depth * width : width;
    product.b = b + block.column * (step_.packed_width != 0 ? depth : 1) + k * product.b_depth_stride;
  }

  /// A band's part of the words that follow those that are decoded, which end at `k` of the last panel.
  std::span<const float> decoded_next(const float* b, const Block& block, int64_t k, int64_t row) const {
    const int64_t panels = ceil_div(block.columns, narrow_->width), words = narrow_->panel_words();
    const int64_t each = ceil_div(panels * words * depth_block_, depth_ * ceil_div(block.rows, band_));
    return {b + (block.column / narrow_->width + panels - 1) * words + words * k / depth_ +
                (row - block.row) / band_ * each,
            static_cast<std::size_t>(each)};
  }

  void run_block(const Frame& frame, int thread, int64_t batch, const Block& block,
                 const float* next_panel) const {
    const float* a = frame.start_of(step_.a) + (batch == 0 ? 0 : step_.a.batch.position(batch));
    const float* b = frame.start_of(step_.b) + (batch == 0 ? 0 : step_.b.batch.position(batch));
    const int64_t end_row = block.row + block.rows;
    Epilogue::Run epilogue(*epilogue_, frame, thread_scratch(frame, thread, epilogue_scratch_));

    BlockProduct product{.columns = block.columns};
    for (int64_t k = 0; k < depth_; k += depth_block_) {
      product.depth = std::min(depth_block_, depth_ - k);
      product.accumulates = k != 0;
      aim_at_b(product, b, block, k, thread_scratch<float>(frame, thread, b_scratch_));
      if (is_in_fours_) {
        auto* packed = thread_scratch<float>(frame, thread, fours_scratch_);
        gemm_.pack_in_fours(product, packed);
        product.b = packed;
      }
      const bool is_last = k + product.depth == depth_;
      if (next_panel != nullptr && !is_in_fours_)
        product.next_panel = is_last ? next_panel : product.b + product.depth * step_.packed_width;
      for (int64_t row = block.row; row < end_row; row += band_) {
        frame.check_cancelled();
        product.rows = std::min(band_, end_row - row);
        product.a = corner(a, a_rows_, row, a_depth_, k);
        if (packs_a_) {
          auto* packed = thread_scratch<float>(frame, thread, a_scratch_);
          gemm_.pack(corner(a, a_depth_, k, a_rows_, row), product.depth, product.rows, band_rows, packed);
          product.a = {packed, band_rows_.data(), band_depth_.data()};
        }
        if (epilogue_->only_stores()) {
          product.c_stride = epilogue_->result_stride();
          product.c = epilogue_->result(frame, {batch, row, block.column});
        } else {
          product.c_stride = sum_stride_;
          product.c = thread_scratch<float>(frame, thread, sum_scratch_) +
                      (is_one_pass() ? 0 : (row - block.row) * sum_stride_);
        }
        if (is_last) {
          const std::span<const MatrixView> upcoming = epilogue.aim({batch, row, block.column});
          if (fetches_) product.upcoming = upcoming;
          product.epilogue = epilogue.in_registers();
        }
        if (narrow_) product.ahead = decoded_next(b, block, k + product.depth, row);
        (is_in_fours_ ? gemm_.multiply_in_fours : gemm_.multiply)(product);
        product.halves = {};
        if (is_last) epilogue.finish(product.c, {product.rows, product.columns});
      }
    }
  }

  const Gemm& gemm_ = gemm();
  const ContractionStep& step_;
  int64_t depth_;
  OffsetRuns a_rows_, a_depth_, b_depth_, b_columns_;
  Offsets band_rows_, band_depth_;  ///< The offsets of a packed band of `a`.
  /// For weights that are decoded, a block at a time.
  std::optional<PanelLayout> narrow_;
  decltype(BlockGemm::decode) decode_ =
      step_.packing ? block_gemm(Packing::of(*step_.packing)).decode : nullptr;
  /// Whether the batch is a convolution's groups, which lie side by side in each row. Threads then share the
  /// rows, as they do in the layers around it.
  bool has_groups_ = step_.packed_width != 0 && step_.batches() > 1 &&
                     step_.a.batch.strides.back() < step_.a.free.strides.back();
  bool packs_a_ = false, packs_b_ = false, is_in_fours_ = false, fetches_ = true;
  Table<Block> blocks_;
  int64_t band_ = 0, row_block_ = 0, column_block_ = 0, depth_block_ = 0, sum_stride_ = 0;
  std::unique_ptr<Epilogue> epilogue_;
  std::size_t a_scratch_ = 0, b_scratch_ = 0, fours_scratch_ = 0, sum_scratch_ = 0, epilogue_scratch_ = 0;
};

}  // namespace

std::unique_ptr<Task> make_contraction_task(const ContractionStep& step, int threads) {
  return std::make_unique<ContractionTask>(step, threads);
}

}  // namespace plait::detail::cpu
