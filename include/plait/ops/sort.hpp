#pragma once

#include "plait/tensor.hpp"

namespace plait {

struct SortOptions {
  std::int64_t axis = -1;
  bool descending = false;
};

/// `x` in order along an axis. NaN ranks above infinity, -0 equals +0, and equal elements keep their order.
Tensor sort(const Tensor& x, const SortOptions& options = {}, Site = {});
/// The `i64` positions that `sort` takes its elements from. Asking for both sorts once.
Tensor argsort(const Tensor& x, const SortOptions& options = {}, Site = {});

}  // namespace plait
