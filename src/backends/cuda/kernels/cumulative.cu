// Running totals along the middle axis of `[outer, length, inner]`, in an order that the shape alone decides.
#pragma once

#include "prelude.cu"

struct Lines {
  /// One for each chunk of each line, numbered as `[outer, chunks, inner]`.
  Index owners;
  Index length, chunk_length;
  /// Where a line starts, and the distance from one element to the next.
  Index start, stride;
  /// 1 if each element is left out of its own total.
  Index shift;
};

/// A `team` of one thread, or of one warp, runs along a chunk. It starts from the total of the chunks before
/// it, if `carries` holds those. With `only_totals` it writes one total for the chunk, in place of the
/// running ones. `identity` is what an exclusive line starts with, and `neutral` changes no bit of a total.
template <int team, bool only_totals, class T, class Fold>
void accumulate(const T* x, T* y, const T* carries, Lines lines, Divisor chunks, Divisor inner, T identity,
                T neutral, Fold fold) {
  constexpr int batch = only_totals ? 16 : 8;  // Loads in flight.
  const int lane = threadIdx.x % team;
  // Totals are taken from the end, so that the next pass finds its start in the cache.
  const Index owner =
      Index(only_totals ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * (blockDim.x / team) + threadIdx.x / team;
  if (owner >= lines.owners) return;
  Index outer = owner;
  const Index column = inner.split(outer);
  const Index chunk = chunks.split(outer);
  const Index base = outer * lines.length * Index(inner.length) + column + lines.start;
  const Index begin = chunk * lines.chunk_length;
  const Index end = least(begin + lines.chunk_length, lines.length);

  T total = carries != nullptr && chunk > 0 ? carries[owner - Index(inner.length)] : neutral;
  for (Index first = begin; first < end; first += batch * team) {
    T values[batch];
    UNROLL for (int i = 0; i < batch; ++i) {
      const Index j = first + i * team + lane;
      values[i] = j >= end          ? neutral
                  : j < lines.shift ? identity
                                    : x[base + (j - lines.shift) * lines.stride];
    }
    if constexpr (only_totals) {
      UNROLL for (int i = 0; i < batch; ++i) total = fold(total, values[i]);
      continue;
    }
    UNROLL for (int distance = 1; distance < team; distance *= 2) {
      UNROLL for (int i = 0; i < batch; ++i) {
        const T earlier = __shfl_up_sync(all_lanes, values[i], distance);
        if (lane >= distance) values[i] = fold(earlier, values[i]);
      }
    }
    UNROLL for (int i = 0; i < batch; ++i) {
      const Index j = first + i * team + lane;
      total = fold(total, values[i]);
      if (j < end) y[base + j * lines.stride] = total;
      if constexpr (team > 1) total = __shfl_sync(all_lanes, total, team - 1);
    }
  }
  if constexpr (only_totals) {
    total = fold_threads<1, team, warp_size>(total, fold);
    if (lane == 0) y[owner] = total;
  }
}
