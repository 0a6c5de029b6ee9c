// Decoding in 16 bits. The queries are one from each of the `Plan::group` heads that share these keys, so the
// keys are read once.
//
// The warps of a block, and the `Plan::cluster` blocks of a cluster, take turns at runs of 16 keys. Each warp
// has a ring of `Plan::stages` runs to itself.
#pragma once

#include "attention.cu"
#include "tensor_cores.cu"

/// The keys or the values of a run in shared memory. The padding keeps rows out of each other's banks.
template <int width>
struct RunTile {
  static constexpr int length = 16, padded = (width + 15) / 16 * 16, pitch = 2 * padded + 16,
                       bytes = length * pitch;

  u32 address;

  template <class T>
  void start_copies(const Matrix<const T>& matrix, Index first, Index end) const {
    UNROLL for (int start = 0; start < length * padded / 8; start += warp_size) {
      const int piece = start + threadIdx.x % warp_size, row = piece / (padded / 8),
                column = piece % (padded / 8) * 8;
      start_stream(address + row * pitch + 2 * column, matrix[first + row] + column,
                   first + row < end && column < width);
    }
  }
  template <bool transposed>
  void load_columns(int first, u32 (&words)[4]) const {
    load_quarters<transposed>(
        address + threadIdx.x % 16 * pitch + 2 * first + threadIdx.x % warp_size / 16 * 16, words);
  }
};

template <class Plan>
struct KeyRun {
  using T = typename Plan::T;
  using Keys = RunTile<Plan::key_width>;
  using Values = RunTile<Plan::value_width>;
  static constexpr int warps = Plan::threads / warp_size, step = Keys::length * warps * Plan::cluster;

  Keys keys;
  Values values;

  static u8* memory() {
    extern __shared__ __align__(1024) u8 aligned_memory[];
    return aligned_memory;
  }
  explicit KeyRun(int stage)
      : keys{shared_address(memory()) +
             (stage * warps + threadIdx.x / warp_size) * (Keys::bytes + Values::bytes)},
        values{keys.address + Keys::bytes} {}

  static int own_start() {
    return (blockIdx.x % Plan::cluster * warps + threadIdx.x / warp_size) * Keys::length;
  }
  /// Of a thread's four scores.
  static int key_at(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  /// Brings two runs into the cache. Earlier kernels may still add to them.
  static void approach(const Matrix<const T>& k, const Matrix<const T>& v, Index start, Index end) {
    const Index key = start + threadIdx.x % Keys::length + threadIdx.x % warp_size / Keys::length * step;
    if (key >= end) return;
    UNROLL for (int column = 0; column < Plan::key_width; column += 64) prefetch(k[key] + column);
    UNROLL for (int column = 0; column < Plan::value_width; column += 64) prefetch(v[key] + column);
  }

  void fetch(const Matrix<const T>& k, const Matrix<const T>& v, Index start, Index end) const {
    if (start < end) {
      keys.start_copies(k, start, end);
      values.start_copies(v, start, end);
    }
    close_copies();
  }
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

/// The first runs have been fetched, before it was known where the keys end.
template <class Plan, class Mask>
void attend_by_group(const Attention<Plan, Mask>& work) {
  using T = typename Plan::T;
  using Run = KeyRun<Plan>;
  const int line = threadIdx.x % warp_size / 4, piece = threadIdx.x % 4;
  const Index query = least(work.first_query + line, work.queries - 1);
  u32 queries[Run::Keys::padded / 8] = {};
  UNROLL for (int i = 0; i < Plan::key_width / 8; ++i) queries[i] =
      bit_cast<u32>(load<2>(work.q[query] + 8 * i + 2 * piece));
  Index start = work.first_key + Run::own_start();
  f32 mask[4];
  const auto load_mask = [&](Index first) {
    UNROLL for (int i = 0; i < 4; ++i) mask[i] = work.mask.at(query, first + Run::key_at(i));
  };
  load_mask(start);
  UNROLL for (int stage = 1; stage < Plan::stages; ++stage) Run(stage).fetch(
      work.k, work.v, start + stage * Run::step, work.end_key);

  f32 largest = -infinity(), total = 0, sums[Run::Values::padded / 8][2] = {};
  for (int stage = 0; start < work.end_key; start += Run::step, stage = (stage + 1) % Plan::stages) {
    const Run run(stage);
    f32 scores[] = {mask[0], mask[1], mask[2], mask[3]}, dots[2][4] = {};
    load_mask(start + Run::step);
    await_copies<Plan::stages - 1>();
    __syncwarp();
    u32 words[4];
    UNROLL for (int i = 0; i < Run::Keys::padded / 8; i += 2) {
      run.keys.template load_columns<false>(8 * i, words);
      UNROLL for (int half = 0; half < 2; ++half)
          multiply_halves<T>(dots[half], {queries[i], 0, queries[i + 1], 0}, {words[half], words[half + 2]});
    }
    const f32 before = largest;
    u32 kept[2] = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      const Index key = start + Run::key_at(i);
      f32 dot = dots[i / 2][i % 2];
      if constexpr (Mask::hides) {
        if (!is_absorbed(dot, work.scale) && !work.mask.shows(query, key)) dot = 0;
      }
      scores[i] = key < work.end_key ? fma(dot, work.scale, scores[i]) : -infinity();
      kept[i / 2] |= key < work.end_key ? 0xffffu << i % 2 * 16 : 0;
      largest = fmax(largest, scores[i]);
    }
    largest = fold_threads<1, 4, warp_size>(largest, fold::maximum{});
    const f32 shrink = weight_of(before, largest);
    total *= shrink;
    UNROLL for (f32& score : scores) total += score = weight_of(score, largest);
    const u32 weights[] = {round_pair<T>(scores[0], scores[1]), 0, round_pair<T>(scores[2], scores[3]), 0};
    UNROLL for (int i = 0; i < Run::Values::padded / 8; ++i) {
      if (i % 2 == 0) run.values.template load_columns<true>(8 * i, words);
      f32 four[4] = {sums[i][0] * shrink, sums[i][1] * shrink};
      multiply_halves<T>(four, weights, {words[i % 2 * 2] & kept[0], words[i % 2 * 2 + 1] & kept[1]});
      sums[i][0] = four[0], sums[i][1] = four[1];
    }
    __syncwarp();
    run.fetch(work.k, work.v, start + Plan::stages * Run::step, work.end_key);
  }
  await_copies<0>();

  __syncthreads();
  auto* const rows = reinterpret_cast<f32(*)[Plan::group][Results<Plan>::part_width]>(Run::memory());
  total = fold_threads<1, 4, warp_size>(total, fold::add{});
  if (line < Plan::group) {
    f32* const own = rows[threadIdx.x / warp_size][line];
    UNROLL for (int i = 0; i < Plan::value_width / 4; ++i) own[i / 2 * 8 + 2 * piece + i % 2] =
        sums[i / 2][i % 2];
    if (piece == 0) own[Plan::value_width] = largest, own[Plan::value_width + 1] = total;
  }
  join_group(work, rows[0][0]);
}

/// What a block does before its wait for earlier kernels, that wait, and the first copies.
template <class Plan, class T>
void start_group(const Matrix<const T>& k, const Matrix<const T>& v, Index first_key, Index room) {
  using Run = KeyRun<Plan>;
  let_next_kernel_start();
  if constexpr (Plan::cluster > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  Run::approach(k, v, first_key + Run::own_start(), room);
  await_earlier_kernels();
  Run(0).fetch(k, v, first_key + Run::own_start(), room);
}
