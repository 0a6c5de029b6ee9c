// Decoding in 16 bits. The queries are one from each of the `Plan::group` heads that share these keys, so the
// keys are read once. They go from memory straight to the tensor cores.
//
// The warps of a block, and the `Plan::cluster` blocks of a cluster, take turns at runs of 16 keys.
#pragma once

#include "attention.cu"
#include "tensor_cores.cu"

template <class Plan>
struct KeyRun {
  using T = typename Plan::T;
  static constexpr int length = 16, warps = Plan::threads / warp_size, step = length * warps * Plan::cluster;
  static constexpr int key_chunks = (Plan::key_width + 31) / 32, value_chunks = (Plan::value_width + 63) / 64;

  static int line() { return threadIdx.x % warp_size / 4; }
  static int piece() { return threadIdx.x % 4; }
  static int own_start() { return (blockIdx.x % Plan::cluster * warps + threadIdx.x / warp_size) * length; }
  /// Of a thread's four scores.
  static int key_at(int i) { return i / 2 * 8 + 2 * piece() + i % 2; }
  static uint4 vector(const T* row, int column, int width) {
    return column < width ? bit_cast<uint4>(load<8>(row + column)) : uint4{};
  }

  /// Brings the warp's first runs closer, while earlier kernels may still add to them.
  static void approach(const Matrix<const T>& k, const Matrix<const T>& v, Index first, Index room) {
    UNROLL for (int run = 0; run < 2; ++run) {
      const Index key = first + own_start() + run * step + threadIdx.x % length;
      const bool is_value = threadIdx.x % warp_size >= length;
      for (int column = 0; column < (is_value ? Plan::value_width : Plan::key_width) && key < room;
           column += 64)
        prefetch((is_value ? v : k)[key] + column);
    }
  }

  /// It reads up to `room`, and so need not wait to learn where the keys end.
  template <class Mask>
  void fetch(const Attention<Plan, Mask>& work, Index query, Index start, Index room) {
    UNROLL for (int i = 0; i < 2 * key_chunks; ++i) keys[i % 2][i / 2] = vector(
        work.k[least(start + i % 2 * 8 + line(), room - 1)], i / 2 * 32 + 8 * piece(), Plan::key_width);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Index key = least(start + key_at(i), room - 1);
      UNROLL for (int c = 0; c < value_chunks; ++c) values[i][c] =
          vector(work.v[key], 64 * c + 8 * line(), Plan::value_width);
      mask[i] = work.mask.at(query, key);
    }
  }

  uint4 keys[2][key_chunks], values[4][value_chunks];
  f32 mask[4];
};

/// `own` is a row of parts for each warp and query.
template <class Plan, class Mask>
void join_group(const Attention<Plan, Mask>& work, const f32* own) {
  constexpr int width = Results<Plan>::part_width, warps = Plan::threads / warp_size;
  const int count = least<Index>(Plan::group, work.queries - work.first_query) * Plan::value_width;
  __syncthreads();
  if constexpr (Plan::cluster == 1) {
    for (int i = threadIdx.x; i < count; i += Plan::threads) {
      const int query = i / Plan::value_width;
      work.results.template join<!Plan::is_split>(work.first_query + query, i % Plan::value_width,
                                                  own + query * width, Plan::group * width, warps);
    }
  } else {
    // Each block finishes some of the queries.
    constexpr int share = (Plan::group + Plan::cluster - 1) / Plan::cluster;
    __shared__ f32 received[share][Plan::cluster][width];
    const int rank = blockIdx.x % Plan::cluster;
    asm volatile("barrier.cluster.wait;" ::: "memory");  // Until every block has started.
    for (int i = threadIdx.x; i < count; i += Plan::threads) {
      const int query = i / Plan::value_width, column = i % Plan::value_width;
      const auto all = Results<Plan>::mix(column, own + query * width, Plan::group * width, warps);
      f32* const row = in_block(&received[query % share][rank][0], query / share);
      row[column] = all.sum;
      if (column == 0) row[Plan::value_width] = all.largest, row[Plan::value_width + 1] = all.total;
    }
    meet_cluster();
    for (int i = threadIdx.x; i < least(share * Plan::value_width, count - rank * share * Plan::value_width);
         i += Plan::threads) {
      const int query = i / Plan::value_width;
      work.results.template join<!Plan::is_split>(work.first_query + rank * share + query,
                                                  i % Plan::value_width, received[query][0], width,
                                                  Plan::cluster);
    }
  }
}

