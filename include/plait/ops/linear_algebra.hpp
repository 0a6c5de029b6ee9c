#pragma once

#include <string>
#include <vector>

#include "plait/tensor.hpp"

// A matrix is the last two axes, and any before them are a batch.
namespace plait {

/// The matrix product over the last two axes, with NumPy's rules for vectors and batch axes.
Tensor matmul(const Tensor& a, const Tensor& b, Site = {});

/// The sum of products that `equation` spells, as in NumPy: "bij,bjk->bik". Operands are multiplied from left
/// to right.
Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands, Site = {});

/// By elimination with partial pivoting. A matrix that meets a pivot of 0 gives NaN.
Tensor inverse(const Tensor& x, Site = {});
/// The gradient at a singular matrix is NaN.
Tensor determinant(const Tensor& x, Site = {});

/// Keeps `lower` diagonals below the main one and `upper` above it, and zeroes the rest. A negative count
/// keeps that whole triangle.
Tensor band_part(const Tensor& x, std::int64_t lower, std::int64_t upper, Site = {});

/// With `coo` each value has a row and a column. With `csr` the values are sorted by row, and `rows` holds
/// where each row's start, then their number. `csc` does the same with `columns`.
enum class SparseFormat : std::uint8_t { coo, csr, csc };

/// A sparse matrix with `row_count` rows times `dense`, `[K,N]`. `values`, `rows` and `columns` are lists.
/// Values at one position add up, and a position outside the matrix fails the run.
Tensor sparse_matmul(const Tensor& values, const Tensor& rows, const Tensor& columns, const Tensor& dense,
                     std::int64_t row_count, SparseFormat format = SparseFormat::coo, Site = {});

}  // namespace plait
