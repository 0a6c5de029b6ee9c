// Depthwise convolutions and poolings of NHWC images, with channels across the vectors.
#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/support/grid.hpp"
#include "backends/cpu/support/machine.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/convolution/stencil_channels.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/convolution/stencil-inl.hpp"
#include "backends/cpu/matmul/epilogue-inl.hpp"
#include "backends/cpu/support/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// Folds the windows of an image whose channels are last. Taps in the padding are skipped.
class WindowFolder {
 public:
  static constexpr int slid = Stencil::slid;

  /// Some of the channels of one image.
  struct Channels {
    const float* image;
    const float* weights;
    int64_t count;
    /// The rows of these two count from output column `first`. The epilogue may be null.
    float* sums;
    const RegisterEpilogue* epilogue;
    int64_t first, sum_stride;
  };

  explicit WindowFolder(const Stencil& stencil) : stencil_(stencil) {
    for (const int axis : {0, 1}) {
      for (int64_t output = 0; output < stencil.output[axis]; ++output)
        inside_[axis].push_back(steps_inside(start(axis, output), stencil.dilations[axis],
                                             stencil.kernel[axis], stencil.input[axis]));
    }
  }

  /// Makes the sums of output row `y`, up to column `end`.
  void fold_row(const Channels& channels, int64_t y, int64_t end) const {
    switch (stencil_.fold) {
      case Fold::weighted: return fold_row<Fold::weighted>(channels, y, end);
      case Fold::sum: return fold_row<Fold::sum>(channels, y, end);
      default: return fold_row<Fold::maximum>(channels, y, end);
    }
  }

  /// The same for the maximum of bytes. Flipping `sign` puts signed ones in the order of unsigned ones.
  HWY_FLATTEN void largest_bytes(const std::uint8_t* image, std::uint8_t sign, int64_t y, int64_t x,
                                 int64_t end, std::uint8_t* __restrict largest) const {
    const int64_t channels = stencil_.groups;
    const hn::ScalableTag<std::uint8_t> bytes;
    const auto width = static_cast<int64_t>(hn::Lanes(bytes));
    for (; x < end; ++x, largest += channels) {
      const auto each_tap = [&](int64_t channel, const auto& visit) {
        for (int64_t row = inside_[0][y].first; row < inside_[0][y].second; ++row) {
          const int64_t corner =
              (start(0, y) + row * stencil_.dilations[0]) * stencil_.input[1] + start(1, x);
          for (int64_t tap = inside_[1][x].first; tap < inside_[1][x].second; ++tap)
            visit(image + (corner + tap * stencil_.dilations[1]) * channels + channel);
        }
      };
      const auto in_vectors = [&](auto tag) {
        const auto step = static_cast<int64_t>(hn::Lanes(tag));
        for (int64_t first = 0; first < channels; first += step) {
          const int64_t channel = std::min(first, channels - step);
          auto best = hn::Zero(tag);
          each_tap(channel, [&](const std::uint8_t* from) {
            best = hn::Max(best, hn::Xor(hn::LoadU(tag, from), hn::Set(tag, sign)));
          });
          hn::StoreU(best, tag, largest + channel);
        }
      };
      channels >= width ? in_vectors(bytes)
      : channels >= 16  ? in_vectors(hn::CappedTag<std::uint8_t, 16>())
                        : in_vectors(hn::CappedTag<std::uint8_t, 1>());
    }
  }

 private:
  int64_t start(int axis, int64_t output) const {
    return output * stencil_.strides[axis] - stencil_.before[axis];
  }

  /// Ends and stores the totals of windows that are `step` apart, from column `x` and `channel`.
  template <int pixels, int vectors, bool is_partial>
  HWY_INLINE static void finish(const Channels& channels, Vector* totals, int64_t x, int64_t step,
                                int64_t channel) {
    const Partial last(channels.count - channel);
    if (channels.epilogue != nullptr) {
      apply_epilogue<vectors, pixels>(
          *channels.epilogue, totals, x - channels.first, channel,
          [&](const float* from, int64_t j) { return is_partial ? last.load(from) : load(from + j * lanes); },
          step);
    }
    float* to = channels.sums + (x - channels.first) * channels.sum_stride + channel;
    const int64_t apart = step * channels.sum_stride;
    unrolled<pixels>([&](int i) {
      unrolled<vectors>([&](int64_t j) {
        is_partial ? last.store(totals[i], to) : store(totals[i * vectors + j], to + j * lanes);
      });
      to = moved(to, apart);
    });
  }

