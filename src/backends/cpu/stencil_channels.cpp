// Depthwise convolutions and poolings, with channels across the vectors.
#include "backends/cpu/convolution.hpp"
#include "backends/cpu/grid.hpp"
#include "backends/cpu/machine.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/stencil_channels.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/stencil-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// Folds the windows of an image whose channels are last. Taps in the padding are skipped.
class WindowFolder {
 public:
  /// Some of the channels of one image.
  struct Channels {
    const float* image;
    const float* weights;
    int64_t count;
    /// From one pixel to the next, in the image and in the sums.
    int64_t image_stride, sum_stride;
  };

  explicit WindowFolder(const Stencil& stencil) : stencil_(stencil) {
    for (const int axis : {0, 1}) {
      for (int64_t output = 0; output < stencil.output[axis]; ++output)
        inside_[axis].push_back(steps_inside(start(axis, output), stencil.dilations[axis],
                                             stencil.kernel[axis], stencil.input[axis]));
    }
  }

  /// Makes the sums of output row `y` from column `first` up to `end`.
  void fold_row(const Channels& channels, int64_t y, int64_t first, int64_t end, float* sums) const {
    switch (stencil_.fold) {
      case Fold::weighted: return fold_row<Fold::weighted>(channels, y, first, end, sums);
      case Fold::sum: return fold_row<Fold::sum>(channels, y, first, end, sums);
      default: return fold_row<Fold::maximum>(channels, y, first, end, sums);
    }
  }

 private:
  int64_t start(int axis, int64_t output) const {
    return output * stencil_.strides[axis] - stencil_.before[axis];
  }

  /// Folds neighbouring windows that have the same taps inside the image, from `channel` on. It takes as many
  /// vectors at a time as hide the latency of the sums.
  template <Fold fold, int pixels, int vectors>
  HWY_INLINE void fold_windows(const Channels& channels, int64_t y, int64_t x, int64_t channel,
                               float* sums) const {
    const int64_t pixel = channels.image_stride, apart = stencil_.strides[1] * pixel,
                  stride = channels.sum_stride;
    const int64_t across = stencil_.dilations[1] * pixel,
                  down = stencil_.dilations[0] * stencil_.input[1] * pixel;
    const float* corner = channels.image + (start(0, y) * stencil_.input[1] + start(1, x)) * pixel;
    const auto [top, bottom] = inside_[0][y];
    const auto [left, right] = inside_[1][x];
    for (; channels.count - channel > (vectors - 1) * int64_t{lanes}; channel += int64_t{vectors} * lanes) {
      const Partial last(channels.count - channel - (vectors - 1) * int64_t{lanes});
      const auto read = [&](const float* from, int64_t j) {
        return j == vectors - 1 ? last.load(from + j * lanes) : load(from + j * lanes);
      };
      Vector totals[pixels * vectors];
      unrolled<pixels * vectors>([&](int i) { totals[i] = splat(neutral(fold)); });
      for (int64_t row = top; row < bottom; ++row) {
        const float* from = corner + row * down + left * across + channel;
        const float* weight =
            channels.weights + (row * stencil_.kernel[1] + left) * stencil_.groups + channel;
        for (int64_t tap = left; tap < right; ++tap, from += across, weight += stencil_.groups) {
          unrolled<pixels * vectors>([&](int i) {
            totals[i] = fold_in<fold>(totals[i], read(from + i / vectors * apart, i % vectors),
                                      [&] { return read(weight, i % vectors); });
          });
        }
      }
      unrolled<pixels * vectors>([&](int64_t i) {
        float* to = sums + i / vectors * stride + channel + i % vectors * lanes;
        i % vectors == vectors - 1 ? last.store(totals[i], to) : store(totals[i], to);
      });
    }
    if constexpr (vectors > 1) fold_windows<fold, pixels, vectors / 2>(channels, y, x, channel, sums);
  }

  template <Fold fold>
  HWY_FLATTEN void fold_row(const Channels& channels, int64_t y, int64_t x, int64_t end, float* sums) const {
    while (x < end) {
      const bool are_alike = x + 4 <= end && inside_[1][x] == inside_[1][x + 3];
      are_alike ? fold_windows<fold, 4, 2>(channels, y, x, 0, sums)
                : fold_windows<fold, 1, 4>(channels, y, x, 0, sums);
      x += are_alike ? 4 : 1;
      sums += (are_alike ? 4 : 1) * channels.sum_stride;
    }
  }

