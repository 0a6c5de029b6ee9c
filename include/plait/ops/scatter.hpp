#pragma once

#include "plait/tensor.hpp"

namespace plait {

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
