// What Winograd's convolution and its filter's gradient share, compiled once for each instruction set.
#if defined(PLAIT_WINOGRAD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_WINOGRAD_INL
#undef PLAIT_WINOGRAD_INL
#else
#define PLAIT_WINOGRAD_INL
#endif

#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/support/grid.hpp"
#include "backends/cpu/support/machine.hpp"
#include "backends/cpu/support/simd-inl.hpp"
#include "backends/shared/convolution.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// The points are 0, 1, -1 and infinity; or 0, p, -p, q, -q and infinity. These round less than 1 and 2
/// would.
constexpr float p = 0.625F, q = 1.5F;
constexpr int taps = 9;

/// The bits of a magnitude are in its order, with NaN above all.
HWY_INLINE WordVector larger_magnitude(WordVector largest, Vector x) {
  return hn::Max(largest, bits_of(hn::Abs(x)));
}
HWY_INLINE float largest_lane(WordVector magnitudes) {
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(Words(), magnitudes)));
}

/// Works in place, on every `step`-th vector.
template <int tile, int step>
HWY_INLINE void to_points(Vector* d) {
  const auto at = [&](int64_t i) -> Vector& { return d[i * step]; };
  if constexpr (tile == 2) {
    const Vector d1 = at(1), d2 = at(2);
    at(0) = d2 - at(0), at(1) = d2 + d1, at(2) = d2 - d1, at(3) = at(3) - d1;
  } else {
    const auto outer = [](Vector a, Vector b, Vector c) {
      return hn::MulAdd(a, splat(p * p * q * q), hn::NegMulAdd(b, splat(p * p + q * q), c));
    };
    const Vector even_p = hn::NegMulAdd(at(2), splat(q * q), at(4)),
                 odd_p = hn::NegMulAdd(at(1), splat(q * q), at(3));
    const Vector even_q = hn::NegMulAdd(at(2), splat(p * p), at(4)),
                 odd_q = hn::NegMulAdd(at(1), splat(p * p), at(3));
    at(0) = outer(at(0), at(2), at(4)), at(5) = outer(at(1), at(3), at(5));
    at(1) = hn::MulAdd(odd_p, splat(p), even_p), at(2) = hn::NegMulAdd(odd_p, splat(p), even_p);
    at(3) = hn::MulAdd(odd_q, splat(q), even_q), at(4) = hn::NegMulAdd(odd_q, splat(q), even_q);
  }
}

/// Evaluates some neighbouring channels of the tiles of images at the points.
template <int tile>
class TileReader {
 public:
  static constexpr int side = tile + 2, points = side * side;

  TileReader(const Stencil& stencil, int64_t channels) : stencil_(stencil), channels_(channels) {
    zeros_.resize(channels);
  }

  /// False if the tile must be computed directly. Its pixels are then copied as they are.
  HWY_FLATTEN bool transform(const float* images, int64_t index, float* to, int64_t stride) const {
    const auto [height, width] = stencil_.input;
    const int64_t image = index / tiles_across_ / tiles_down_;
    const int64_t top = index / tiles_across_ % tiles_down_ * tile - stencil_.before[0];
    const int64_t left = index % tiles_across_ * tile - stencil_.before[1];
    const int64_t apart = stencil_.group_inputs;
    const float* corner = images + ((image * height + top) * width + left) * apart;
    Patch pixels;
    unrolled<points>([&](int i) { pixels[i] = corner + (i / side * width + i % side) * apart; });
    if (top < 0 || top + side > height || left < 0 || left + side > width) {
      for (int i = 0; i < points; ++i) {
        const int64_t y = top + i / side, x = left + i % side;
        if (y < 0 || y >= height || x < 0 || x >= width) pixels[i] = zeros_.data();
      }
    }
    WordVector largest = splat_word(0);
    for (int64_t channel = 0; channel < channels_; channel += lanes) {
      const Partial partial(channels_ - channel);
      Vector d[points];
      unrolled<side>([&](int row) {
        unrolled<side>([&](int i) { d[row * side + i] = partial.load(pixels[row * side + i] + channel); });
        WordVector in_row = splat_word(0);
        unrolled<side>([&](int i) { in_row = larger_magnitude(in_row, d[row * side + i]); });
        largest = hn::Max(largest, in_row);
        if (is_large_) unrolled<tile>([&](int i) { prefetch(pixels[row * side + i] + channel + ahead_); });
        to_points<tile, 1>(d + row * side);
      });
      unrolled<side>([&](int column) {
        to_points<tile, side>(d + column);
        unrolled<side>(
            [&](int i) { store(d[i * side + column], to + (i * side + column) * stride + channel); });
      });
    }
    const TileShape outputs = {std::min<int64_t>(tile, stencil_.output[0] - top - stencil_.before[0]),
                               std::min<int64_t>(tile, stencil_.output[1] - left - stencil_.before[1])};
    if (is_even(pixels, largest_lane(largest), outputs)) return true;
    for (int i = 0; i < points; ++i) std::copy_n(pixels[i], channels_, to + i * stride);
    return false;
  }

 private:
  using Patch = std::array<const float*, points>;

  /// Whether some channel of a pixel is at least this large.
  HWY_INLINE bool reaches(const float* pixel, float magnitude) const {
    for (int64_t channel = 0; channel < channels_; channel += lanes) {
      if (!hn::AllFalse(Floats(), hn::Ge(hn::Abs(Partial(channels_ - channel).load(pixel + channel)),
                                         splat(magnitude))))
        return true;
    }
    return false;
  }

  /// Whether the windows of a tile's first `outputs` can bear rounding in proportion to `largest`.
  HWY_INLINE bool is_even(const Patch& pixels, float largest, TileShape outputs) const {
    if (largest == 0) return true;
    const float least = largest * winograd_least_share;
    if (!(least > 0 && largest < winograd_largest_input)) return false;
    const auto is_large = [&](int y, int x) { return reaches(pixels[y * side + x], least); };
    // Every window holds one of the four pixels in the middle.
    constexpr int middle = tile / 2;
    if (is_large(middle, middle) && is_large(middle, middle + 1) && is_large(middle + 1, middle) &&
        is_large(middle + 1, middle + 1))
      return true;
    for (int y = 0; y < outputs.rows; ++y) {
      for (int x = 0; x < outputs.columns; ++x) {
        bool holds_one = false;
        for (int tap = 0; tap < taps && !holds_one; ++tap) holds_one = is_large(y + tap / 3, x + tap % 3);
        if (!holds_one) return false;
      }
    }
    // A lone outlier can lie in every window, and would still drown the rest of one where its weight is
    // small.
    return std::ranges::count_if(pixels, [&](const float* pixel) { return reaches(pixel, least); }) >= 4;
  }

  Stencil stencil_;
  int64_t channels_, tiles_down_ = ceil_div(stencil_.output[0], tile),
                     tiles_across_ = ceil_div(stencil_.output[1], tile);
  /// Whether the images come from beyond the second-level cache, and are worth fetching ahead.
  bool is_large_ = stencil_.images * stencil_.input[0] * stencil_.input[1] * stencil_.group_inputs *
                       int64_t{sizeof(float)} >
                   l2_bytes() / 2;
  /// To what a later tile adds: the one after next, unless few channels make tiles too brief.
  int64_t ahead_ =
      (side + tile * std::max<int64_t>(64 / std::max<int64_t>(channels_, 16), 1)) * stencil_.group_inputs;
  Table<float> zeros_;
};

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
