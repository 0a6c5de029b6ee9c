// Attention and its gradient for 16-bit types, on the tensor cores. Each of a block's four warps owns 16
// rows, and the rows that they meet stream through two stages of shared memory.
#pragma once

#include "attention.cu"
#include "tensor_cores.cu"

constexpr int tile_threads = 128, own_rows = 64;

inline int first_warp_row() { return threadIdx.x / warp_size * 16; }
/// Where the tensor cores leave element `j` of a thread's `i`-th four sums, among its block's rows.
inline int sum_row(int j) { return first_warp_row() + threadIdx.x % warp_size / 4 + j / 2 * 8; }
inline int sum_column(int i, int j) { return 8 * i + threadIdx.x % 4 * 2 + j % 2; }

inline u32 tile_memory() {
  extern __shared__ uint4 shared_memory[];
  return shared_address(shared_memory);
}

/// Rows of an operand in shared memory, with zeros up to a multiple of 16 columns and past the last row.
template <class T, int rows, int width>
struct RowTile {
  static constexpr int padded = (width + 15) / 16 * 16, pitch = 2 * (padded + 8), bytes = rows * pitch;

  u32 address;

  /// With `is_shuffled`, the rows that a thread's sums meet are runs of 8 in the matrix.
  template <bool is_shuffled = false>
  void start_copies(const Matrix<const T>& matrix, Index first, Index end) const {
    UNROLL for (int start = 0; start < rows * padded / 8; start += tile_threads) {
      const int place = (start + threadIdx.x) / (padded / 8),
                column = (start + threadIdx.x) % (padded / 8) * 8;
      const Index row = first + (is_shuffled ? (place & ~30) | (place & 6) << 2 | (place & 24) >> 2 : place);
      if (rows * padded / 8 % tile_threads == 0 || place < rows)
        start_copy(address + place * pitch + 2 * column, matrix[row] + column, row < end && column < width);
    }
  }

  /// 16 by 16 elements for the tensor cores.
  template <bool transposed = false>
  void fragment(int row, int column, u32 (&words)[4]) const {
    load_quarters<transposed>(
        address + (row + threadIdx.x % 16) * pitch + 2 * column + threadIdx.x % warp_size / 16 * 16, words);
  }

  /// Adds the products of a warp's fragment, of the columns from `column`, with those of every row.
  void add_dots(f32 (&sums)[rows / 8][4], const u32 (&own)[4], int column) const {
    UNROLL for (int i = 0; i < rows / 8; i += 2) {
      u32 words[4];
      fragment(8 * i, column, words);
      multiply_halves<T>(sums[i], own, {words[0], words[2]});
      multiply_halves<T>(sums[i + 1], own, {words[1], words[3]});
    }
  }

  /// Adds the rows, each times its weight.
  void add_weighted(f32 (&sums)[padded / 8][4], const f32 (&weights)[rows / 8][4]) const {
    UNROLL for (int k = 0; k < rows / 8; k += 2) {
      u32 own[4], words[4];
      UNROLL for (int j = 0; j < 4; ++j) own[j] =
          round_pair<T>(weights[k + j / 2][j % 2 * 2], weights[k + j / 2][j % 2 * 2 + 1]);
      UNROLL for (int i = 0; i < padded / 8; i += 2) {
        fragment<true>(8 * k, 8 * i, words);
        multiply_halves<T>(sums[i], own, {words[0], words[1]});
        multiply_halves<T>(sums[i + 1], own, {words[2], words[3]});
      }
    }
  }
};

/// Two tiles with the same rows: of the queries or keys, and of the output's gradient or the values.
template <class Plan, int rows>
struct TilePair {
  using First = RowTile<typename Plan::T, rows, Plan::key_width>;
  using Second = RowTile<typename Plan::T, rows, Plan::value_width>;
  static constexpr int bytes = First::bytes + Second::bytes;

  First first;
  Second second;

  explicit TilePair(u32 address) : first{address}, second{address + First::bytes} {}
};

#define FOR_EACH_SUM(columns) \
  UNROLL for (int i = 0; i < (columns) / 8; ++i) UNROLL for (int j = 0; j < 4; ++j)

