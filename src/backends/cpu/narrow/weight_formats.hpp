#pragma once

#include <array>

#include "ir/attributes.hpp"

// How weights that are not `f32` lie in memory. Every format is made of 32-bit words, each of which holds
// neighbours along the depth, the first in its low bits. A vector of words is then as many columns, and no
// kernel moves anything between lanes.
namespace plait::detail::cpu {

enum class WeightFormat : std::uint8_t {
  /// Processors convert neighbours, so in a vector's worth of words all first weights come before the second.
  f16,
  bf16,
  /// Unsigned, and standing for `(level - zero point) * scale`.
  levels8,
  levels4,
  /// Nibbles as in `levels4`, and one or two more bits each. Only for activations that are rounded.
  levels5,
  levels6,
  /// Signed, for exact sums in `i32`.
  bytes,
  /// Bytes for an operand of `i16`. Their pairs lie as the weights of `f16` do.
  byte_pairs,
  shorts,
};

struct FormatTraits {
  int bits;
  bool has_scales;
  bool is_exact;
  /// A chunk starts with rows of these. A word serves the next few words of nibbles: each of its bytes has
  /// the bits for the low and then the high nibble of that byte of each.
  int high_bits;

  constexpr int per_word() const { return 32 / bits; }
};

constexpr FormatTraits traits_of(WeightFormat format) {
  constexpr auto table = std::to_array<FormatTraits>({
      {.bits = 16},
      {.bits = 16},
      {.bits = 8, .has_scales = true},
      {.bits = 4, .has_scales = true},
      {.bits = 4, .has_scales = true, .high_bits = 1},
      {.bits = 4, .has_scales = true, .high_bits = 2},
      {.bits = 8, .is_exact = true},
      {.bits = 8, .is_exact = true},
      {.bits = 16, .is_exact = true},
  });
  return table.at(static_cast<std::size_t>(format));
}

/// The depth that a kernel sums before it scales. Eight products of 4 by 8 bits, in pairs, still fit 16 bits.
inline constexpr int64_t chunk_depth = 32;

/// Packed weights are `u32 [panel, row, width]`. For each block of the depth, a panel has its scales in `f32`
/// or `f16` and its zero points in `f32`, where there are any, and then the rows of words.
///
/// A panel of `bytes` ends with what x86 needs without VNNI, where products are first added in 16 bits. One
/// byte says how many rows are added so: 1, or 2 if the weights are small. Then a byte for each such group of
/// rows counts the groups from there, up to 255, that cannot saturate whatever the other operand.
struct Packing {
  WeightFormat format;
  int64_t depth, columns, block_size;
  /// Without a row of zero points, all blocks have this one.
  std::optional<int64_t> zero_point = 0;
  /// Whether the other operand is rounded to 8 bits, a chunk at a time. For `bf16`, whether it has that type
  /// too.
  bool rounds_activations = false;
  bool has_half_scales = false;

  static Packing of(const Attributes& attributes);
  Attributes attributes() const;
};

/// The sizes that follow from a `Packing` on this machine.
struct PanelLayout : Packing {
  explicit PanelLayout(const Packing& packing);

  int64_t width, blocks;
  /// A block is padded to whole chunks, or if it is shorter than one, to whole words.
  int64_t chunks_in_block, rows_in_chunk, high_rows_in_chunk;
  int64_t scale_words, header_words, word_rows, panel_rows;

  int64_t panel_words() const { return panel_rows * width; }
  int64_t block_words() const { return header_words + word_rows * width; }
};

}  // namespace plait::detail::cpu
