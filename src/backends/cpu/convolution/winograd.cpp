// Winograd's minimal filtering for 3x3 convolutions. Each tile of the image and each filter is evaluated at a
// few points, where convolving is one matrix product a point, and the outputs are interpolated from those.
// Tiles of 4x4 outputs take a quarter of the multiplications, and tiles of 2x2 four ninths. A tile whose
// pixels differ too much in size is computed directly instead: see `winograd_least_share`.
#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/matmul/epilogue.hpp"
#include "backends/cpu/support/grid.hpp"
#include "backends/cpu/support/machine.hpp"
#include "backends/shared/convolution.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/convolution/winograd.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/convolution/winograd-inl.hpp"
#include "backends/cpu/matmul/epilogue-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// Works in place, on every `step`-th vector.
template <int tile, int step>
HWY_INLINE void from_points(Vector* m) {
  const auto at = [&](int64_t i) -> Vector& { return m[i * step]; };
  const Vector even_p = at(1) + at(2), odd_p = at(1) - at(2);
  if constexpr (tile == 2) {
    at(0) = at(0) + even_p, at(1) = odd_p + at(3);
  } else {
    const Vector even_q = at(3) + at(4), odd_q = at(3) - at(4);
    at(0) = at(0) + even_p + even_q;
    at(1) = hn::MulAdd(odd_p, splat(p), odd_q * splat(q));
    at(2) = hn::MulAdd(even_p, splat(p * p), even_q * splat(q * q));
    at(3) = hn::MulAdd(odd_p, splat(p * p * p), hn::MulAdd(odd_q, splat(q * q * q), at(5)));
  }
}

template <int tile>
class WinogradTask final : public Task {
 public:
  WinogradTask(const Stencil& stencil, const ContractionStep& step, int threads)
      : stencil_(stencil),
        step_(step),
        tiles_down_(ceil_div(stencil.output[0], tile)),
        tiles_across_(ceil_div(stencil.output[1], tile)),
        channels_(stencil.group_inputs),
        input_stride_(round_up(channels_, lanes)),
        in_order_(multiples(channels_)) {
    const int64_t tiles = stencil.images * tiles_down_ * tiles_across_, width = width_;
    choose_threads(threads,
                   static_cast<double>(tiles * points * channels_ * stencil.group_outputs) / (2 * lanes));
    // The tiles of a block stay in the cache while the weights stream past, which needs a few strips.
    const int64_t most = std::max<int64_t>(l2_bytes() / 2 / (points * (input_stride_ + width) * 4), 25);
    grid_ = Grid({tiles, stencil.group_outputs}, this->threads(), Grid::Access::panels,
                 {most, stencil.group_outputs});
    const int64_t block = grid_.largest().rows;
    tile_rows_ = multiples(block, input_stride_);
    // An odd number of cache lines apart, the points fall in different sets.
    input_point_stride_ = round_up(block * input_stride_, 32) + 16;
    sum_point_stride_ = round_up(block * width, 32) + 16;
    run_pixels_ = std::min(block, tiles_across_) * tile;
    epilogue_ = std::make_unique<Epilogue>(step.epilogue, TileShape{run_pixels_, width}, width, true);
    inputs_ = reserve_for_each_thread(points * input_point_stride_ * sizeof(float));
    sums_ = reserve_for_each_thread(points * sum_point_stride_ * sizeof(float));
    if (!epilogue_->only_stores())
      pixels_ = reserve_for_each_thread(tile * run_pixels_ * width * sizeof(float));
    epilogue_scratch_ = reserve_for_each_thread(epilogue_->scratch_bytes());
    is_direct_ = reserve_for_each_thread(block * sizeof(bool));
    output_offsets_ = offsets_of({{tile, tile}, {side * input_point_stride_, input_point_stride_}});
    tap_offsets_ = offsets_of({{3, 3, channels_}, {side * input_point_stride_, input_point_stride_, 1}});
  }

  void run(const Frame& frame) const override {
    parallel_for(frame, threads(), grid_.blocks(), [&](int64_t task, int thread) {
      const Block block = grid_.block(task);
      if (block.rows > 0 && block.columns > 0) run_block(frame, thread, block);
    });
  }

 private:
  static constexpr int side = tile + 2, points = side * side;

