// `softmax(q @ k' * scale + mask) @ v` in one pass over the keys, with a running maximum and sum for each
// query.
//
// `Plan` gives the type `T`, the widths `key_width` and `value_width`, the operation's flags, and whether the
// keys are cut into parts, `is_split`. The rows of q, k and v are runs of aligned vectors.
#pragma once

#include "prelude.cu"

/// One batch of an operand.
template <class T>
struct Matrix {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
};

inline f32 infinity() { return __int_as_float(0x7f800000); }

/// A mask gives its entry `at` one query and key, or for a `run` of 8 keys from a multiple of 8. A stored one
/// that `hides` keys also tells which it `shows`.
template <bool is_causal_>
struct ComputedMask {
  static constexpr bool is_causal = is_causal_, is_stored = false, hides = false;

  f32 at(Index query, Index key) const { return is_causal && key > query ? -infinity() : 0; }
  void run(Index query, Index first, f32 (&entries)[8]) const {
    UNROLL for (int i = 0; i < 8; ++i) entries[i] = at(query, first + i);
  }
};

template <class T, bool hides_>
struct StoredMask {
  static constexpr bool is_causal = false, is_stored = true, hides = hides_;

  const T* data;
  Index query_stride, key_stride, queries, keys;
  bool has_vectors;
  struct {
    const boolean* data;
    Index query_stride, key_stride;
  } seen;

  bool shows(Index query, Index key) const {
    const Index at = least(query, queries - 1) * seen.query_stride + least(key, keys - 1) * seen.key_stride;
    return widen(seen.data[at]) != 0;
  }
  const T* row(Index query) const { return data + least(query, queries - 1) * query_stride; }
  f32 at(Index query, Index key) const { return widen(row(query)[least(key, keys - 1) * key_stride]); }
  void run(Index query, Index first, f32 (&entries)[8]) const {
    if (has_vectors) {
      const Pack<T, 8> pack = load<8>(row(query) + least(first, keys - 8));
      UNROLL for (int i = 0; i < 8; ++i) entries[i] = widen(pack.lanes[i]);
    } else {
      UNROLL for (int i = 0; i < 8; ++i) entries[i] = at(query, first + i);
    }
  }
};

/// Whether adding the mask is enough to hide a product: scores below 1e22 are lost in the rounding of -1e30.
inline bool is_absorbed(f32 product, f32 scale) { return fabs(product) < 1e22f / fmax(fabs(scale), 1.0f); }

/// What is known of a stored mask without reading it. Either may be null.
struct KeyBounds {
  /// For each query: the keys from `ends` on get no weight, and the mask is zero before `open`.
  Matrix<const i64> ends, open;

  /// The same for all of the `count` queries from `first`. A whole warp must call these.
  template <int count, class Mask>
  Index end(Index first, Index queries, Index keys) const {
    if (Mask::is_causal) return least<Index>(first + count, keys);
    return ends.data == nullptr ? keys : least(fold_rows<count>(ends, first, queries, fold::maximum{}), keys);
  }
  template <int count, class Mask>
  Index masked_from(Index first, Index queries, Index keys) const {
    if (!Mask::is_stored) return Mask::is_causal ? first + 1 : keys;
    return open.data == nullptr ? 0 : fold_rows<count>(open, first, queries, fold::minimum{});
  }

 private:
  template <int count, class Fold>
  static Index fold_rows(Matrix<const i64> rows, Index first, Index end, Fold fold) {
    const auto own = [&](int i) -> Index {
      return *rows[least<Index>(first + (i + threadIdx.x % warp_size) % count, end - 1)];
    };
    Index result = own(0);
    UNROLL for (int i = warp_size; i < count; i += warp_size) result = fold(result, own(i));
    return count == 1 ? result : fold_threads<1, warp_size, warp_size>(result, fold);
  }
};

constexpr f32 log2_e = 1.44269504f;