  /// Folds neighbouring windows that have the same taps inside the image, from `channel` on. It takes as many
  /// vectors at a time as hide the latency of the sums, and ends with one that may be partial.
  template <Fold fold, int pixels, int vectors>
  HWY_NOINLINE HWY_FLATTEN void fold_windows(const Channels& channels, int64_t y, int64_t x,
                                             int64_t channel = 0) const {
    const int64_t groups = stencil_.groups, apart = stencil_.strides[1] * groups;
    const int64_t across = stencil_.dilations[1] * groups,
                  down = stencil_.dilations[0] * stencil_.input[1] * groups;
    const float* corner = channels.image + (start(0, y) * stencil_.input[1] + start(1, x)) * groups;
    const auto [top, bottom] = inside_[0][y];
    const auto [left, right] = inside_[1][x];
    constexpr bool is_last = vectors == 1;
    for (; channels.count - channel >= (is_last ? 1 : vectors * lanes); channel += int64_t{vectors} * lanes) {
      const Partial last(channels.count - channel);
      const auto read = [&](const float* from, int64_t j) {
        return is_last ? last.load(from) : load(from + j * lanes);
      };
      Vector totals[pixels * vectors];
      unrolled<pixels * vectors>([&](int i) { totals[i] = splat(neutral(fold)); });
      for (int64_t row = top; row < bottom; ++row) {
        const float* from = corner + row * down + left * across + channel;
        const float* weight = channels.weights + (row * stencil_.kernel[1] + left) * groups + channel;
        for (int64_t tap = left; tap < right; ++tap, from += across, weight += groups) {
          unrolled<pixels * vectors>([&](int i) {
            totals[i] = fold_in<fold>(totals[i], read(from + i / vectors * apart, i % vectors),
                                      [&] { return read(weight, i % vectors); });
          });
        }
      }
      finish<pixels, vectors, is_last>(channels, totals, x, 1, channel);
    }
    if constexpr (!is_last) {
      if (channel < channels.count)
        fold_windows<fold, pixels, std::max(vectors / 4, 1)>(channels, y, x, channel);
    }
  }

  /// Convolves windows that are `stride` taps apart, and loads each pixel once for all that hold it.
  template <int width, int stride, bool is_last = false>
  HWY_NOINLINE HWY_FLATTEN void slide_windows(const Channels& channels, int64_t y, int64_t x,
                                              int64_t channel = 0) const {
    constexpr int vectors = is_last ? 1 : vector_registers / 16, reach = (slid - 1) * stride + width;
    const int64_t groups = stencil_.groups, step = stencil_.dilations[1], across = step * groups;
    const int64_t down = stencil_.dilations[0] * stencil_.input[1] * groups;
    const auto [top, bottom] = inside_[0][y];
    const float* corner =
        channels.image + (start(0, y) * stencil_.input[1] + start(1, x)) * groups + top * down;
    const float* weights = channels.weights + top * width * groups;
    const int64_t left = inside_[1][x].first,
                  right = reach - width + inside_[1][x + (slid - 1) * step].second;
    for (; channels.count - channel >= (is_last ? 1 : vectors * lanes); channel += int64_t{vectors} * lanes) {
      const Partial last(channels.count - channel);
      const auto read = [&](const float* from, int64_t j) {
        return is_last ? last.load(from) : load(from + j * lanes);
      };
      Vector totals[slid * vectors];
      unrolled<slid * vectors>([&](int i) { totals[i] = splat(0); });
      const float *line = corner + channel, *weight = weights + channel;
      for (int64_t row = top; row < bottom; ++row, line += down) {
        Vector factors[width * vectors];
        unrolled<width>([&](int k) {
          unrolled<vectors>([&](int j) { factors[k * vectors + j] = read(weight, j); });
          weight = moved(weight, groups);
        });
        const float* pixel = line;
        unrolled<reach>([&](int at) {
          if ((at >= width / 2 || at >= left) && (at < reach - width / 2 || at < right)) {
            unrolled<vectors>([&](int j) {
              const Vector value = in_register(read(pixel, j));
              unrolled<slid>([&](int i) {
                if (const int k = at - i * stride; k >= 0 && k < width)
                  add_product(totals[i * vectors + j], factors[k * vectors + j], value);
              });
            });
          }
          pixel = moved(pixel, across);
        });
      }
      finish<slid, vectors, is_last>(channels, totals, x, step, channel);
    }
    if constexpr (!is_last) {
      if (channel < channels.count) slide_windows<width, stride, true>(channels, y, x, channel);
    }
  }

