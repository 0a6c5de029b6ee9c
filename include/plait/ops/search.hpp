#pragma once

#include "plait/tensor.hpp"

namespace plait {

/// Unpack with `auto [values, indices] = ...`, or pick by position.
struct ValuesAndIndices {
  Tensor values = {};
  Tensor indices = {};

  const Tensor& operator[](int index) const;
};

struct SortOptions {
  std::int64_t axis = -1;
  bool descending = false;
};

/// `x` in order along an axis. NaN ranks above infinity, -0 equals +0, and equal elements keep their order.
Tensor sort(const Tensor& x, const SortOptions& options = {}, Site = {});
/// The `i64` positions that `sort` takes its elements from. Asking for both sorts once.
Tensor argsort(const Tensor& x, const SortOptions& options = {}, Site = {});

struct TopKOptions {
  /// A number, or a one-element integer tensor that may be fed.
  Operand axis = -1;
  bool largest = true;
  /// `i64` or `i32`.
  DType index_dtype = i64;
};

/// The `k` best elements along an axis, best first. NaN ranks above infinity, -0 equals +0, and ties go to
/// the lower index. `k` is a number, or a one-element integer tensor that may be fed.
ValuesAndIndices top_k(const Tensor& x, const Operand& k, const TopKOptions& options = {}, Site = {});
/// `top_k` with `largest = false`.
ValuesAndIndices bottom_k(const Tensor& x, const Operand& k, const TopKOptions& options = {}, Site = {});

/// The number of differing bits between each row of `a`, `[...,M,K]`, and each row of `b`, `[...,N,K]`, as
/// `[...,M,N]` of `u32` or `u16`. Followed by `bottom_k` along the last axis, the distances are never stored.
Tensor hamming_distance(const Tensor& a, const Tensor& b, DType dtype = u32, Site = {});

}  // namespace plait
