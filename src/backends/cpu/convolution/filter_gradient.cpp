// The gradients of filters that a matrix product serves badly. Their operands are images and the gradient of
// the result, both NHWC. Each part of the images gives a sum of its own, so the bits do not depend on the
// threads.
#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "backends/cpu/matmul/epilogue.hpp"
#include "backends/cpu/support/grid.hpp"
#include "backends/cpu/support/machine.hpp"
#include "backends/shared/convolution.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/convolution/filter_gradient.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/convolution/stencil-inl.hpp"
#include "backends/cpu/convolution/winograd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// One channel a group. The result is `[parts, taps, C]`.
class DepthwiseGradientTask final : public Task {
 public:
  DepthwiseGradientTask(const CallStep& step, int threads)
      : step_(step), stencil_(Stencil::of(step.attributes)) {
    choose_threads(threads, static_cast<double>(element_count(stencil_.space()) * stencil_.taps()) / lanes);
  }

  void run(const Frame& frame) const override {
    const int64_t parts = step_.outputs[0].window.shape[0], rows = stencil_.images * stencil_.output[0];
    parallel_for(frame, threads(), parts, [&](int64_t part, int) {
      float* sums = frame.at<float>(step_.outputs[0]) + part * stencil_.taps() * stencil_.groups;
      fill(sums, stencil_.taps() * stencil_.groups, 0);
      for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
        frame.check_cancelled();
        add_row(frame, row, sums);
      }
    });
  }

 private:
  HWY_FLATTEN void add_row(const Frame& frame, int64_t row, float* sums) const {
    const int64_t channels = stencil_.groups, apart = stencil_.strides[1] * channels;
    const auto [height, width] = stencil_.input;
    const float* gradient = frame.at<const float>(step_.inputs[1]) + row * stencil_.output[1] * channels;
    const int64_t image = row / stencil_.output[0],
                  top = row % stencil_.output[0] * stencil_.strides[0] - stencil_.before[0];
    for (int64_t across = 0; across < stencil_.kernel[1]; ++across) {
      const int64_t left = across * stencil_.dilations[1] - stencil_.before[1];
      const auto [first, end] = steps_inside(left, stencil_.strides[1], stencil_.output[1], width);
      for (int64_t down = 0, y = top; down < stencil_.kernel[0]; ++down, y += stencil_.dilations[0]) {
        if (y < 0 || y >= height) continue;
        const float* pixels =
            frame.at<const float>(step_.inputs[0]) + ((image * height + y) * width + left) * channels;
        float* own = sums + (down * stencil_.kernel[1] + across) * channels;
        int64_t channel = 0;
        for (; channel + 3 * lanes <= channels; channel += 3 * lanes) {
          Vector totals[3];
          unrolled<3>([&](int i) { totals[i] = load(own + channel + i * lanes); });
          for (int64_t x = first; x < end; ++x) {
            unrolled<3>([&](int i) {
              totals[i] = hn::MulAdd(load(pixels + x * apart + channel + i * lanes),
                                     load(gradient + x * channels + channel + i * lanes), totals[i]);
            });
          }
          unrolled<3>([&](int i) { store(totals[i], own + channel + i * lanes); });
        }
        for (; channel < channels; channel += lanes) {
          const Partial partial(channels - channel);
          Vector total = splat(0);
          for (int64_t x = first; x < end; ++x)
            total = hn::MulAdd(partial.load(pixels + x * apart + channel),
                               partial.load(gradient + x * channels + channel), total);
          partial.store(partial.load(own + channel) + total, own + channel);
        }
      }
    }
  }

  const CallStep& step_;
  Stencil stencil_;
};

/// The transpose of the interpolation: from four outputs to six points, on every `step`-th vector.
template <int step>
HWY_INLINE void spread_to_points(Vector* y) {
  const auto at = [&](int64_t i) -> Vector& { return y[i * step]; };
  const Vector even_p = hn::MulAdd(at(2), splat(p * p), at(0)),
               odd_p = hn::MulAdd(at(3), splat(p * p), at(1)) * splat(p);
  const Vector even_q = hn::MulAdd(at(2), splat(q * q), at(0)),
               odd_q = hn::MulAdd(at(3), splat(q * q), at(1)) * splat(q);
  at(5) = at(3);
  at(1) = even_p + odd_p, at(2) = even_p - odd_p, at(3) = even_q + odd_q, at(4) = even_q - odd_q;
}