  const Stencil& stencil_;
  /// For each output row and column, the taps that are inside the image.
  std::array<std::vector<std::pair<int64_t, int64_t>>, 2> inside_;
};

/// An item is a stretch of one output row.
class ChannelsLastTask final : public StencilTask {
 public:
  ChannelsLastTask(const Stencil& stencil, const ContractionStep& step, int threads)
      : StencilTask(stencil, step, threads),
        stretch_(even_part(stencil.output[1], std::max<int64_t>(l1_bytes() / 8 / stencil.groups, 8), 1)) {
    items_ = stencil.images * stencil.output[0] * ceil_div(stencil.output[1], stretch_);
    prepare_epilogue({stretch_, stencil.groups});
  }

 private:
  void run_items(const Frame& frame, int thread, Epilogue::Run& epilogue, int64_t first,
                 int64_t end) const override {
    const auto [height, width] = stencil_.output;
    const int64_t stretches = ceil_div(width, stretch_), channels = stencil_.groups;
    for (int64_t item = first; item < end; ++item) {
      const int64_t row = item / stretches, start = item % stretches * stretch_,
                    stop = std::min(start + stretch_, width);
      const float* image =
          frame.start_of(step_.a) + row / height * stencil_.input[0] * stencil_.input[1] * channels;
      const Epilogue::Index index = {0, row * width + start, 0};
      float* sums = sums_at(frame, thread, index);
      folder_.fold_row({image, frame.start_of(step_.b), channels, channels, sum_stride_}, row % height, start,
                       stop, sums);
      epilogue.aim(index);
      epilogue.finish(sums, {stop - start, channels});
    }
  }

  WindowFolder folder_{stencil_};
  int64_t stretch_;
};

/// An item is a band of output rows in a vector's worth of planes. Their input is transposed into a padded
/// image, so that all windows are alike, and the sums are transposed back as they leave the registers.
class TransposedTask final : public StencilTask {
 public:
  TransposedTask(const Stencil& stencil, const ContractionStep& step, int threads)
      : StencilTask(stencil, step, threads), pitch_(stencil.padded_width()) {
    const auto [height, width] = stencil.output;
    const int64_t blocks = stencil.images * ceil_div(stencil.groups, lanes);
    const int64_t fitting = l1_bytes() / int64_t{sizeof(Vector)} / (pitch_ * stencil.strides[0]);
    const int64_t tallest = std::max(fitting, stencil.least_band());
    band_ = ceil_div(height, round_up(ceil_div(height, tallest), ceil_div(this->threads(), blocks)));
    bands_ = ceil_div(height, band_);
    items_ = blocks * bands_;
    rows_ = (band_ - 1) * stencil.strides[0] + stencil.span(0);

    const auto table = [&](const Stencil::Pair& shape, const Stencil::Pair& steps) {
      return offsets_of({{shape[0], shape[1]}, {steps[0] * pitch_ * lanes, steps[1] * lanes}});
    };
    pixels_ = table({rows_, stencil.input[1]}, {1, 1});
    taps_ = table(stencil.kernel, stencil.dilations);
    windows_ = table({band_, width}, stencil.strides);
    windows_.resize(round_up(band_ * width, together));
    image_scratch_ = reserve_for_each_thread(rows_ * pitch_ * sizeof(Vector));
    prepare_epilogue({lanes, band_ * width});
  }

 private:
  /// Windows that are folded at once, and those that are then transposed at once.
  static constexpr int streams = 8, together = std::max(streams, lanes);

  /// The padding at the sides is there already.
  HWY_FLATTEN void stage(const float* planes, int64_t count, int64_t first_row, float* image) const {
    const auto [height, width] = stencil_.input;
    const auto [top, bottom] = steps_inside(first_row, 1, rows_, height);
    const int64_t row_size = pitch_ * lanes, pixels = (bottom - top) * width;
    if (bands_ > 1) {
      std::fill_n(image, top * row_size, neutral(stencil_.fold));
      std::fill(image + bottom * row_size, image + rows_ * row_size, neutral(stencil_.fold));
    }
    planes += (first_row + top) * width;
    image += top * row_size + stencil_.before[1] * lanes;
    for (int64_t at = 0; at < pixels; at += lanes) {
      const Partial wanted(pixels - at);
      Vector square[lanes];
      unrolled<lanes>(
          [&](int64_t i) { square[i] = wanted.load(planes + std::min(i, count - 1) * height * width + at); });
      transpose(square);
      unrolled<lanes>([&](int i) {
        if (at + i < pixels) store(square[i], image + pixels_[at + i]);
      });
    }
  }

