#pragma once

#include "backends/gpu/vectors.hpp"

// Quantised weights on a GPU. One buffer of words holds them, for a few rows and for many.
//
// First come the unsigned levels, a line for each column, padded to whole spans. Word `p` of each 16 bytes
// has levels `2p` and `2p + 1` of every 8, in its low and its high half. Then come the parameters, by span
// and by column: the scales of the span's groups, and any zero points.
namespace plait::detail::gpu {

inline constexpr int64_t span_bytes = 128;

struct LevelFormat {
  /// Of the numbers that are multiplied.
  DType dtype = f16;
  /// 16 for plain weights.
  int64_t bits = 16;
  /// In a span. None if each column has one scale, which is applied afterwards.
  int64_t groups = 0;
  DType parameter = f32;
  bool has_zeros = false;
  int64_t common_zero = 0;

  static LevelFormat of(const Attributes& attributes);
  Attributes attributes() const;

  int64_t span_depth() const { return 8 * span_bytes / bits; }
  int64_t line_bytes(int64_t depth) const { return ceil_div(depth, span_depth()) * span_bytes; }
  int64_t parameter_bytes() const { return groups * (has_zeros ? 2 : 1) * bytes_in(parameter); }
};

struct PackedLevels {
  LevelFormat format;
  /// The scales are `f32 [N]`, and are there if the format has no groups.
  Tensor words, scales;

  /// Of a "quantized_matmul" that is to multiply in `dtype`, if its blocks fit the spans.
  static std::optional<PackedLevels> of(const Call& call, DType dtype);
  /// That call as a contraction with a `packing`.
  Tensor product(const Call& call) const;
};

}  // namespace plait::detail::gpu