template <class Plan, class Mask>
void attend_by_tile(const Attention<Plan, Mask>& work) {
  constexpr int tile = 64;
  using Stage = TilePair<Plan, tile>;
  constexpr int depth = Stage::First::padded;
  const auto stage_at = [](int stage) { return Stage(tile_memory() + stage * Stage::bytes); };
  const auto fetch = [&](int stage, Index first) {
    stage_at(stage).first.template start_copies<true>(work.k, first, work.end_key);
    stage_at(stage).second.template start_copies<true>(work.v, first, work.end_key);
    close_copies();
  };
  // The first of a thread's run of keys, for its sums from the `i`-th four on.
  const auto run_at = [](int i) { return i / 4 * 32 + threadIdx.x % 4 * 8; };

  // The queries pass through the second stage on their way to registers.
  stage_at(1).first.start_copies(work.q, work.first_query, work.queries);
  fetch(0, work.first_key);
  await_copies<0>();
  __syncthreads();
  u32 queries[depth / 16][4];
  UNROLL for (int k = 0; k < depth; k += 16) stage_at(1).first.fragment(first_warp_row(), k, queries[k / 16]);

  f32 largest[2] = {-infinity(), -infinity()}, total[2] = {}, sums[Stage::Second::padded / 8][4] = {};
  int stage = 1;
  for (Index start = work.first_key; start < work.end_key; start += tile) {
    stage ^= 1;
    f32 mask[2][tile / 32][8];
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int i = 0; i < tile / 8; i += 4)
          work.mask.run(work.first_query + sum_row(2 * half), start + run_at(i), mask[half][i / 4]);
    }
    const auto mask_at = [&](int i, int j) { return mask[j / 2][i / 4][i % 4 * 2 + j % 2]; };
    await_copies<0>();
    __syncthreads();
    if (start + tile < work.end_key) fetch(stage ^ 1, start + tile);
    if (work.first_query + first_warp_row() >= work.queries) continue;

    // A warp passes over keys that cannot get any weight.
    if constexpr (Mask::is_stored) {
      f32 highest = -infinity();
      FOR_EACH_SUM(tile) highest = fold::maximum{}(highest, mask_at(i, j));
      const bool is_outweighed = highest < -1e30f && fmin(largest[0], largest[1]) > -1e20f;
      if (__all_sync(all_lanes, highest == -infinity() || is_outweighed)) continue;
    }

    f32 scores[tile / 8][4] = {};
    UNROLL for (int k = 0; k < depth; k += 16) stage_at(stage).first.add_dots(scores, queries[k / 16], k);
    FOR_EACH_SUM(tile) scores[i][j] = fma(scores[i][j], work.scale, mask_at(i, j));
    if (start + tile > work.end_key) {
      FOR_EACH_SUM(tile)
      if (start + run_at(i) + i % 4 * 2 + j % 2 >= work.end_key) scores[i][j] = -infinity();
    }

    f32 shrink[2] = {largest[0], largest[1]};
    FOR_EACH_SUM(tile) largest[j / 2] = fmax(largest[j / 2], scores[i][j]);
    UNROLL for (int half = 0; half < 2; ++half) {
      largest[half] = fold_threads<1, 4, warp_size>(largest[half], fold::maximum{});
      shrink[half] = weight_of(shrink[half], largest[half]);
      total[half] *= shrink[half];
    }
    FOR_EACH_SUM(Stage::Second::padded) sums[i][j] *= shrink[j / 2];
    FOR_EACH_SUM(tile) total[j / 2] += scores[i][j] = weight_of(scores[i][j], largest[j / 2]);
    stage_at(stage).second.add_weighted(sums, scores);
  }

  UNROLL for (int half = 0; half < 2; ++half) {
    total[half] = fold_threads<1, 4, warp_size>(total[half], fold::add{});
    const Index query = work.first_query + sum_row(2 * half);
    if (query >= work.queries) continue;
    UNROLL for (int i = 0; i < Plan::value_width / 8; ++i) {
      work.results.put(query, sum_column(i, 0), Pack<f32, 2>{sums[i][2 * half], sums[i][2 * half + 1]},
                       largest[half], total[half]);
    }
  }
}

/// What the gradient needs to know of a query: its statistics, and the product of its output with that
/// output's gradient.
struct alignas(16) QueryFacts {
  f32 logarithm, remainder, mean;
};

/// The gradient takes two launches, so that every result has one owner and needs no atomics. In the first a
/// block owns queries, and finds their facts. In the second it owns keys, and the scores are transposed.
template <class Plan, class Mask>
struct AttentionGradient {
  using T = typename Plan::T;
  /// Wide rows leave less room for the scores.
  static constexpr int tile = greatest(Plan::key_width, Plan::value_width) > 64 ? 32 : 64;
  using Own = TilePair<Plan, own_rows>;
  using Stage = TilePair<Plan, tile>;

  Matrix<const T> q, k, v, output, gradient;
  Mask mask;
  Matrix<const i64> ends;
  Matrix<const f32> statistics;
  QueryFacts* facts;
  Matrix<T> for_q, for_k, for_v;
  f32 scale;
  Index queries, keys, first;

