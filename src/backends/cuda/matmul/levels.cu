// Quantised weights as `gpu/levels.hpp` lays them out, which become numbers only in registers.
//
// `Format` gives the 16-bit type `T`, the `bits` of a level, the `groups` of a span that each have a scale,
// the type `Parameter` of those, whether it `has_zeros` too, and whether it instead `is_centred` on 128.
#pragma once

#include "prelude.cu"

/// A line of weights is cut into spans of this many bytes.
constexpr int span_bytes = 128;

template <class Format>
struct Levels {
  using T = typename Format::T;
  static constexpr int span_depth = 8 * span_bytes / Format::bits;
  static constexpr int count = Format::groups * (1 + Format::has_zeros);
  static constexpr int parameter_bytes = count * sizeof(typename Format::Parameter);
  using Parameters = Pack<typename Format::Parameter, greatest(count, 1)>;

  static int group_at(int k) { return k * Format::groups / span_depth; }

  /// The `i`-th two levels of a word, less `zero`. A level in the low bits of a power of two is added to it,
  /// which is cheaper than a conversion.
  static u32 pair(u32 word, int i, f32 zero) {
    constexpr f32 lift = is_same<T, f16> ? 1024 : 128;
    const u32 shifted = word >> Format::bits * i;
    const auto both = [](f32 value) { return Pair<T>{round_pair<T>(value, value)}; };
    if constexpr (is_same<T, bf16> && Format::bits == 8) {
      // Only seven bits fit. The eighth, inverted, doubles what is taken off.
      const Pair<T> centred = lifted<0xea>(shifted, 0x007f007f).subtract(lifted<0xae>(shifted, 0x00800080));
      return Format::is_centred ? centred.bits : centred.subtract(both(zero - lift)).bits;
    } else {
      const Pair<T> level = lifted<0xea>(shifted, Format::bits == 4 ? 0x000f000f : 0x00ff00ff);
      if constexpr (is_same<T, bf16> && Format::has_zeros)
        return level.subtract(both(lift)).subtract(both(zero)).bits;
      return level.subtract(both(lift + zero)).bits;
    }
  }

 private:
  /// With the table 0xea that is `word & mask | lift`, and with 0xae `~word & mask | lift`.
  template <int table>
  static Pair<T> lifted(u32 word, u32 mask) {
    constexpr u32 lift = is_same<T, f16> ? 0x64006400 : 0x43004300;
    asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(word) : "r"(mask), "n"(lift), "n"(table));
    return {word};
  }
};

/// Writes the eight weights of a line from `k` on. `scale` is the whole line's.
template <class Format>
void expand_levels(const u32* line, const typename Format::Parameter* parameters, Index k, f32 scale,
                   f32 zero, typename Format::T* weights) {
  using T = typename Format::T;
  constexpr int piece_depth = 128 / Format::bits;
  const int group = Levels<Format>::group_at(k % Levels<Format>::span_depth);
  if constexpr (Format::groups > 0) scale = widen(parameters[group]);
  if constexpr (Format::has_zeros) zero = widen(parameters[Format::groups + group]);
  Pack<u32, 4> words = load<4>(line + k / piece_depth * 4);
  UNROLL for (u32& word : words.lanes) {
    const auto two = bit_cast<Pack<T, 2>>(Levels<Format>::pair(word, k % piece_depth / 8, zero));
    word = round_pair<T>(widen(two.lanes[0]) * scale, widen(two.lanes[1]) * scale);
  }
  store(reinterpret_cast<u32*>(weights), words);
}