  void run_block(const Frame& frame, int thread, const Block& block) const {
    auto *inputs = thread_scratch<float>(frame, thread, inputs_),
         *sums = thread_scratch<float>(frame, thread, sums_);
    auto* is_direct = thread_scratch<bool>(frame, thread, is_direct_);
    for (int64_t i = 0; i < block.rows; ++i)
      is_direct[i] = !reader_.transform(frame.start_of(step_.a), block.row + i, inputs + tile_rows_[i],
                                        input_point_stride_);
    Epilogue::Run epilogue(*epilogue_, frame, thread_scratch(frame, thread, epilogue_scratch_));
    const int64_t width = width_, end = block.column + block.columns;
    for (int64_t column = block.column; column < end; column += width) {
      frame.check_cancelled();
      const int64_t columns = std::min(width, end - column);
      const float* weights = frame.start_of(step_.b) + column * (points + taps) * channels_;
      for (int64_t point = 0; point < points; ++point, weights += channels_ * width) {
        gemm_.multiply({.rows = block.rows,
                        .columns = round_up(columns, lanes),
                        .depth = channels_,
                        .a = {inputs + point * input_point_stride_, tile_rows_.data(), in_order_.data()},
                        .b = weights,
                        .b_depth_stride = width,
                        .c = sums + point * sum_point_stride_,
                        .c_stride = width,
                        .next_panel = weights + (point + 1 < points ? 1 : 1 + taps) * channels_ * width});
      }
      for (int64_t i = 0; i < block.rows; ++i) {
        if (is_direct[i]) convolve_directly(inputs + tile_rows_[i], weights, columns, sums + i * width);
      }
      for (int64_t i = 0, count = 0; i < block.rows; i += count) {
        count = std::min(block.rows - i, tiles_across_ - (block.row + i) % tiles_across_);
        finish_tiles(frame, thread, epilogue, sums + i * width, is_direct + i,
                     {block.row + i, column, count, columns});
      }
    }
  }

  /// Writes a tile's outputs in place of the sums at its first points.
  void convolve_directly(const float* patch, const float* filters, int64_t columns, float* sums) const {
    gemm_.multiply({.rows = tile * tile,
                    .columns = round_up(columns, lanes),
                    .depth = taps * channels_,
                    .a = {patch, output_offsets_.data(), tap_offsets_.data()},
                    .b = filters,
                    .b_depth_stride = width_,
                    .c = sums,
                    .c_stride = sum_point_stride_});
  }

  /// Leaves a tile's outputs at the start of each of the first rows of `m`.
  HWY_INLINE void interpolate(const float* sums, bool is_direct, Vector* m) const {
    const int64_t stride = sum_point_stride_;
    if (HWY_UNLIKELY(is_direct))
      return unrolled<tile * tile>([&](int k) { m[k / tile * side + k % tile] = load(sums + k * stride); });
    unrolled<side>([&](int column) {
      unrolled<side>([&](int k) { m[k * side + column] = load(sums + (k * side + column) * stride); });
      from_points<tile, side>(m + column);
    });
    unrolled<tile>([&](int y) { from_points<tile, 1>(m + y * side); });
  }

  /// Ends the outputs of one row of a tile that lie in the image, and stores them from `pixel` of `result`.
  HWY_INLINE static void store_row(Vector* outputs, int64_t count, const RegisterEpilogue* layer,
                                   float* result, int64_t stride, int64_t pixel, int64_t channel,
                                   const Partial& partial) {
    const auto read = [&](const float* from, int64_t) { return partial.load(from); };
    if (layer != nullptr && count >= tile) apply_epilogue<1, tile>(*layer, outputs, pixel, channel, read);
    unrolled<tile>([&](int x) {
      if (x >= count) return;
      if (layer != nullptr && count < tile) apply_epilogue<1>(*layer, outputs + x, pixel + x, channel, read);
      partial.store(outputs[x], result + (pixel + x) * stride + channel);
    });
  }

