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

/// The `batch * team` elements from `first`, where each thread has every `team`-th.
template <int team, int batch, class T>
void load_run(T (&values)[batch], const T* line, const Lines& lines, Index first, Index end, T identity,
              T neutral) {
  UNROLL for (int i = 0; i < batch; ++i) {
    const Index j = first + i * team + threadIdx.x % team;
    values[i] = j >= end ? neutral : j < lines.shift ? identity : line[(j - lines.shift) * lines.stride];
  }
}

/// Makes each of the values a running total across the team.
template <int team, int batch, class T, class Fold>
void accumulate_across(T (&values)[batch], Fold fold) {
  UNROLL for (int distance = 1; distance < team; distance *= 2) {
    UNROLL for (int i = 0; i < batch; ++i) {
      const T earlier = __shfl_up_sync(all_lanes, values[i], distance);
      if (threadIdx.x % team >= distance) values[i] = fold(earlier, values[i]);
    }
  }
}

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
    load_run<team>(values, x + base, lines, first, end, identity, neutral);
    if constexpr (only_totals) {
      UNROLL for (int i = 0; i < batch; ++i) total = fold(total, values[i]);
      continue;
    }
    accumulate_across<team>(values, fold);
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

/// A total that one block leaves for others. Each word starts as zero, and has a mark beside 32 of the bits.
template <class T>
struct PostedTotal {
  static constexpr int count = sizeof(T) / 4;

  volatile u64 words[count];

  void post(T total) {
    const auto bits = bit_cast<Pack<u32, count>>(total);
    UNROLL for (int i = 0; i < count; ++i) words[i] = u64(1) << 32 | bits.lanes[i];
  }
  T await() const {
    Pack<u32, count> bits;
    UNROLL for (int i = 0; i < count; ++i) {
      u64 word;
      while ((word = words[i]) == 0) __nanosleep(100);
      bits.lanes[i] = u32(word);
    }
    return bit_cast<T>(bits);
  }
};

/// Trades a chunk's `total` for that of all chunks before it. A whole warp must call it.
///
/// The totals form a tree in which 32 make one, stored level by level, and the last chunk under each node
/// posts it. So the order of the sums never depends on which block is first, and no wait is longer than the
/// tree is high. Blocks start in order, so those that one waits for are running.
template <class T, class Fold>
T total_before(PostedTotal<T>* level, Index chunk, Index chunks, T total, T neutral, Fold fold) {
  const int lane = threadIdx.x % warp_size;
  T before = neutral;
  for (bool is_last = true; chunks > 1; chunk /= warp_size) {
    const int place = chunk % warp_size;
    if (is_last && lane == 0) level[chunk].post(total);
    const T own = lane < place ? level[chunk - place + lane].await() : neutral;
    const T siblings = fold_threads<1, warp_size, warp_size>(own, fold);
    before = fold(siblings, before);
    total = fold(siblings, total);
    is_last &= place == warp_size - 1;
    level += chunks;
    chunks = (chunks + warp_size - 1) / warp_size;
  }
  return before;
}

/// For a few long rows, in one pass: a block keeps a chunk in registers while it learns what came before.
/// `posts` has `posts_per_row` for each row.
template <int threads, int batch, class T, class Fold>
void accumulate_rows(const T* x, T* y, PostedTotal<T>* posts, Index posts_per_row, Lines lines,
                     Divisor chunks, T identity, T neutral, Fold fold) {
  constexpr int warps = threads / warp_size;
  const int lane = threadIdx.x % warp_size, warp = threadIdx.x / warp_size;
  Index row = blockIdx.x;
  const Index chunk = chunks.split(row);
  const Index base = row * lines.length + lines.start, first = (chunk * warps + warp) * batch * warp_size;
  T values[batch], total = neutral;
  load_run<warp_size>(values, x + base, lines, first, lines.length, identity, neutral);
  UNROLL for (const T value : values) total = fold(total, value);
  total = fold_threads<1, warp_size, warp_size>(total, fold);

  __shared__ T totals[warps], starts[warps];
  if (lane == 0) totals[warp] = total;
  __syncthreads();
  if (warp == 0) {
    T running[1] = {lane < warps ? totals[lane] : neutral};
    accumulate_across<warp_size>(running, fold);
    const T before = total_before(posts + row * posts_per_row, chunk, Index(chunks.length),
                                  __shfl_sync(all_lanes, running[0], warps - 1), neutral, fold);
    if (lane < warps) starts[(lane + 1) % warps] = lane + 1 < warps ? fold(before, running[0]) : before;
  }
  accumulate_across<warp_size>(values, fold);
  __syncthreads();
  total = starts[warp];
  UNROLL for (int i = 0; i < batch; ++i) {
    const Index j = first + i * warp_size + lane;
    if (j < lines.length) y[base + j * lines.stride] = fold(total, values[i]);
    total = fold(total, __shfl_sync(all_lanes, values[i], warp_size - 1));
  }
}