/// 3x3 at stride 1, by Winograd's method on tiles of 4x4. A task takes a block of the input channels and one
/// of the outputs, whose sums at the points stay in the second-level cache. The result is `[parts, O, C, 9]`.
class WinogradGradientTask final : public Task {
 public:
  WinogradGradientTask(const CallStep& step, int threads)
      : step_(step), stencil_(Stencil::of(step.attributes)) {
    choose_threads(
        threads,
        static_cast<double>(tiles_ * points * stencil_.group_inputs * stencil_.group_outputs) / (2 * lanes));
    inputs_ = reserve_for_each_thread(points * input_stride_ * sizeof(float));
    gradients_ = reserve_for_each_thread(points * gradient_stride_ * sizeof(float));
    sums_ = reserve_for_each_thread(points * sum_stride_ * sizeof(float));
    filters_ = reserve_for_each_thread(taps * rows_ * columns_ * sizeof(float));
    const Array transform = winograd_filter_transform(std::array<double, 5>{0, p, -p, q, -q});
    std::ranges::copy(transform.values<const float>(), to_taps_.begin());
  }

  void run(const Frame& frame) const override {
    const int64_t parts = step_.outputs[0].window.shape[0], across = ceil_div(stencil_.group_outputs, block),
                  blocks = ceil_div(stencil_.group_inputs, block) * across;
    parallel_for(frame, threads(), parts * blocks, [&](int64_t task, int thread) {
      const int64_t part = task / blocks, input = task % blocks / across * block,
                    output = task % across * block;
      const Block channels = {input, output, std::min(block, stencil_.group_inputs - input),
                              std::min(block, stencil_.group_outputs - output)};
      sum_tiles(frame, thread, channels, tiles_ * part / parts, tiles_ * (part + 1) / parts);
      float* result = frame.at<float>(step_.outputs[0]) +
                      ((part * stencil_.group_outputs + output) * stencil_.group_inputs + input) * taps;
      const std::array<TileView, 2> views = {
          {{reinterpret_cast<std::byte*>(result), stencil_.group_inputs * taps, 1},
           {thread_scratch(frame, thread, filters_), 1, columns_}}};
      transpose_({channels.columns, channels.rows * taps}, views.data());
    });
  }

 private:
  static constexpr int tile = 4, side = 6, points = 36;
  /// AVX-512 comes with a second-level cache of a megabyte or more.
  static constexpr int64_t block = lanes >= 16 ? 64 : 32, tiles_at_once = 24;

  /// Leaves `[input channel, tap, output]` in the filters' scratch.
  void sum_tiles(const Frame& frame, int thread, const Block& channels, int64_t index, int64_t end) const {
    float *inputs = thread_scratch<float>(frame, thread, inputs_),
          *gradients = thread_scratch<float>(frame, thread, gradients_),
          *sums = thread_scratch<float>(frame, thread, sums_),
          *filters = thread_scratch<float>(frame, thread, filters_);
    const TileReader<tile>& reader = channels.rows == block ? whole_reader_ : last_reader_;
    const int64_t columns = round_up(channels.columns, lanes), width = gemm_.panel_width;
    fill(filters, channels.rows * taps * columns_, 0);
    bool has_sums = false;
    while (index < end) {
      frame.check_cancelled();
      int64_t count = 0;
      for (; index < end && count < tiles_at_once; ++index) {
        float *own_input = inputs + count * rows_, *own_gradient = gradients + count * columns_;
        const bool is_even = reader.transform(frame.at<const float>(step_.inputs[0]) + channels.row, index,
                                              own_input, input_stride_);
        read_gradient(frame, channels, index, is_even, own_gradient);
        count += is_even ? 1 : 0;
        for (int tap = 0; !is_even && tap < taps; ++tap) {
          gemm_.multiply({channels.rows,
                          columns,
                          int64_t{tile} * tile,
                          {own_input + (tap / 3 * side + tap % 3) * input_stride_, in_order_.data(),
                           window_starts_.data()},
                          own_gradient,
                          gradient_stride_,
                          width,
                          filters + tap * columns_,
                          taps * columns_,
                          true});
        }
      }
      for (int64_t point = 0; count > 0 && point < points; ++point) {
        gemm_.multiply({channels.rows,
                        columns,
                        count,
                        {inputs + point * input_stride_, in_order_.data(), tile_starts_.data()},
                        gradients + point * gradient_stride_,
                        columns_,
                        width,
                        sums + point * sum_stride_,
                        columns_,
                        has_sums});
      }
      has_sums |= count > 0;
    }
    for (int64_t row = 0; has_sums && row < channels.rows; ++row) {
      gemm_.multiply({taps,
                      columns,
                      points,
                      {to_taps_.data(), in_order_.data(), point_rows_.data()},
                      sums + row * columns_,
                      sum_stride_,
                      width,
                      filters + row * taps * columns_,
                      columns_,
                      true});
    }
  }

