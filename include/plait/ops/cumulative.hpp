#pragma once

#include "plait/ops/accumulate.hpp"

namespace plait {

/// The least, or greatest, of the elements up to each position along `axis`. NaN propagates. With
/// `exclusive`, the first is the far end of the type's range.
Tensor cumulative_min(const Tensor& x, std::int64_t axis, const CumulativeOptions& options = {}, Site = {});
Tensor cumulative_max(const Tensor& x, std::int64_t axis, const CumulativeOptions& options = {}, Site = {});

}  // namespace plait
