// Decoding in 16 bits. The queries are one from each of the `Plan::group` heads that share these keys, so the
// keys are read once.
//
// The warps of a block, and the `Plan::cluster` blocks of a cluster, take turns at runs of 16 keys. Each warp
// has a ring of `Plan::stages` runs to itself.
#pragma once

#include "attention.cu"
#include "barrier.cu"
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

/// What the warps of a cluster send a block. The blocks take turns at finishing 8 columns of every query.
template <class Plan>
struct Inbox {
  using Run = KeyRun<Plan>;
  static constexpr int senders = Run::warps * Plan::cluster, eights = Plan::value_width / 8,
                       share = (eights + Plan::cluster - 1) / Plan::cluster;

  /// By query and sender: pairs of sums, and then the largest score with the total weight.
  float2 pairs[Plan::group][senders][4 * share + 1];
  u64 arrivals;

  static Inbox& own() {
    return *reinterpret_cast<Inbox*>(Run::memory() +
                                     Plan::stages * Run::warps * (Run::Keys::bytes + Run::Values::bytes));
  }
  static int rank() { return blockIdx.x % Plan::cluster; }
  static int own_eights() { return (eights - rank() + Plan::cluster - 1) / Plan::cluster; }
  Barrier barrier() const { return {shared_address(&arrivals)}; }

  void open() const {
    if (threadIdx.x == 0) {
      barrier().prepare(1);
      barrier().announce(Plan::group * senders * (4 * own_eights() + 1) * sizeof(float2));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  void send(int block, int place, f32 first, f32 second) const {
    const float2* const row =
        pairs[threadIdx.x % warp_size / 4][rank() * Run::warps + threadIdx.x / warp_size];
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1,%2}, [%3];" ::"r"(
            in_block(shared_address(row + place), block)),
        "f"(first), "f"(second), "r"(in_block(barrier().address, block))
        : "memory");
  }

  template <class Mask, int count>
  void join(const Attention<Plan, Mask>& work, const f32 (&sums)[count][2], f32 largest, f32 total) const {
    const int line = threadIdx.x % warp_size / 4, piece = threadIdx.x % 4;
    if (line < Plan::group) {
      UNROLL for (int i = 0; i < eights; ++i)
          send(i % Plan::cluster, i / Plan::cluster * 4 + piece, sums[i][0], sums[i][1]);
      UNROLL for (int first = 0; first < Plan::cluster; first += 4) {
        if (first + piece < Plan::cluster) send(first + piece, 4 * share, largest, total);
      }
    }
    barrier().await(0);
    for (int item = threadIdx.x / warp_size; item < Plan::group * own_eights(); item += Run::warps) {
      const int query = item % Plan::group, eight = item / Plan::group;
      if (work.first_query + query < work.queries) finish(work, query, eight);
    }
  }

  /// A warp's lines share the senders.
  template <class Mask>
  void finish(const Attention<Plan, Mask>& work, int query, int eight) const {
    const int line = threadIdx.x % warp_size / 4, piece = threadIdx.x % 4;
    f32 largest = -infinity(), sums[3] = {};
    UNROLL for (int first = 0; first < senders; first += 8) largest =
        fmax(largest, pairs[query][(first + line) % senders][4 * share].x);
    largest = fold_threads<4, 8, warp_size>(largest, fold::maximum{});
    UNROLL for (int first = 0; first < senders; first += 8) {
      if (senders < 8 && line >= senders) break;
      const float2 facts = pairs[query][first + line][4 * share],
                   pair = pairs[query][first + line][4 * eight + piece];
      const f32 weight = weight_of(facts.x, largest), terms[] = {pair.x, pair.y, facts.y};
      UNROLL for (int i = 0; i < 3; ++i) sums[i] = fma(weight, terms[i], sums[i]);
    }
    UNROLL for (f32& sum : sums) sum = fold_threads<4, 8, warp_size>(sum, fold::add{});
    if (line == 0)
      work.results.put(work.first_query + query, 8 * (eight * Plan::cluster + rank()) + 2 * piece,
                       Pack<f32, 2>{sums[0], sums[1]}, largest, sums[2]);
  }
};

/// For a block that has no cluster. The warps' sums take the ring's place.
template <class Plan, class Mask, int count>
void join_warps(const Attention<Plan, Mask>& work, const f32 (&sums)[count][2], f32 largest, f32 total) {
  constexpr int width = Results<Plan>::part_width;
  const int line = threadIdx.x % warp_size / 4, piece = threadIdx.x % 4;
  auto* const rows = reinterpret_cast<f32(*)[Plan::group][width]>(KeyRun<Plan>::memory());
  __syncthreads();
  if (line < Plan::group) {
    f32* const own = rows[threadIdx.x / warp_size][line];
    UNROLL for (int i = 0; i < Plan::value_width / 4; ++i) own[i / 2 * 8 + 2 * piece + i % 2] =
        sums[i / 2][i % 2];
    if (piece == 0) own[Plan::value_width] = largest, own[Plan::value_width + 1] = total;
  }
  __syncthreads();
  const int results = least<Index>(Plan::group, work.queries - work.first_query) * Plan::value_width;
  for (int i = threadIdx.x; i < results; i += Plan::threads) {
    const int query = i / Plan::value_width;
    work.results.template join<!Plan::is_split>(work.first_query + query, i % Plan::value_width,
                                                rows[0][query], Plan::group * width, KeyRun<Plan>::warps);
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

  total = fold_threads<1, 4, warp_size>(total, fold::add{});
  if constexpr (Plan::cluster > 1) {
    Inbox<Plan>::own().join(work, sums, largest, total);
  } else {
    join_warps(work, sums, largest, total);
  }
}

/// What a block does before its wait for earlier kernels, that wait, and the first copies.
template <class Plan, class T>
void start_group(const Matrix<const T>& k, const Matrix<const T>& v, Index first_key, Index room) {
  using Run = KeyRun<Plan>;
  Run::approach(k, v, first_key + Run::own_start(), room);
  if constexpr (Plan::cluster > 1) Inbox<Plan>::own().open();
  await_earlier_kernels();
  Run(0).fetch(k, v, first_key + Run::own_start(), room);
}