  /// A tile of the gradient: at the points, or as its 16 pixels.
  HWY_FLATTEN void read_gradient(const Frame& frame, const Block& channels, int64_t index, bool at_points,
                                 float* to) const {
    const auto [height, width] = stencil_.output;
    const int64_t outputs = stencil_.group_outputs, across = ceil_div(width, tile),
                  down = ceil_div(height, tile);
    const int64_t top = index / across % down * tile, left = index % across * tile;
    const float* corner = frame.at<const float>(step_.inputs[1]) +
                          ((index / across / down * height + top) * width + left) * outputs + channels.column;
    for (int64_t channel = 0; channel < channels.columns; channel += lanes) {
      const Partial partial(channels.columns - channel);
      Vector y[points];
      unrolled<tile * tile>([&](int k) {
        const float* pixel = corner + (k / tile * width + k % tile) * outputs + channel;
        prefetch(pixel + 2 * tile * outputs);
        y[k / tile * side + k % tile] =
            top + k / tile < height && left + k % tile < width ? partial.load(pixel) : splat(0);
      });
      if (HWY_UNLIKELY(!at_points)) {
        unrolled<tile * tile>(
            [&](int k) { store(y[k / tile * side + k % tile], to + k * gradient_stride_ + channel); });
        continue;
      }
      unrolled<tile>([&](int row) { spread_to_points<1>(y + row * side); });
      unrolled<side>([&](int column) {
        spread_to_points<side>(y + column);
        unrolled<side>([&](int row) {
          store(y[row * side + column], to + (row * side + column) * gradient_stride_ + channel);
        });
      });
    }
  }

  const Gemm& gemm_ = gemm();
  const CallStep& step_;
  Stencil stencil_;
  int64_t tiles_ = stencil_.images * ceil_div(stencil_.output[0], tile) * ceil_div(stencil_.output[1], tile);
  /// The channels of the largest block.
  int64_t rows_ = std::min(block, round_up(stencil_.group_inputs, lanes)),
          columns_ = std::min(block, round_up(stencil_.group_outputs, lanes));
  /// An odd number of cache lines apart, the points fall in different sets.
  int64_t input_stride_ = tiles_at_once * rows_ + 16, gradient_stride_ = tiles_at_once * columns_ + 16,
          sum_stride_ = round_up(rows_ * columns_, 32) + 16;
  TileReader<tile> whole_reader_{stencil_, block}, last_reader_{stencil_, stencil_.group_inputs % block};
  std::array<float, std::size_t{points} * taps> to_taps_ = {};
  Offsets in_order_ = multiples(block), tile_starts_ = multiples(tiles_at_once, rows_),
          point_rows_ = multiples(points, taps);
  Offsets window_starts_ = offsets_of({{tile, tile}, {side * input_stride_, input_stride_}});
  TileLoop transpose_ = transposing_copy();
  std::size_t inputs_ = 0, gradients_ = 0, sums_ = 0, filters_ = 0;
};

std::unique_ptr<Task> make_vector_filter_gradient(const CallStep& step, int threads) {
  if (step.attributes.choice<Stencil::Method>("method") == Stencil::Method::winograd)
    return std::make_unique<WinogradGradientTask>(step, threads);
  return std::make_unique<DepthwiseGradientTask>(step, threads);
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

std::unique_ptr<Task> make_filter_gradient_task(const CallStep& step, int threads) {
  return PLAIT_SIMD_CHOICE(make_vector_filter_gradient)(step, threads);
}

}  // namespace plait::detail::cpu
#endif