  template <bool owns_keys>
  void run() const {
    __shared__ QueryFacts shared_facts[2 * own_rows];
    const Index owned = owns_keys ? keys : queries;
    const Index begin = owns_keys && Mask::is_causal ? first : 0;
    const Index end = owns_keys ? queries : key_limit<own_rows, Mask>(ends, first, queries, keys);
    const Own own(tile_memory());
    const auto stage_at = [](int stage) { return Stage(tile_memory() + Own::bytes + stage * Stage::bytes); };
    const auto fetch = [&](int stage, Index start) {
      stage_at(stage).first.start_copies(owns_keys ? q : k, start, end);
      stage_at(stage).second.start_copies(owns_keys ? gradient : v, start, end);
      if (const int row = threadIdx.x; owns_keys && row < tile)
        start_copy(shared_address(shared_facts + stage * tile + row), facts + start + row, start + row < end);
      close_copies();
    };
    own.first.start_copies(owns_keys ? k : q, first, owned);
    own.second.start_copies(owns_keys ? v : gradient, first, owned);
    fetch(0, begin);
    QueryFacts own_facts[2];
    if constexpr (!owns_keys)
      own_facts[0] = find_facts(first + sum_row(0)), own_facts[1] = find_facts(first + sum_row(2));

    f32 for_first[Own::First::padded / 8][4] = {}, for_values[Own::Second::padded / 8][4] = {};
    int stage = 1;
    for (Index start = begin; start < end; start += tile) {
      stage ^= 1;
      await_copies<0>();
      __syncthreads();
      if (start + tile < end) fetch(stage ^ 1, start + tile);
      f32 weights[tile / 8][4] = {}, for_scores[tile / 8][4] = {};
      add_dots(weights, own.first, stage_at(stage).first);
      add_dots(for_scores, own.second, stage_at(stage).second);
      FOR_EACH_SUM(tile) {
        const Index row = first + sum_row(j), column = start + sum_column(i, j);
        const QueryFacts query = owns_keys ? shared_facts[stage * tile + sum_column(i, j)] : own_facts[j / 2];
        const f32 score = fma(weights[i][j], scale, owns_keys ? mask.at(column, row) : mask.at(row, column));
        const f32 weight = weight_of(score - query.logarithm, Mask::is_stored ? query.remainder : 0);
        weights[i][j] = column < end ? weight : 0;
        for_scores[i][j] = weights[i][j] * (for_scores[i][j] - query.mean);
      }
      stage_at(stage).first.add_weighted(for_first, for_scores);
      if constexpr (owns_keys) stage_at(stage).second.add_weighted(for_values, weights);
    }
    await_copies<0>();
    put<Plan::key_width>(owns_keys ? for_k : for_q, owned, for_first, scale);
    if constexpr (owns_keys) put<Plan::value_width>(for_v, owned, for_values, 1);
  }

  /// By the four threads that share a row.
  QueryFacts find_facts(Index wanted) const {
    const Index query = least(wanted, queries - 1);
    f32 mean = 0;
    for (int column = threadIdx.x % 4 * 8; column < Plan::value_width; column += 32) {
      const Pack<T, 8> a = load<8>(output[query] + column), b = load<8>(gradient[query] + column);
      UNROLL for (int i = 0; i < 8; ++i) mean = fma(widen(a.lanes[i]), widen(b.lanes[i]), mean);
    }
    const QueryFacts found = {statistics[0][query], Mask::is_stored ? statistics[1][query] : 0,
                              fold_threads<1, 4, warp_size>(mean, fold::add{})};
    if (wanted == query && threadIdx.x % 4 == 0) facts[query] = found;
    return found;
  }

  template <class OwnTile, class Other>
  static void add_dots(f32 (&sums)[tile / 8][4], const OwnTile& own, const Other& other) {
    UNROLL for (int column = 0; column < OwnTile::padded; column += 16) {
      u32 words[4];
      own.fragment(first_warp_row(), column, words);
      other.add_dots(sums, words, column);
    }
  }

  template <int width, class Sums>
  void put(const Matrix<T>& matrix, Index rows, const Sums& sums, f32 factor) const {
    FOR_EACH_SUM(width) {
      if (j % 2 != 0 || first + sum_row(j) >= rows) continue;
      *reinterpret_cast<u32*>(matrix[first + sum_row(j)] + sum_column(i, j)) =
          round_pair<T>(sums[i][j] * factor, sums[i][j | 1] * factor);
    }
  }
};
