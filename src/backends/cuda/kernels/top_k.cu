// The k best elements of each row, best first and with ties to the lower index.
//
// A `Rows` type supplies the elements as unsigned keys, of which the larger is the better:
//   Key, key_bits, lanes    The keys' type, how many of its bits are used, and how many `keys` gives at once.
//   length, k
//   key(row, i), keys(row, i)
//   emit(row, rank, i)      Writes element i as a result.
// An entry is a key followed by the complement of its position, so that no two are equal.
#pragma once

#include "prelude.cu"

/// An unsigned number that orders as `value` does, with NaN above infinity and both zeros equal.
template <class T>
Unsigned<sizeof(T)> order_key(T value) {
  using Key = Unsigned<sizeof(T)>;
  constexpr Key sign = Key(1) << (8 * sizeof(T) - 1);
  const Key bits = bit_cast<Key>(value);
  if constexpr (is_floating<T>) {
    const Wide<T> wide = widen(value);
    return wide != wide ? Key(~Key(0)) : wide < 0 ? Key(~bits) : Key(bits | sign);
  } else if constexpr (is_same<T, boolean>) {
    return bits != 0;
  } else {
    return is_signed<T> ? bits ^ sign : bits;
  }
}

/// The rows of an array.
template <class T, bool largest, int lanes_>
struct StoredRows {
  using Key = Unsigned<sizeof(T)>;
  static constexpr int key_bits = 8 * sizeof(T);
  static constexpr int lanes = lanes_;

  Index length, k;
  T* values;
  i64* indices;
  const T* elements;

  static Key rank_of(T value) { return largest ? order_key(value) : Key(~order_key(value)); }
  Key key(Index row, Index i) const { return rank_of(elements[row * length + i]); }
  Pack<Key, lanes> keys(Index row, Index i) const {
    const Pack<T, lanes> pack = load<lanes>(elements + row * length + i);
    Pack<Key, lanes> result;
    UNROLL for (int lane = 0; lane < lanes; ++lane) result.lanes[lane] = rank_of(pack.lanes[lane]);
    return result;
  }
  void emit(Index row, Index rank, Index i) const {
    if (values != nullptr) values[row * k + rank] = elements[row * length + i];
    if (indices != nullptr) indices[row * k + rank] = i;
  }
};

using u128 = unsigned __int128;

/// Makes and takes apart the entries of a list of `count` keys.
template <class Entry>
struct EntryCode {
  int position_bits;

  explicit EntryCode(Index count) : position_bits(64 - __clzll(count)) {}
  Entry mask() const { return (Entry(1) << position_bits) - 1; }
  /// Never 0, which is left for padding.
  Entry entry(u64 key, Index position) const { return Entry(key) << position_bits | (mask() - position); }
  u64 key(Entry entry) const { return u64(entry >> position_bits); }
  Index position(Entry entry) const { return Index(~entry & mask()); }
};

/// For short rows and k up to 32: a warp holds a row in registers, and takes its best element k times.
template <int per_lane, class Rows>
void top_k_by_warp(const Rows& rows, Index row_count) {
  const int lane = threadIdx.x % warp_size;
  const Index row = Index(blockIdx.x) * (blockDim.x / warp_size) + threadIdx.x / warp_size;
  if (row >= row_count) return;
  constexpr u32 gone = ~0u;
  u32 keys[per_lane];
  u32 positions[per_lane];
  UNROLL for (int i = 0; i < per_lane; ++i) {
    const int position = i * warp_size + lane;
    keys[i] = position < rows.length ? rows.key(row, position) : 0;
    positions[i] = position < rows.length ? position : gone;
  }
  u32 own_result = 0;
  for (int rank = 0; rank < rows.k; ++rank) {
    u32 best = 0;
    UNROLL for (int i = 0; i < per_lane; ++i) best = max(best, keys[i]);
    best = __reduce_max_sync(all_lanes, best);
    u32 winner = gone;
    UNROLL for (int i = 0; i < per_lane; ++i) winner = keys[i] == best ? min(winner, positions[i]) : winner;
    winner = __reduce_min_sync(all_lanes, winner);
    UNROLL for (int i = 0; i < per_lane; ++i) {
      if (positions[i] == winner) keys[i] = 0, positions[i] = gone;
    }
    if (lane == rank) own_result = winner;
  }
  if (lane < rows.k) rows.emit(row, lane, own_result);
}

