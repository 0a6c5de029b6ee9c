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

/// How an update meets the element that it lands on. With `set`, the last of several wins.
enum class ScatterMode : std::uint8_t { set, add, multiply, min, max };

struct ScatterOptions {
  std::int64_t axis = 0;
  ScatterMode mode = ScatterMode::set;
};

/// `x` with `updates` in the slices that `indices` name. `updates` is shaped as `gather(x, indices, axis)`.
/// An index from -n to n - 1 is valid; any other fails the run.
Tensor scatter(const Tensor& x, const Tensor& indices, const Tensor& updates,
               const ScatterOptions& options = {}, Site = {});

}  // namespace plait