  /// Interpolates tiles that lie side by side, and runs the epilogue on their pixels.
  HWY_FLATTEN void finish_tiles(const Frame& frame, int thread, Epilogue::Run& epilogue, const float* sums,
                                const bool* is_direct, const Block& run) const {
    const int64_t width = width_, row_stride = run_pixels_ * width;
    auto* pixels = thread_scratch<float>(frame, thread, pixels_);
    const auto [height, length] = stencil_.output;
    const int64_t image = run.row / tiles_across_ / tiles_down_,
                  top = run.row / tiles_across_ % tiles_down_ * tile;
    const int64_t left = run.row % tiles_across_ * tile, rows = std::min<int64_t>(tile, height - top);
    const Epilogue::Index corner = {0, (image * height + top) * length + left, run.column};
    const std::span<const MatrixView> upcoming = epilogue.aim(corner);
    float* result = epilogue_->only_stores() ? epilogue_->result(frame, corner) : nullptr;
    // A result that is stored at once must have been asked for earlier.
    const int64_t ahead = result != nullptr ? 2 * tile : 0;
    for (int64_t i = 0; i < run.rows; ++i) {
      for (int64_t channel = 0; channel < run.columns; channel += lanes) {
        for (const MatrixView& matrix : upcoming) {
          if (!is_large_ || matrix.column_stride != 1) continue;
          unrolled<tile * tile>([&](int64_t k) {
            prefetch(matrix.data + (k / tile * length + i * tile + ahead + k % tile) * matrix.row_stride +
                     channel);
          });
        }
        Vector m[points];
        interpolate(sums + i * width + channel, is_direct[i], m);
        unrolled<tile>([&](int y) {
          if (result == nullptr) {
            unrolled<tile>([&](int x) {
              store(m[y * side + x], pixels + y * row_stride + (i * tile + x) * width + channel);
            });
          } else if (y < rows) {
            store_row(m + y * side, length - left - i * tile, epilogue.in_registers(), result,
                      epilogue_->result_stride(), y * length + i * tile, channel,
                      Partial(run.columns - channel));
          }
        });
      }
    }
    for (int64_t y = 0; result == nullptr && y < rows; ++y) {
      epilogue.finish_copy({0, corner[1] + y * length, run.column}, pixels + y * row_stride,
                           {std::min(run.rows * tile, length - left), run.columns});
    }
  }

  const Gemm& gemm_ = gemm();
  Stencil stencil_;
  const ContractionStep& step_;
  int64_t tiles_down_, tiles_across_, channels_, input_stride_;
  int64_t width_ = winograd_panel_width(stencil_.group_outputs);
  int64_t input_point_stride_ = 0, sum_point_stride_ = 0, run_pixels_ = 0;
  /// Whether the images come from beyond the second-level cache, and are worth fetching ahead.
  bool is_large_ = element_count(stencil_.space()) * int64_t{sizeof(float)} > 2 * l2_bytes();
  Offsets in_order_, tile_rows_;
  /// Within a patch that was copied: of each output's window, and of the elements of a window.
  Offsets output_offsets_, tap_offsets_;
  TileReader<tile> reader_{stencil_, channels_};
  Grid grid_;
  std::unique_ptr<Epilogue> epilogue_;
  std::size_t inputs_ = 0, sums_ = 0, pixels_ = 0, is_direct_ = 0, epilogue_scratch_ = 0;
};

std::unique_ptr<Task> make_vector_winograd(const Stencil& stencil, const ContractionStep& step, int threads) {
  if (stencil.tile == 2) return std::make_unique<WinogradTask<2>>(stencil, step, threads);
  return std::make_unique<WinogradTask<4>>(stencil, step, threads);
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

int64_t winograd_panel_width(int64_t outputs) {
  return std::min<int64_t>(gemm().panel_width, round_up(outputs, gemm().lanes));
}

Tensor winograd_weights(const Tensor& weight, int64_t tile) {
  using HWY_NAMESPACE::p, HWY_NAMESPACE::q, HWY_NAMESPACE::taps;
  const std::vector<double> points =
      tile == 2 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, p, -p, q, -q};
  const int64_t outputs = weight.dim(0).size(), width = winograd_panel_width(outputs);
  // The rows of an identity matrix follow the transform's, and keep the taps themselves.
  const Array at_points = winograd_filter_transform(points);
  const int64_t rows = at_points.shape()[0] + taps;
  const Array transform = Array::zeros({f32, {1, rows, taps}});
  std::copy_n(at_points.values<const float>().begin(), at_points.size(), transform.values<float>().begin());
  for (int tap = 0; tap < taps; ++tap) transform.values<float>()[at_points.size() + tap * (taps + 1)] = 1;

  const Tensor panels = weight.flatten(2)
                            .pad(PadMode::zero, {0, 0, 0}, {round_up(outputs, width) - outputs, 0, 0})
                            .reshape({-1, width, weight.dim(1), taps})
                            .permute({0, 3, 2, 1});
  const Tensor for_each_panel =
      shared_constant(weight.graph(), transform).broadcast_to({panels.dim(0), rows, taps});
  return contract(for_each_panel, panels, 1, 1).contiguous();
}

std::unique_ptr<Task> make_winograd_task(const Stencil& stencil, const ContractionStep& step, int threads) {
  return PLAIT_SIMD_CHOICE(make_vector_winograd)(stencil, step, threads);
}

}  // namespace plait::detail::cpu
#endif