/// The first pass over long rows: the best key of each chunk of `team * loads * Rows::lanes` elements.
template <int team, int loads, class Rows>
void best_of_chunks(const Rows& rows, Index first_row, Index total, Divisor chunks,
                    typename Rows::Key* best_keys) {
  const Index slot = Index(blockIdx.x) * (blockDim.x / team) + threadIdx.x / team;
  Index row = least(slot, total - 1);
  const Index first = chunks.split(row) * (team * loads * Rows::lanes) + threadIdx.x % team * Rows::lanes;
  Pack<typename Rows::Key, Rows::lanes> packs[loads];
  // Past the end it repeats the last elements, which are in the same chunk.
  UNROLL for (int i = 0; i < loads; ++i) {
    packs[i] = rows.keys(first_row + row, least(first + i * team * Rows::lanes, rows.length - Rows::lanes));
  }
  Wide<typename Rows::Key> best = 0;
  UNROLL for (int i = 0; i < loads; ++i) {
    UNROLL for (int lane = 0; lane < Rows::lanes; ++lane) best =
        greatest<decltype(best)>(best, packs[i].lanes[lane]);
  }
  best = fold_threads<1, team, warp_size>(best, fold::maximum{});
  if (slot < total && threadIdx.x % team == 0) best_keys[slot] = best;
}

/// A block's bitonic sort, largest first, of `count` entries in shared memory that has room for a power of
/// two.
template <class Entry>
void sort_entries(Entry* entries, int count) {
  const int padded = count <= 1 ? 1 : 1 << (32 - __clz(count - 1));
#pragma unroll 1
  for (int i = count + threadIdx.x; i < padded; i += blockDim.x) entries[i] = 0;
  __syncthreads();
  for (int run = 2; run <= padded; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
#pragma unroll 1
      for (int pair = threadIdx.x; pair < padded / 2; pair += blockDim.x) {
        const int low = 2 * pair - (pair & (distance - 1));
        const Entry a = entries[low];
        const Entry b = entries[low + distance];
        if ((a < b) == ((low & run) == 0)) entries[low] = b, entries[low + distance] = a;
      }
      // A warp's pairs stay within its own 64 entries until a step reaches further.
      if (distance > warp_size || (distance == 1 && run > warp_size)) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }
  __syncthreads();
}

/// A block's radix selection. It raises a floor, one digit a pass, until the entries above it fit in `best`.
template <class Entry, int capacity, int threads>
struct Selection {
  static constexpr int digit_bits = threads >= 256 ? 11 : 8;
  static constexpr int bins = 1 << digit_bits;

  Entry best[capacity];
  u32 histogram[bins];
  u32 warp_totals[threads / warp_size];
  u32 kept;
  int chosen_bin;

  /// Leaves the k largest of `count` entries of `bits` bits at the start of `best`, sorted. At least k of
  /// them are at or above `floor`, which is not 0.
  template <class EntryAt>
  void find(Index count, int k, int bits, Entry floor, const EntryAt& entry_at) {
    for (Entry prefix = 0;;) {
      const int shift = greatest(bits - digit_bits, 0);
      scan(count, floor, prefix, shift, entry_at);
      if (kept <= capacity) break;
      choose_bin(k);
      prefix += Entry(chosen_bin) << shift;
      floor = greatest(floor, prefix);
      bits = shift;
    }
    sort_entries(best, int(kept));
  }

  /// Keeps the entries from `floor` up, and counts them by their digit. The last bin also takes those that
  /// are beyond all digits.
  template <class EntryAt>
  void scan(Index count, Entry floor, Entry prefix, int shift, const EntryAt& entry_at) {
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins; bin += threads) histogram[bin] = 0;
    if (threadIdx.x == 0) kept = 0;
    __syncthreads();
    constexpr int batch = 4;
    bool has_room = true;
    for (Index first = threadIdx.x; first < count; first += batch * threads) {
      Entry entries[batch];
      UNROLL for (int i = 0; i < batch; ++i) entries[i] = entry_at(least(first + i * threads, count - 1));
      UNROLL for (int i = 0; i < batch; ++i) {
        if (first + i * threads >= count || entries[i] < floor) continue;
        atomicAdd(&histogram[int(least<Entry>((entries[i] - prefix) >> shift, bins - 1))], 1u);
        if (!has_room) continue;
        const u32 slot = atomicAdd(&kept, 1u);
        has_room = slot < capacity;
        if (has_room) best[slot] = entries[i];
      }
    }
    __syncthreads();
  }

  /// Finds the bin that holds the k-th largest entry.
  void choose_bin(int k) {
    constexpr int per_thread = bins / threads;
    const int lane = threadIdx.x % warp_size;
    const int top = bins - 1 - threadIdx.x * per_thread;
    u32 own = 0;
    UNROLL for (int i = 0; i < per_thread; ++i) own += histogram[top - i];
    u32 through = own;
    UNROLL for (int distance = 1; distance < warp_size; distance *= 2) {
      const u32 earlier = __shfl_up_sync(all_lanes, through, distance);
      if (lane >= distance) through += earlier;
    }
    if (lane == warp_size - 1) warp_totals[threadIdx.x / warp_size] = through;
    __syncthreads();
    through += __reduce_add_sync(all_lanes, lane < threadIdx.x / warp_size ? warp_totals[lane] : 0);
    if (u32 above = through - own; above < k && through >= k) {
      int bin = top;
      while ((above += histogram[bin]) < k) --bin;
      chosen_bin = bin;
    }
    __syncthreads();
  }
};

