#pragma once

#include "plait/tensor.hpp"

namespace plait {

struct AttentionOptions {
  /// Broadcasts to the scores, `[...,H,M,N]`. Numbers are added to them; `bool` is true where a key may be
  /// seen.
  Tensor mask = {};
  /// Multiplies the scores. By default `1 / sqrt(D)`.
  std::optional<double> scale = {};
  /// Lets query `i` see only the keys up to `i + query_offset`.
  bool causal = false;
  /// How many of the `N` keys are in use, for a cache that is partly filled. This and the offset are integers
  /// that broadcast to the axes before the heads, and may change from run to run with no new plan.
  Tensor key_length = {};
  /// The position of the first query among the keys; 0 by default. Only for `causal`.
  Tensor query_offset = {};
};

/// `softmax(query @ key' * scale + mask) @ value`, for `query` `[...,H,M,D]`, `key` `[...,G,N,D]` and `value`
/// `[...,G,N,E]`. Each of the `G` heads serves `H / G` neighbouring query heads. A query that may see no key
/// gives zeros.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {}, Site = {});

/// Turns pairs of features along the last axis by angles whose `cosines` and `sines`, `[...,R]`, broadcast
/// against the other axes. Pair `i` is features `i` and `i + R`, or if `interleaved` `2i` and `2i + 1`.
/// Features from `2R` on stay as they are.
Tensor rotary_embedding(const Tensor& x, const Tensor& cosines, const Tensor& sines, bool interleaved = false,
                        Site = {});

/// The usual angles for turning `width` features: `position / base^(2i / width)` along a new last axis, as
/// `f32`.
Tensor rotary_angles(const Tensor& positions, std::int64_t width, double base = 10000, Site = {});

}  // namespace plait