template <class Plan, class Mask>
void attend_by_group(const Attention<Plan, Mask>& work, Index room) {
  using T = typename Plan::T;
  using Run = KeyRun<Plan>;
  if constexpr (Plan::cluster > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  const Index query = least(work.first_query + Run::line(), work.queries - 1);
  uint4 queries[Run::key_chunks];
  UNROLL for (int c = 0; c < Run::key_chunks; ++c) queries[c] =
      Run::vector(work.q[query], 32 * c + 8 * Run::piece(), Plan::key_width);
  Index start = work.first_key + Run::own_start();
  Run next;
  next.fetch(work, query, start, room);

  // A thread's sums are columns `16 * piece + 8 * i + j` of each 64, for the query of its line.
  f32 largest = -infinity(), total = 0, sums[Run::value_chunks][8][2] = {};
  for (; start < work.end_key; start += Run::step) {
    Run run = next;
    const auto fetch_next = [&] {
      if (start + Run::step < work.end_key) next.fetch(work, query, start + Run::step, room);
    };
    constexpr bool has_spare_registers = Run::key_chunks <= 2 && Run::value_chunks == 1;
    if constexpr (has_spare_registers) fetch_next();
    f32 scores[4];
    const f32 before = largest;
    UNROLL for (int half = 0; half < 2; ++half) {
      f32 dots[4] = {};
      UNROLL for (int c = 0; c < Run::key_chunks; ++c) {
        multiply_halves<T>(dots, {queries[c].x, 0, queries[c].y, 0},
                           {run.keys[half][c].x, run.keys[half][c].y});
        multiply_halves<T>(dots, {queries[c].z, 0, queries[c].w, 0},
                           {run.keys[half][c].z, run.keys[half][c].w});
      }
      UNROLL for (int i = 2 * half; i < 2 * half + 2; ++i) {
        const Index key = start + Run::key_at(i);
        if constexpr (Mask::hides) {
          if (!is_absorbed(dots[i % 2], work.scale) && !work.mask.shows(query, key)) dots[i % 2] = 0;
        }
        scores[i] = key < work.end_key ? fma(dots[i % 2], work.scale, run.mask[i]) : -infinity();
        largest = fmax(largest, scores[i]);
        UNROLL for (uint4& values : run.values[i]) values = key < work.end_key ? values : uint4{};
      }
    }
    largest = fold_threads<1, 4, warp_size>(largest, fold::maximum{});
    const f32 shrink = weight_of(before, largest);
    total *= shrink;
    UNROLL for (f32& score : scores) total += score = weight_of(score, largest);
    const u32 weights[] = {round_pair<T>(scores[0], scores[1]), 0, round_pair<T>(scores[2], scores[3]), 0};
    UNROLL for (int i = 0; i < 8 * Run::value_chunks; ++i) {
      const auto word = [&](int key) {
        return bit_cast<Pack<u32, 4>>(run.values[key][i / 8]).lanes[i % 8 / 2];
      };
      const u32 choice = i % 2 == 0 ? 0x5410 : 0x7632;
      f32(&own)[2] = sums[i / 8][i % 8];
      f32 four[4] = {own[0] * shrink, own[1] * shrink};
      multiply_halves<T>(four, weights,
                         {__byte_perm(word(0), word(1), choice), __byte_perm(word(2), word(3), choice)});
      own[0] = four[0], own[1] = four[1];
    }
    if constexpr (!has_spare_registers) fetch_next();
  }

  extern __shared__ f32 rows[][Plan::group][Results<Plan>::part_width];
  total = fold_threads<1, 4, warp_size>(total, fold::add{});
  if (Run::line() < Plan::group) {
    f32* const own = rows[threadIdx.x / warp_size][Run::line()];
    UNROLL for (int i = 0; i < 16 * Run::value_chunks; ++i) {
      const int column = i / 16 * 64 + 16 * Run::piece() + i % 16;
      if (column < Plan::value_width) own[column] = sums[i / 16][i % 8][i / 8 % 2];
    }
    if (Run::piece() == 0) own[Plan::value_width] = largest, own[Plan::value_width + 1] = total;
  }
  join_group(work, rows[0][0]);
}
