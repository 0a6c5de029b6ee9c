// Shares a product with packed narrow weights among threads, and runs its epilogue on each tile of sums.
#include "backends/cpu/matmul/epilogue.hpp"
#include "backends/cpu/narrow/block_gemm.hpp"
#include "backends/cpu/narrow/integer_gemm.hpp"
#include "backends/cpu/support/grid.hpp"
#include "backends/cpu/support/machine.hpp"

namespace plait::detail::cpu {
namespace {

class NarrowProductTask : public Task {
 public:
  void run(const Frame& frame) const override {
    parallel_for(frame, threads(), grid_.blocks(), [&](int64_t task, int thread) {
      const Block block = grid_.block(task);
      if (block.rows > 0 && block.columns > 0) run_block(frame, thread, block);
    });
  }

 protected:
  explicit NarrowProductTask(const ContractionStep& step)
      : step_(step), layout_(Packing::of(*step.packing)), row_offsets_(offsets_of(step.a.free)) {}

  /// `row_bytes` is what a row of the left operand takes in the cache, and `rate` counts products for each
  /// lane and cycle.
  void choose_blocks(int threads, int64_t strip, int64_t row_bytes, double rate) {
    const int64_t width = layout_.width, rows = step_.rows(), column_bytes = 4 * layout_.panel_rows;
    // Memory gives about 8 bytes a cycle.
    choose_threads(threads, static_cast<double>(step_.columns()) *
                                (static_cast<double>(rows * (layout_.depth + 64)) / (rate * gemm().lanes) +
                                 static_cast<double>(column_bytes) / 8));
    // A block's rows, and the weights of one tile of columns, stay in the second-level cache.
    const int64_t tallest = std::clamp(l2_bytes() / 3 / row_bytes, 4 * strip, 48 * strip);
    grid_ = Grid({rows, step_.columns()}, this->threads(), Grid::Access::panels, {tallest, 4096},
                 /*read_rows=*/4);
    const TileShape block = grid_.largest();
    tile_.rows = std::min(block.rows, even_part(block.rows, 8 * strip, strip));
    const int64_t widest = std::min(l1_bytes() / 8 / tile_.rows,
                                    block.rows > tile_.rows ? l2_bytes() / 3 / column_bytes : block.columns);
    tile_.columns = even_part(block.columns, std::max(widest / width, int64_t{1}) * width, width);
    epilogue_.emplace(step_.epilogue, tile_, tile_.columns);
    sums_ = reserve_for_each_thread(tile_.rows * tile_.columns * sizeof(float));
    epilogue_scratch_ = reserve_for_each_thread(epilogue_->scratch_bytes());
  }

  virtual void begin(const Frame& /*frame*/, int /*thread*/, const Block& /*block*/) const {}
  /// `tile` is part of the block that starts at `first_row`.
  virtual void multiply(const Frame& frame, int thread, int64_t first_row, const Block& tile,
                        const std::uint32_t* panels, float* sums) const = 0;

  const ContractionStep& step_;
  PanelLayout layout_;
  Offsets row_offsets_;
  Grid grid_;
  TileShape tile_ = {};

 private:
  void run_block(const Frame& frame, int thread, const Block& block) const {
    begin(frame, thread, block);
    Epilogue::Run epilogue(*epilogue_, frame, thread_scratch(frame, thread, epilogue_scratch_));
    auto* sums = thread_scratch<float>(frame, thread, sums_);
    const auto* panels = reinterpret_cast<const std::uint32_t*>(frame.start_of(step_.b));
    const int64_t end_row = block.row + block.rows, end_column = block.column + block.columns;
    for (int64_t column = block.column; column < end_column; column += tile_.columns) {
      for (int64_t row = block.row; row < end_row; row += tile_.rows) {
        frame.check_cancelled();
        const Block tile = {row, column, std::min(tile_.rows, end_row - row),
                            std::min(tile_.columns, end_column - column)};
        multiply(frame, thread, block.row, tile, panels + column * layout_.panel_rows, sums);
        epilogue.finish_copy({0, row, column}, sums, {tile.rows, tile.columns});
      }
    }
  }