  template <Fold fold>
  HWY_INLINE void fold_windows(const float* image, const int64_t* windows, const float* weights,
                               const Partial& planes, Vector* folded) const {
    const float* corners[streams];
    Vector totals[streams];
    unrolled<streams>([&](int i) { corners[i] = image + windows[i], totals[i] = splat(neutral(fold)); });
    const int64_t stride = stencil_.groups;
    for (const int64_t tap : taps_) {
      unrolled<streams>([&](int i) {
        totals[i] = fold_in<fold>(totals[i], load(corners[i] + tap), [&] { return planes.load(weights); });
      });
      if (fold == Fold::weighted) weights += stride;
    }
    unrolled<streams>([&](int i) { folded[i] = totals[i]; });
  }

  template <Fold fold>
  HWY_FLATTEN void fold_band(const float* image, const float* weights, TileShape shape, float* sums) const {
    const Partial planes(shape.rows);
    const int64_t stride = sum_stride_;
    for (int64_t at = 0; at < shape.columns; at += together) {
      Vector folded[together];
      unrolled<together / streams>([&](int64_t i) {
        fold_windows<fold>(image, &windows_[at + i * streams], weights, planes, folded + i * streams);
      });
      unrolled<together / lanes>([&](int64_t square) {
        const int64_t first = at + square * lanes;
        const Partial wanted(std::max<int64_t>(shape.columns - first, 0));
        transpose(folded + square * lanes);
        unrolled<lanes>([&](int i) {
          if (i < shape.rows) wanted.store(folded[square * lanes + i], sums + i * stride + first);
        });
      });
    }
  }

  void run_items(const Frame& frame, int thread, Epilogue::Run& epilogue, int64_t first,
                 int64_t end) const override {
    const auto folder = stencil_.fold == Fold::weighted ? &TransposedTask::fold_band<Fold::weighted>
                        : stencil_.fold == Fold::sum    ? &TransposedTask::fold_band<Fold::sum>
                                                        : &TransposedTask::fold_band<Fold::maximum>;
    auto* image = thread_scratch<float>(frame, thread, image_scratch_);
    std::fill_n(image, rows_ * pitch_ * lanes, neutral(stencil_.fold));
    const auto [height, width] = stencil_.output;
    const int64_t blocks = ceil_div(stencil_.groups, lanes), plane_size = element_count(stencil_.input);
    for (int64_t item = first; item < end; ++item) {
      const int64_t block = item / bands_, top = item % bands_ * band_;
      const Epilogue::Index index = {block / blocks, block % blocks * lanes, top * width};
      const TileShape shape = {std::min<int64_t>(lanes, stencil_.groups - index[1]),
                               std::min(band_, height - top) * width};
      stage(frame.start_of(step_.a) + (index[0] * stencil_.groups + index[1]) * plane_size, shape.rows,
            top * stencil_.strides[0] - stencil_.before[0], image);
      float* sums = sums_at(frame, thread, index);
      (this->*folder)(image, frame.start_of(step_.b) + index[1], shape, sums);
      epilogue.aim(index);
      epilogue.finish(sums, shape);
    }
  }

  int64_t pitch_, band_ = 0, bands_ = 0, rows_ = 0;
  /// Offsets in the padded image: of the input's pixels, of the windows, and of the taps in a window.
  Ints pixels_, windows_, taps_;
  std::size_t image_scratch_ = 0;
};

std::unique_ptr<Task> make_vector_channels(const Stencil& stencil, const ContractionStep& step, int threads) {
  if (stencil.is_nchw()) return std::make_unique<TransposedTask>(stencil, step, threads);
  return std::make_unique<ChannelsLastTask>(stencil, step, threads);
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

std::unique_ptr<Task> make_channels_task(const Stencil& stencil, const ContractionStep& step, int threads) {
  return PLAIT_SIMD_CHOICE(make_vector_channels)(stencil, step, threads);
}

}  // namespace plait::detail::cpu
#endif
