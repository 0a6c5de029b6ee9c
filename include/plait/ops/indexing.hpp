#pragma once

#include "plait/tensor.hpp"

// An index from -n to n - 1 is valid; any other fails the run.
namespace plait {

/// The slices of `axis` that `indices` name: NumPy's `take`.
Tensor gather(const Tensor& x, const Tensor& indices, std::int64_t axis = 0, Site = {});
/// For each element of `indices`, the element of `x` at that position along `axis`: NumPy's
/// `take_along_axis`.
Tensor gather_along_axis(const Tensor& x, const Tensor& indices, std::int64_t axis = -1, Site = {});
/// The slices of `x` that the coordinates along the last axis of `indices` name. The first `batch_rank` axes
/// of both go together, and the coordinates count from the axis after those.
Tensor gather_nd(const Tensor& x, const Tensor& indices, std::int64_t batch_rank = 0, Site = {});

/// How an update meets the element that it lands on. With `set`, the last of several wins. `divide` is for
/// floating point.
enum class ScatterMode : std::uint8_t { set, add, multiply, min, max, subtract, divide };

/// `x` with `updates` in the slices that `indices` name. `updates` is shaped as `gather(x, indices, axis)`.
Tensor scatter(const Tensor& x, const Tensor& indices, const Tensor& updates, std::int64_t axis = 0,
               ScatterMode mode = ScatterMode::set, Site = {});
/// `x` with each of `updates` at its index along `axis`: NumPy's `put_along_axis`. `updates` is shaped as
/// `gather_along_axis(x, indices, axis)`, and differs from `x` only along that axis.
Tensor scatter_along_axis(const Tensor& x, const Tensor& indices, const Tensor& updates,
                          std::int64_t axis = -1, ScatterMode mode = ScatterMode::set, Site = {});
/// `x` with `updates` in the slices that `gather_nd` would read, and shaped as its result.
Tensor scatter_nd(const Tensor& x, const Tensor& indices, const Tensor& updates, std::int64_t batch_rank = 0,
                  ScatterMode mode = ScatterMode::set, Site = {});

/// `x` with `update` in place of as many elements of `axis`, from `start`: a number or an integer scalar.
Tensor slice_update(const Tensor& x, const Tensor& update, std::int64_t axis, const Operand& start,
                    Site = {});

/// A new last axis of length `depth` that is 1 at each index and 0 elsewhere.
Tensor one_hot(const Tensor& indices, std::int64_t depth, DType dtype = f32, Site = {});

}  // namespace plait
