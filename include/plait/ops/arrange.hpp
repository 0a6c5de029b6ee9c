#pragma once

#include <vector>

#include "plait/tensor.hpp"

// Joining, filling and indexing. An index from -n to n - 1 is valid; any other fails the run.
namespace plait {

/// Joins tensors along an axis that they have.
Tensor concat(const std::vector<Tensor>& tensors, std::int64_t axis = 0, Site = {});
/// Joins tensors along a new axis.
Tensor stack(const std::vector<Tensor>& tensors, std::int64_t axis = 0, Site = {});
/// `x` with `update` in place of as many elements of `axis`, from `start`: a number or an integer scalar.
Tensor slice_update(const Tensor& x, const Tensor& update, std::int64_t axis, const Operand& start,
                    Site = {});
/// The type and shape of `x`, filled with one number.
Tensor full_like(const Tensor& x, const Operand& value, Site = {});
/// The lengths of the axes, as `i64`.
Tensor shape_of(const Tensor& x, Site = {});

/// The slices of `axis` that `indices` name: NumPy's `take`.
Tensor gather(const Tensor& x, const Tensor& indices, std::int64_t axis = 0, Site = {});
/// For each element of `indices`, the element of `x` at that position along `axis`: NumPy's
/// `take_along_axis`.
Tensor gather_along_axis(const Tensor& x, const Tensor& indices, std::int64_t axis = -1, Site = {});
/// A new last axis of length `depth` that is 1 at each index and 0 elsewhere.
Tensor one_hot(const Tensor& indices, std::int64_t depth, DType dtype = f32, Site = {});

}  // namespace plait