inline f32 power_of_two(f32 exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

/// `exp(score - largest)`, which is 0 while every score so far is minus infinity.
inline f32 weight_of(f32 score, f32 largest) {
  return power_of_two((score - (largest == -infinity() ? 0 : largest)) * log2_e);
}

/// Takes one batch's results, or those of one part of its keys.
template <class Plan>
struct Results {
  using T = typename Plan::T;
  /// A part has a row for each query: the weighted values, the largest score and the sum of weights.
  static constexpr int part_width = Plan::value_width + 2;

  Matrix<T> output;
  /// For the gradient, or null: the logarithm of each query's sum of exponentials, and then what rounding
  /// took from it, which matters beside a huge mask.
  Matrix<f32> statistics;
  f32* part;

  static bool is_zeroed(f32 total) {
    return Plan::zeroes_nan ? !(total > 0) : Plan::zeroes_idle && total == 0;
  }

  /// Of `count` neighbouring columns.
  template <int count, bool is_final = !Plan::is_split>
  void put(Index query, int column, const Pack<f32, count>& sums, f32 largest, f32 total) const {
    if constexpr (is_final) {
      const f32 inverse = 1 / total;
      Pack<T, count> pack;
      UNROLL for (int i = 0; i < count; ++i) pack.lanes[i] =
          convert<T>(is_zeroed(total) ? 0 : sums.lanes[i] * inverse);
      store(output[query] + column, pack);
      if (column != 0 || statistics.data == nullptr) return;
      const f32 logarithm = largest + log(total);
      statistics[0][query] = is_zeroed(total) ? infinity() : logarithm;
      statistics[1][query] = is_zeroed(total) ? 0 : (largest - logarithm) + log(total);
    } else {
      f32* const row = part + query * part_width;
      UNROLL for (int i = 0; i < count; ++i) row[column + i] = sums.lanes[i];
      if (column == 0) row[Plan::value_width] = largest, row[Plan::value_width + 1] = total;
    }
  }

  struct Mixture {
    f32 sum = 0, largest = -infinity(), total = 0;
  };
  /// Of `count` rows of parts, which are `step` apart, for one column.
  static Mixture mix(int column, const f32* rows, Index step, int count) {
    Mixture all;
#pragma unroll 8
    for (int i = 0; i < count; ++i) all.largest = fmax(all.largest, rows[i * step + Plan::value_width]);
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const f32 weight = weight_of(rows[i * step + Plan::value_width], all.largest);
      all.total = fma(weight, rows[i * step + Plan::value_width + 1], all.total);
      all.sum = fma(weight, rows[i * step + column], all.sum);
    }
    return all;
  }
  template <bool is_final>
  void join(Index query, int column, const f32* rows, Index step, int count) const {
    const Mixture all = mix(column, rows, step, count);
    put<1, is_final>(query, column, {all.sum}, all.largest, all.total);
  }
};

/// What one block has to do.
template <class Plan, class Mask>
struct Attention {
  using T = typename Plan::T;

  Matrix<const T> q, k, v;
  Mask mask;
  Results<Plan> results;
  f32 scale;
  Index first_query, queries, first_key, end_key;
};

/// For one query in `f32`. A team of threads holds a row, a vector each, and the teams share the keys.
template <int threads, class Plan, class Mask>
void attend_by_row(const Attention<Plan, Mask>& work) {
  using T = typename Plan::T;
  constexpr int lanes = 16 / sizeof(T), batch = 4;
  constexpr int widest = greatest(Plan::key_width, Plan::value_width) / lanes;
  constexpr int team = widest <= 4 ? 4 : widest <= 8 ? 8 : widest <= 16 ? 16 : 32;
  constexpr int teams = threads / team;
  const int column = threadIdx.x % team * lanes;
  const auto piece = [&](const T* row, int width) {
    return column < width ? load<lanes>(row + column) : Pack<T, lanes>{};
  };

  const Pack<T, lanes> query = piece(work.q[work.first_query], Plan::key_width);
  const f32 query_scale = Plan::scales_query ? work.scale : 1, scale = Plan::scales_query ? 1 : work.scale;
  f32 largest = -infinity(), total = 0, sums[lanes] = {};
  for (Index start = work.first_key; start < work.end_key; start += batch * teams) {
    const auto key_at = [&](int i) -> Index { return start + i * teams + threadIdx.x / team; };
    Pack<T, lanes> keys[batch], values[batch];
    f32 scores[batch];
    UNROLL for (int i = 0; i < batch; ++i) {
      const Index key = least(key_at(i), work.end_key - 1);
      keys[i] = piece(work.k[key], Plan::key_width);
      values[i] = piece(work.v[key], key_at(i) < work.end_key ? Plan::value_width : 0);
      scores[i] = work.mask.at(work.first_query, key);
    }
    const f32 before = largest;
    UNROLL for (int i = 0; i < batch; ++i) {
      f32 dot = 0;
      UNROLL for (int j = 0; j < lanes; ++j) dot =
          fma(widen(query.lanes[j]) * query_scale, widen(keys[i].lanes[j]), dot);
      dot = fold_threads<1, team, warp_size>(dot, fold::add{});
      if constexpr (Mask::hides) {
        if (!is_absorbed(dot, scale) && !work.mask.shows(work.first_query, key_at(i))) dot = 0;
      }
      scores[i] = key_at(i) < work.end_key ? fma(dot, scale, scores[i]) : -infinity();
      largest = fmax(largest, scores[i]);
    }
    const f32 shrink = weight_of(before, largest);
    total *= shrink;
    UNROLL for (f32& sum : sums) sum *= shrink;
    UNROLL for (int i = 0; i < batch; ++i) {
      const f32 weight = weight_of(scores[i], largest);
      total += weight;
      UNROLL for (int j = 0; j < lanes; ++j) sums[j] = fma(weight, widen(values[i].lanes[j]), sums[j]);
    }
  }

  __shared__ f32 rows[teams][Results<Plan>::part_width];
  f32* const own = rows[threadIdx.x / team];
  UNROLL for (int j = 0; j < lanes; ++j) {
    if (column < Plan::value_width) own[column + j] = sums[j];
  }
  if (column == 0) own[Plan::value_width] = largest, own[Plan::value_width + 1] = total;
  __syncthreads();
  for (int i = threadIdx.x; i < Plan::value_width; i += threads)
    work.results.template join<!Plan::is_split>(work.first_query, i, rows[0], Results<Plan>::part_width,
                                                teams);
}
