// One row times quantised weights in integers, which spares turning every level into a number.
//
// A stretch of the row is written as whole multiples of one power of two, in four signed bytes each. Those
// digits are columns of the other factor, where one row leaves seven to spare. Nothing is rounded: a stretch
// whose magnitudes lie too far apart, or that is not finite, stays as it is and is multiplied as numbers.
#pragma once

#include "thin_weights.cu"

template <class Plan>
struct alignas(16) Stretch {
  using T = typename Plan::T;
  using Format = Levels<Plan>;
  static constexpr int depth = 256;

  union {
    /// By 32 of the depth, then by digit, swizzled against bank conflicts, and then as the levels' words.
    uint2 digits[depth / 32][4][4];
    T numbers[depth];
  };
  /// What the lowest digit counts, or 0 for numbers.
  f32 unit;

  static int lane() { return threadIdx.x % warp_size; }

  /// By a warp, from the `numbers` or from elsewhere in shared memory, where `length` are left.
  void set(const T* source, int length) {
    Pack<T, 2> pairs[4] = {};
    const auto place = [](int i) { return lane() / 4 * 32 + 8 * i + lane() % 4 * 2; };
    UNROLL for (int i = 0; i < 4; ++i) {
      if (place(i) < length) pairs[i] = load<2>(source + place(i));
    }
    constexpr int top_bit = 29, fraction_bits = is_same<T, f16> ? 10 : 7;
    f32 values[8];
    u32 highest = 0, lowest = ~0u;
    UNROLL for (int i = 0; i < 8; ++i) {
      values[i] = widen(pairs[i / 2].lanes[i % 2]);
      const u32 magnitude = __float_as_uint(values[i]) & 0x7fffffff;
      highest = max(highest, magnitude), lowest = min(lowest, magnitude - 1);  // Zeros wrap around.
    }
    const u32 exponent = max(__reduce_max_sync(all_lanes, highest) >> 23, top_bit + 1);
    if (exponent == 255 ||
        (__reduce_min_sync(all_lanes, lowest) >> 23) + top_bit - fraction_bits < exponent) {
      UNROLL for (int i = 0; i < 4; ++i) store(numbers + place(i), pairs[i]);
      unit = 0;
      return;
    }
    __syncwarp();
    unit = __uint_as_float(exponent - top_bit << 23);
    const f32 inverse = __uint_as_float(254 + top_bit - exponent << 23);
    u32 words[2][4];
    UNROLL for (int side = 0; side < 2; ++side) {
      // The offset carries so that every byte is signed.
      const auto whole = [&](int i) {
        return __float2int_rn(values[i] * inverse) + 0x80808080u ^ 0x80808080u;
      };
      const int first = Plan::bits == 4 ? 2 * side : 4 * side, second = first + 16 / Plan::bits;
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 pick = i < 2 ? 0x5140 : 0x7362;
        words[side][i] =
            __byte_perm(__byte_perm(whole(first), whole(second), pick),
                        __byte_perm(whole(first + 1), whole(second + 1), pick), i % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
    UNROLL for (int i = 0; i < 4; ++i)
        digits[lane() / 4][i ^ lane() / 4 % 4][lane() % 4] = {words[0][i], words[1][i]};
  }

  /// As `ThinWeights::multiply_row`, for the span that starts at `start`.
  template <class Weights>
  void multiply(const Weights& weights, const u8* memory, int start, f32 (&sums)[2]) const {
    if (unit == 0) return weights.multiply_row(memory, numbers + start, sums);
    constexpr int halves = Weights::halves;
    // Of each 64 of the depth, a lane sums two digits of the first 32 or of the second.
    const int own = lane() % 4 / 2;
    f32 counts[2] = {};
    u32 words[4];
    UNROLL for (int k = 0; k < Format::span_depth; k += 64) {
      u32 levels[2][4];
      UNROLL for (int side = 0; side < 2; ++side) {
        if (Plan::bits == 8 || side == 0)
          weights.load_pieces(shared_address(memory), (k + 32 * side) * Plan::bits / 128, words);
        UNROLL for (int j = 0; j < 4; ++j) levels[side][j] =
            Plan::bits == 8 ? words[j] : words[2 * side + j % 2] >> j / 2 * 4 & 0x0f0f0f0f;
      }
      const uint2 both = (&digits[(start + k) / 32][0][0])[lane() ^ lane() / 16 * 4 ^ k / 32 % 4 * 4];
      UNROLL for (int half = 0; half < halves; ++half) {
        const uint2 inputs = halves == 1 ? both : half_of(both, half);
        const u32 each = (Plan::has_zeros ? 1 : u8(-weights.common_zero)) * 0x01010101u;
        const int4 offsets = multiply_bytes<true>({each, each, each, each}, inputs);
        const int4 first = multiply_bytes<false>(levels[0], inputs, Plan::has_zeros ? int4{} : offsets),
                   second = multiply_bytes<false>(levels[1], inputs, Plan::has_zeros ? int4{} : offsets);
        const int products[] = {own == 0 ? first.x + 256 * first.y : second.x + 256 * second.y,
                                own == 0 ? first.z + 256 * first.w : second.z + 256 * second.w};
        UNROLL for (int i = 0; i < 2; ++i) {
          const auto* const parameter = weights.parameters_of(memory, 8 * i) +
                                        Format::group_at(k + 16 * half) + own * Format::group_at(32);
          int product = products[i];
          if constexpr (Plan::has_zeros)
            product -= int(widen(parameter[Plan::groups])) * (offsets.x + 256 * offsets.y);
          counts[i] =
              Plan::groups > 0 ? fma(f32(product), widen(*parameter), counts[i]) : counts[i] + f32(product);
        }
      }
    }
    UNROLL for (int i = 0; i < 2; ++i) sums[i] =
        fma(counts[i], lane() % 2 == 0 ? unit : unit * 65536, sums[i]);
  }

 private:
  /// The digits of 16 of their 32 elements.
  static uint2 half_of(uint2 all, int half) {
    const u32 mask = 0x00ff00ffu << 8 * half;
    return Plan::bits == 4 ? uint2{all.x & mask, all.y & mask}
           : half == 0     ? uint2{all.x, 0}
                           : uint2{0, all.y};
  }
};
