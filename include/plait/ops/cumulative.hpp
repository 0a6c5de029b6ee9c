#pragma once

#include "plait/tensor.hpp"

namespace plait {

struct CumulativeOptions {
  /// Leaves each element out of its own result.
  bool exclusive = false;
  /// Runs from the end of the axis.
  bool reverse = false;
};

/// The sum, or product, of the elements up to each position along `axis`.
Tensor cumulative_sum(const Tensor& x, std::int64_t axis, const CumulativeOptions& options = {}, Site = {});
Tensor cumulative_product(const Tensor& x, std::int64_t axis, const CumulativeOptions& options = {},
                          Site = {});

/// The least, or greatest, of the elements up to each position along `axis`. NaN propagates. With
/// `exclusive`, the first is the far end of the type's range.
Tensor cumulative_min(const Tensor& x, std::int64_t axis, const CumulativeOptions& options = {}, Site = {});
Tensor cumulative_max(const Tensor& x, std::int64_t axis, const CumulativeOptions& options = {}, Site = {});

}  // namespace plait
