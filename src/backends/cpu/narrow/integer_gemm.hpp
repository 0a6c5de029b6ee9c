#pragma once

#include <cstddef>
#include <cstdint>

#include "plait/dtype.hpp"

// The inner loops of exact products of integers, and of those of `bf16` that work in the same way.
namespace plait::detail::cpu {

using std::int64_t;

/// `c = a @ b`, wrapping at 32 bits. Each step of the depth is one row of words of `b`, and as many
/// neighbours in `a` as a word has weights.
struct IntegerProduct {
  int64_t rows, columns, steps;
  /// Those of row `i` at step `k` are `row_offsets[i] + step_offsets[k]` bytes on.
  const std::byte* a;
  const int64_t* row_offsets;
  const int64_t* step_offsets;
  /// Panels of an exact `WeightFormat`.
  const std::uint32_t* b;
  int64_t panel_words;
  /// Written in whole vectors.
  std::int32_t* c;
  int64_t c_stride;
};

struct IntegerGemm {
  /// What `multiply_bytes` reads `a` as: `u8` or `i8`.
  DType input;
  /// The depth of `a` must come in runs of this many neighbours.
  int64_t depth_unit;
  int64_t strip_rows;
  /// Roughly, for each lane of a vector.
  double products_per_cycle;
  void (*multiply_bytes)(const IntegerProduct& product);
  /// These read `a` as `i16`. They are null unless `multiply_bytes` can saturate, and so is not far ahead.
  void (*multiply_byte_pairs)(const IntegerProduct& product);
  void (*multiply_shorts)(const IntegerProduct& product);
  /// Its sums are the bits of `f32`. Null unless `has_fast_bf16`.
  void (*multiply_bf16)(const IntegerProduct& product);
};

const IntegerGemm& integer_gemm();

}  // namespace plait::detail::cpu
