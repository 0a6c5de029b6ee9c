// A tiled product of two strided factors, with an epilogue. It serves the products that are too small for
// cuBLASLt to pay off, and those whose indices span several axes, such as convolutions.
//
// A block computes `rows` by `columns` results, and each thread 4 by 4 of them. A small tile has more threads
// than that needs, so they form slices that share the depth, and add up their sums at the end.
#pragma once

#include "prelude.cu"

/// The three functions map an index to a distance from `data`. `along_depth` says which way memory runs.
template <bool along_depth_, class T, class Batch, class Free, class Depth>
struct Factor {
  static constexpr bool along_depth = along_depth_;
  using Element = T;

  const T* data;
  Batch batch;
  Free free;
  Depth depth;
  Index length;
};

template <bool along_depth, class T, class Batch, class Free, class Depth>
Factor<along_depth, T, Batch, Free, Depth> make_factor(const T* data, Batch batch, Free free, Depth depth,
                                                       Index length) {
  return {data, batch, free, depth, length};
}

/// Keeps the rows of a stage aligned for vectors, and out of each other's banks.
constexpr int stage_padding = 4;

/// Brings `side` by `depth` elements of a factor to shared memory. They pass through registers, so that one
/// stage is on its way while the last is multiplied.
template <class Factor, int threads, int side, int depth>
class StageLoader {
 public:
  StageLoader(const Factor& factor, Index batch, Index first) : factor_(factor) {
    const int thread = threadIdx.x;
    if constexpr (Factor::along_depth) {  // A warp takes 8 along the depth by 4, which has no bank conflicts.
      own_depth_ = thread % 8 + thread / 32 % (depth_threads / 8) * 8;
      own_side_ = thread / 8 % 4 + thread / (4 * depth_threads) * 4;
    } else {
      own_depth_ = thread / side_threads;
      own_side_ = thread % side_threads;
    }
    // Past the end it repeats the last row, whose results are dropped.
    UNROLL for (int i = 0; i < side_count; ++i) {
      starts_[i] = factor.batch(batch) + factor.free(least(first + own_side_ + i * side_threads, factor.length - 1));
    }
  }

  void fetch(Index first, Index total) {
    UNROLL for (int k = 0; k < depth_count; ++k) {
      const Index at = first + own_depth_ + k * depth_threads;
      const Index distance = factor_.depth(least(at, total - 1));
      UNROLL for (int i = 0; i < side_count; ++i) {
        values_[k][i] = at < total ? factor_.data[starts_[i] + distance] : typename Factor::Element{};
      }
    }
  }

  template <class Sum>
  void deposit(Sum* stage) const {
    UNROLL for (int k = 0; k < depth_count; ++k) {
      UNROLL for (int i = 0; i < side_count; ++i) {
        stage[(own_depth_ + k * depth_threads) * (side + stage_padding) + own_side_ + i * side_threads] =
            widen(values_[k][i]);
      }
    }
  }

 private:
  static constexpr int depth_threads =
      Factor::along_depth ? least(depth, threads / 4) : threads / least(side, greatest(warp_size, threads / depth));
  static constexpr int side_threads = threads / depth_threads;
  static constexpr int depth_count = depth / depth_threads;
  static constexpr int side_count = side / side_threads;

  const Factor& factor_;
  int own_depth_;
  int own_side_;
  Index starts_[side_count];
  typename Factor::Element values_[depth_count][side_count];
};

template <class Sum, int threads, int rows, int columns, int depth, bool stores_along_rows, class A, class B,
          class Epilogue>
void contract(const A& a, const B& b, Index total_depth, Divisor row_tiles, Divisor column_tiles,
              const Epilogue& epilogue) {
  constexpr int slice_threads = rows * columns / 16;
  constexpr int slices = threads / slice_threads;
  constexpr int a_pitch = rows + stage_padding;
  constexpr int b_pitch = columns + stage_padding;
  constexpr int sum_pitch = columns + 1;
  __shared__ __align__(16) Sum shared[greatest(depth * (a_pitch + b_pitch), slices * rows * sum_pitch)];
  Sum* const a_stage = shared;
  Sum* const b_stage = shared + depth * a_pitch;

  Index batch = blockIdx.x;
  const Index first_column = column_tiles.split(batch) * columns;
  const Index first_row = row_tiles.split(batch) * rows;
  const int slice = threadIdx.x / slice_threads;
  const int own_row = threadIdx.x % slice_threads / (columns / 4) * 4;
  const int own_column = threadIdx.x % (columns / 4) * 4;

  StageLoader<A, threads, rows, depth> a_loader(a, batch, first_row);
  StageLoader<B, threads, columns, depth> b_loader(b, batch, first_column);
  a_loader.fetch(0, total_depth);
  b_loader.fetch(0, total_depth);
  Sum sums[4][4] = {};
  for (Index next = depth; next - depth < total_depth; next += depth) {
    a_loader.deposit(a_stage);
    b_loader.deposit(b_stage);
    __syncthreads();
    if (next < total_depth) {
      a_loader.fetch(next, total_depth);
      b_loader.fetch(next, total_depth);
    }
    UNROLL for (int k = 0; k < depth; k += slices) {
      const Pack<Sum, 4> left = load<4>(a_stage + (k + slice) * a_pitch + own_row);
      const Pack<Sum, 4> right = load<4>(b_stage + (k + slice) * b_pitch + own_column);
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (int j = 0; j < 4; ++j) sums[i][j] = fma(left.lanes[i], right.lanes[j], sums[i][j]);
      }
    }
    __syncthreads();
  }

  // Passing the sums through shared memory joins the slices, and lets the epilogue run along memory.
  UNROLL for (int i = 0; i < 4; ++i) {
    UNROLL for (int j = 0; j < 4; ++j) shared[(slice * rows + own_row + i) * sum_pitch + own_column + j] = sums[i][j];
  }
  __syncthreads();
  if (threadIdx.x >= rows * columns) return;
#pragma unroll 4
  for (int first = 0; first < rows * columns; first += threads) {
    const int element = first + threadIdx.x;
    const int row = stores_along_rows ? element % rows : element / columns;
    const int column = stores_along_rows ? element / rows : element % columns;
    Sum sum = shared[row * sum_pitch + column];
    UNROLL for (int other = 1; other < slices; ++other) sum += shared[(other * rows + row) * sum_pitch + column];
    // Clamping instead of branching lets the loads of several epilogues overlap.
    epilogue(batch, least(first_row + row, a.length - 1), least(first_column + column, b.length - 1), sum,
             first_row + row < a.length && first_column + column < b.length);
  }
}
