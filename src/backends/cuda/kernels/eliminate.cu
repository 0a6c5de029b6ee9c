// Gauss-Jordan elimination in place, a matrix to a block. Each column that is cleared holds a column of the
// inverse from then on.
#pragma once

#include "prelude.cu"

/// The first row from `step` on with the largest magnitude in that column. Each warp finds it for itself.
template <class T>
int pivot_row(const T* matrix, Index n, int step) {
  int best = step;
  T largest = -1;
  for (int row = step + threadIdx.x % warp_size; row < n; row += warp_size) {
    const T value = matrix[row * n + step];
    const T magnitude = value == value ? op::abs(value) : T(__uint_as_float(0x7f800000));
    if (magnitude > largest) largest = magnitude, best = row;
  }
  UNROLL for (int distance = 1; distance < warp_size; distance *= 2) {
    const T magnitude = __shfl_xor_sync(all_lanes, largest, distance);
    const int row = __shfl_xor_sync(all_lanes, best, distance);
    if (magnitude > largest || (magnitude == largest && row < best)) largest = magnitude, best = row;
  }
  return best;
}

/// `factors` and `swaps` have room for a column of each matrix.
template <class T>
void eliminate(const T* x, T* inverses, T* determinants, T* factors, i32* swaps, Divisor side) {
  const Index n = side.length, batch = blockIdx.x, threads = blockDim.x;
  T* const matrix = inverses + batch * n * n;
  factors += batch * n;
  swaps += batch * n;
  for (Index i = threadIdx.x; i < n * n; i += threads) matrix[i] = x[batch * n * n + i];
  __syncthreads();

  T determinant = 1;
  for (int step = 0; step < n; ++step) {
    const int best = pivot_row(matrix, n, step);
    const T pivot = matrix[best * n + step];
    for (Index row = threadIdx.x; row < n; row += threads)
      factors[row] = matrix[(row == best ? step : row) * n + step];
    if (threadIdx.x == 0) swaps[step] = best;
    __syncthreads();
    if (pivot == 0) {
      for (Index i = threadIdx.x; i < n * n; i += threads) matrix[i] = __uint_as_float(0x7fc00000);
      if (threadIdx.x == 0) determinants[batch] = 0;
      return;
    }
    determinant *= best == step ? pivot : -pivot;
    for (Index i = threadIdx.x; i < n; i += threads) {
      const T lead = i == step ? T(1) : matrix[best * n + i];
      matrix[best * n + i] = matrix[step * n + i];
      matrix[step * n + i] = lead / pivot;
    }
    __syncthreads();
    for (Index i = threadIdx.x; i < n * n; i += threads) {
      Index row = i;
      const Index column = side.split(row);
      if (row != step)
        matrix[i] = (column == step ? 0 : matrix[i]) - factors[row] * matrix[step * n + column];
    }
    __syncthreads();
  }

  if (threadIdx.x == 0) determinants[batch] = determinant;
  for (Index row = threadIdx.x; row < n; row += threads) {
    T* const own = matrix + row * n;
    for (int step = n - 1; step >= 0; --step) {
      const T held = own[step];
      own[step] = own[swaps[step]];
      own[swaps[step]] = held;
    }
  }
}