  /// Gives the column that it got to. A row's last windows overlap those before them, unless they are few.
  int64_t slide_along_row(const Channels& channels, int64_t y, int64_t end) const {
    static constexpr std::array sliders = {
        &WindowFolder::slide_windows<3, 1>, &WindowFolder::slide_windows<3, 2>,
        &WindowFolder::slide_windows<5, 1>, &WindowFolder::slide_windows<5, 2>,
        &WindowFolder::slide_windows<7, 1>, &WindowFolder::slide_windows<7, 2>};
    const auto slide = sliders.at(stencil_.kernel[1] - 3 + stencil_.strides[1] - 1);
    const int64_t step = stencil_.dilations[1], span = slid * step;
    int64_t x = channels.first;
    for (; end - channels.first >= span && end - x > span / 4; x += span) {
      x = std::min(x, end - span);
      for (int64_t own = x; own < x + step; ++own) (this->*slide)(channels, y, own, 0);
    }
    return x;
  }

  template <Fold fold>
  void fold_row(const Channels& channels, int64_t y, int64_t end) const {
    for (int64_t x = fold == Fold::weighted && slides_ ? slide_along_row(channels, y, end) : channels.first;
         x < end;) {
      const bool are_alike = x + run <= end && inside_[1][x] == inside_[1][x + run - 1];
      are_alike ? fold_windows<fold, run, 2>(channels, y, x) : fold_windows<fold, 1, 8>(channels, y, x);
      x += are_alike ? run : 1;
    }
  }

  static constexpr int run = 4;

  const Stencil& stencil_;
  /// Whether windows have a common width, are one or two taps apart, and have their centres in the image.
  bool slides_ = contains(std::array<int64_t, 3>{3, 5, 7}, stencil_.kernel[1]) &&
                 (stencil_.strides[1] == 1 || (stencil_.strides[1] == 2 && stencil_.dilations[1] == 1)) &&
                 stencil_.before[1] <= stencil_.span(1) / 2 &&
                 start(1, stencil_.output[1] - 1) + stencil_.span(1) / 2 < stencil_.input[1];
  /// For each output row and column, the taps that are inside the image.
  std::array<Table<std::pair<int64_t, int64_t>>, 2> inside_;
};

template <class T>
HWY_FLATTEN void widen(const std::byte* source, int64_t count, float zero_point, float scale, float* to) {
  const T* from = reinterpret_cast<const T*>(source);
  const auto widened = [&](const T* elements) {
    const Vector x = load_widened(elements);
    return std::is_class_v<T> ? x : (hn::ConvertTo(Floats(), bits_of(x)) - splat(zero_point)) * splat(scale);
  };
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) store(widened(from + i), to + i);
  T rest[lanes] = {};
  std::copy(from + i, from + count, rest);
  Partial(count - i).store(widened(rest), to + i);
}

/// An item is a stretch of one output row.
class ChannelsLastTask final : public StencilTask {
 public:
  ChannelsLastTask(const Stencil& stencil, const ContractionStep& step, int threads)
      : StencilTask(stencil, step, threads),
        stretch_(std::min(stencil.output[1],
                          even_part(stencil.output[1], std::max<int64_t>(l1_bytes() / 8 / stencil.groups, 32),
                                    WindowFolder::slid))) {
    items_ = stencil.images * stencil.output[0] * ceil_div(stencil.output[1], stretch_);
    prepare_epilogue({stretch_, stencil.groups}, stencil.fold == Fold::weighted);
    if (stencil.source == f32) return;
    if (stencil.fold == Fold::maximum) {
      band_ = reserve_for_each_thread(stretch_ * stencil.groups);
      return;
    }
    band_rows_ =
        std::min(std::max(l2_bytes() / 8 / int64_t{sizeof(float)} / row_length(), 2 * stencil.span(0)),
                 stencil.input[0]);
    band_ = reserve_for_each_thread(band_rows_ * row_length() * sizeof(float));
  }