/// A block finds one row's results. With a `chunk` length, it looks only at the k chunks with the best keys:
/// taking equal chunks in order keeps ties exact.
template <class Entry, int capacity, int threads, int chunk, class Rows>
void top_k_by_block(const Rows& rows, Index first_row, const typename Rows::Key* best_keys) {
  __shared__ Selection<Entry, capacity, threads> selection;
  const Index row = first_row + blockIdx.x;
  const int k = rows.k;
  const EntryCode<Entry> code(rows.length);
  const int bits = Rows::key_bits + code.position_bits;
  if constexpr (chunk == 0) {
    selection.find(rows.length, k, bits, 1, [&](Index i) { return code.entry(rows.key(row, i), i); });
  } else {
    __shared__ Index starts[capacity / 2];
    const Index chunks = (rows.length + chunk - 1) / chunk;
    // A chunk stands at its last position, so that the k-th is a floor for the elements.
    selection.find(chunks, k, bits, 1, [&](Index i) {
      return code.entry(best_keys[blockIdx.x * chunks + i], least(i * chunk + chunk, rows.length) - 1);
    });
    for (int i = threadIdx.x; i < k; i += threads) starts[i] = code.position(selection.best[i]) & -chunk;
    selection.find(k * chunk, k, bits, selection.best[k - 1], [&](u32 candidate) {
      const Index i = starts[candidate / chunk] + candidate % chunk;
      const Entry entry = code.entry(rows.key(row, least(i, rows.length - 1)), i);
      return i < rows.length ? entry : 0;
    });
  }
#pragma unroll 1
  for (int rank = threadIdx.x; rank < k; rank += threads)
    rows.emit(row, rank, code.position(selection.best[rank]));
}

/// For a k too large to select: a block sorts one run of a row into `sorted`, and `merge_runs` does the rest.
template <class Entry, int run, class Rows>
void sort_runs(const Rows& rows, Index first_row, Divisor runs, Entry* sorted) {
  __shared__ Entry entries[run];
  const EntryCode<Entry> code(rows.length);
  Index row = blockIdx.x;
  const Index first = runs.split(row) * run;
  const int count = least<Index>(rows.length - first, run);
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    entries[i] = code.entry(rows.key(first_row + row, first + i), first + i);
  }
  sort_entries(entries, count);
  for (int i = threadIdx.x; i < count; i += blockDim.x) sorted[row * rows.length + first + i] = entries[i];
}

/// Merges pairs of runs: a thread places one entry by counting the larger ones in the other run. Only the
/// best k of a run are looked at or kept. The merge that leaves one run emits the results.
template <class Entry, class Rows>
void merge_runs(const Rows& rows, Index first_row, Index total, Divisor length, Index run, const Entry* from,
                Entry* to) {
  Index row = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= total) return;
  const Index i = length.split(row);
  const Index own_rank = i & (run - 1);
  if (own_rank >= rows.k) return;
  from += row * rows.length;
  const Entry entry = from[i];
  const Index other = (i - own_rank) ^ run;
  Index larger = 0;
  for (Index end = least(least(run, rows.k), rows.length - other); larger < end;) {
    const Index middle = larger + (end - larger) / 2;
    if (from[other + middle] > entry) {
      larger = middle + 1;
    } else {
      end = middle;
    }
  }
  const Index rank = own_rank + larger;
  if (rank >= rows.k) return;
  if (run >= rows.length - run) {
    rows.emit(first_row + row, rank, EntryCode<Entry>(rows.length).position(entry));
  } else {
    to[row * rows.length + (other & ~run) + rank] = entry;
  }
}