  std::optional<Epilogue> epilogue_;
  std::size_t sums_ = 0, epilogue_scratch_ = 0;
};

/// Bytes times bytes, or `bf16` times `bf16`. The left operand is read in place.
class WordProductTask final : public NarrowProductTask {
 public:
  WordProductTask(const ContractionStep& step, int threads) : NarrowProductTask(step) {
    Window words = step.a.depth;
    words.strides.back() = traits_of(layout_.format).per_word();
    words.shape.back() /= words.strides.back();
    step_offsets_ = offsets_of(words);
    for (Offsets* offsets : {&row_offsets_, &step_offsets_}) {
      for (int64_t& offset : *offsets) offset *= element_bytes_;
    }
    choose_blocks(threads, gemm_.strip_rows,
                  element_bytes_ * std::min(layout_.depth, std::max<int64_t>(step.a.free.strides.back(), 1)),
                  is_bf16_ ? 4 : gemm_.products_per_cycle);
  }

 private:
  void multiply(const Frame& frame, int /*thread*/, int64_t /*first_row*/, const Block& tile,
                const std::uint32_t* panels, float* sums) const override {
    (is_bf16_              ? gemm_.multiply_bf16
     : element_bytes_ == 1 ? gemm_.multiply_bytes
                           : gemm_.multiply_byte_pairs)(
        {tile.rows, tile.columns, is_bf16_ ? layout_.depth / 2 : layout_.word_rows,
         frame.addresses[step_.a.buffer] + step_.a.offset * element_bytes_, &row_offsets_[tile.row],
         step_offsets_.data(), panels, layout_.panel_words(), reinterpret_cast<std::int32_t*>(sums),
         tile_.columns});
  }

  const IntegerGemm& gemm_ = integer_gemm();
  bool is_bf16_ = layout_.format == WeightFormat::bf16;
  int64_t element_bytes_ = layout_.format == WeightFormat::bytes ? 1 : 2;
  Offsets step_offsets_;
};

/// Floats times weights that are decoded in registers. Each thread first lays its rows out in chunks.
class ChunkedProductTask final : public NarrowProductTask {
 public:
  ChunkedProductTask(const ContractionStep& step, int threads)
      : NarrowProductTask(step),
        gemm_(block_gemm(layout_)),
        row_bytes_(layout_.blocks * layout_.chunks_in_block * gemm_.chunk_bytes) {
    choose_blocks(threads, block_strip_rows, row_bytes_, layout_.rounds_activations ? 4 : 1);
    rows_ = reserve_for_each_thread(grid_.largest().rows * row_bytes_);
  }

 private:
  void begin(const Frame& frame, int thread, const Block& block) const override {
    for (int64_t i = 0; i < block.rows; ++i)
      gemm_.prepare(layout_, frame.start_of(step_.a) + row_offsets_[block.row + i],
                    thread_scratch(frame, thread, rows_) + i * row_bytes_);
  }

  void multiply(const Frame& frame, int thread, int64_t first_row, const Block& tile,
                const std::uint32_t* panels, float* sums) const override {
    const std::byte* rows = thread_scratch(frame, thread, rows_) + (tile.row - first_row) * row_bytes_;
    gemm_.multiply(layout_, {tile.rows, tile.columns, rows, panels, sums, tile_.columns});
  }

  BlockGemm gemm_;
  int64_t row_bytes_;
  std::size_t rows_ = 0;
};

}  // namespace

std::unique_ptr<Task> make_narrow_product_task(const ContractionStep& step, int threads) {
  const Packing packing = Packing::of(*step.packing);
  if (traits_of(packing.format).is_exact ||
      (packing.format == WeightFormat::bf16 && packing.rounds_activations))
    return std::make_unique<WordProductTask>(step, threads);
  // For more rows it is faster to decode the weights once, into the cache.
  if (packing.rounds_activations || step.rows() <= block_strip_rows)
    return std::make_unique<ChunkedProductTask>(step, threads);
  return make_contraction_task(step, threads);
}

}  // namespace plait::detail::cpu