 private:
  /// The rows of narrow images, counted through all of them, that a thread has widened.
  struct Band {
    int64_t first = 0, end = 0;
  };

  int64_t row_length() const { return stencil_.input[1] * stencil_.groups; }

  /// Where the image of an output row would start, of which at least the rows under its windows are at hand.
  const float* image_for(const Frame& frame, int thread, int64_t row, int64_t last_row, Band& band) const {
    const int64_t height = stencil_.input[0], start = row / stencil_.output[0] * height;
    if (stencil_.source == f32) return frame.start_of(step_.a) + start * row_length();
    const auto under = [&](int64_t output, int64_t tap) {
      const int64_t y = output % stencil_.output[0] * stencil_.strides[0] - stencil_.before[0] + tap;
      return output / stencil_.output[0] * height + std::clamp<int64_t>(y, 0, height);
    };
    auto* rows = thread_scratch<float>(frame, thread, band_);
    if (const int64_t first = under(row, 0); under(row, stencil_.span(0)) > band.end) {
      band = {first, std::min(first + band_rows_, under(last_row, stencil_.span(0)))};
      const DType type = stencil_.source;
      const float* numbers = frame.start_of(step_.b) + stencil_.taps() * stencil_.groups;
      (type == u8    ? widen<std::uint8_t>
       : type == i8  ? widen<std::int8_t>
       : type == f16 ? widen<Float16>
                     : widen<BFloat16>)(frame.addresses[step_.a.buffer] +
                                            (step_.a.offset + first * row_length()) * size_of(type),
                                        (band.end - first) * row_length(), is_half(type) ? 0 : numbers[0],
                                        is_half(type) ? 1 : numbers[stencil_.groups], rows);
    }
    return rows + (start - band.first) * row_length();
  }

  void pool_bytes(const Frame& frame, int thread, int64_t row, int64_t start, int64_t stop,
                  float* sums) const {
    const int64_t height = stencil_.output[0], channels = stencil_.groups;
    const auto* image = reinterpret_cast<const std::uint8_t*>(frame.addresses[step_.a.buffer]) +
                        step_.a.offset + row / height * stencil_.input[0] * row_length();
    const std::uint8_t sign = stencil_.source == i8 ? 0x80 : 0;
    auto* largest = thread_scratch<std::uint8_t>(frame, thread, band_);
    folder_.largest_bytes(image, sign, row % height, start, stop, largest);
    for (int64_t x = 0; x < stop - start; ++x)
      widen<std::uint8_t>(reinterpret_cast<std::byte*>(largest + x * channels), channels, sign, 1,
                          sums + x * sum_stride_);
  }

  void run_items(const Frame& frame, int thread, Epilogue::Run& epilogue, int64_t first,
                 int64_t end) const override {
    const auto [height, width] = stencil_.output;
    const int64_t stretches = ceil_div(width, stretch_), channels = stencil_.groups;
    Band band;
    for (int64_t item = first; item < end; ++item) {
      frame.check_cancelled();
      const int64_t row = item / stretches, start = item % stretches * stretch_,
                    stop = std::min(start + stretch_, width);
      const Epilogue::Index index = {0, row * width + start, 0};
      float* sums = sums_at(frame, thread, index);
      epilogue.aim(index);
      if (stencil_.fold == Fold::maximum && stencil_.source != f32) {
        pool_bytes(frame, thread, row, start, stop, sums);
      } else {
        const float* image = image_for(frame, thread, row, (end - 1) / stretches, band);
        folder_.fold_row(
            {image, frame.start_of(step_.b), channels, sums, epilogue.in_registers(), start, sum_stride_},
            row % height, stop);
      }
      epilogue.finish(sums, {stop - start, channels});
    }
  }

  WindowFolder folder_{stencil_};
  int64_t stretch_, band_rows_ = 0;
  std::size_t band_ = 0;
};

std::unique_ptr<Task> make_vector_channels(const Stencil& stencil, const ContractionStep& step, int threads) {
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
