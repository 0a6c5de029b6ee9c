#pragma once

#include "plait/tensor.hpp"

// An index from -n to n - 1 is valid; any other fails the run.
namespace plait {

/// How an update meets the element that it lands on. With `set`, the last of several wins. `divide` is for
/// floating point.
enum class ScatterMode : std::uint8_t { set, add, multiply, min, max, subtract, divide };

struct ScatterOptions {
  std::int64_t axis = 0;
  ScatterMode mode = ScatterMode::set;
};

/// `x` with `updates` in the slices that `indices` name. `updates` is shaped as `gather(x, indices, axis)`.
Tensor scatter(const Tensor& x, const Tensor& indices, const Tensor& updates,
               const ScatterOptions& options = {}, Site = {});

/// `x` with each of `updates` at its index along `axis`: NumPy's `put_along_axis`. `updates` is shaped as
/// `gather_along_axis(x, indices, axis)`, and differs from `x` only along that axis.
Tensor scatter_along_axis(const Tensor& x, const Tensor& indices, const Tensor& updates,
                          std::int64_t axis = -1, ScatterMode mode = ScatterMode::set, Site = {});

/// The slices of `x` that the coordinates along the last axis of `indices` name. The first `batch_rank` axes
/// of both go together, and the coordinates count from the axis after those.
Tensor gather_nd(const Tensor& x, const Tensor& indices, std::int64_t batch_rank = 0, Site = {});

/// `x` with `updates` in those slices. `updates` is shaped as `gather_nd(x, indices, batch_rank)`.
Tensor scatter_nd(const Tensor& x, const Tensor& indices, const Tensor& updates, std::int64_t batch_rank = 0,
                  ScatterMode mode = ScatterMode::set, Site = {});

}  // namespace plait
