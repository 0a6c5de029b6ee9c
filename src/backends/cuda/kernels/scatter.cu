// `sums[p, indices[p,j,q], q] += updates[p,j,q]`, in the order of j and with no atomics: the destination's
// middle axis is cut into parts, and whoever owns a part reads every index and takes those that fall in it.
#pragma once

#include "prelude.cu"

template <class T>
struct Strided {
  const T* data;
  Index outer, middle, inner;

  const T* at(Index p, Index j, Index q) const { return data + (p * outer + j * middle + q * inner); }
};

struct ScatterShape {
  Index owners, length, updates, inner, part_length;
};

/// A thread owns a part for one (p, q).
template <class T>
void scatter_by_thread(Wide<T>* sums, Strided<i64> indices, Strided<T> updates, ScatterShape shape,
                       Divisor parts, Divisor columns) {
  Index p = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (p >= shape.owners) return;
  const Index q = columns.split(p);
  const Index first = parts.split(p) * shape.part_length;
  for (Index j = 0; j < shape.updates; ++j) {
    const Index index = *indices.at(p, j, q);
    if (index >= first && index - first < shape.part_length) {
      sums[(p * shape.length + index) * shape.inner + q] += widen(*updates.at(p, j, q));
    }
  }
}

/// The indices of a stretch that fall in a block's parts, in order, with their places in the stretch.
template <int threads>
struct Shortlist {
  static constexpr int tests = 8, stretch = tests * threads;

  Index indices[stretch];
  u16 places[stretch];
  int warp_counts[threads / warp_size];

  /// Gives how many lie from `low` up to `high`.
  template <class IndexAt>
  int fill(Index low, Index high, const IndexAt& index_at) {
    const int lane = threadIdx.x % warp_size, warp = threadIdx.x / warp_size;
    const auto place = [&](int i) { return (warp * tests + i) * warp_size + lane; };
    Index own[tests];
    UNROLL for (int i = 0; i < tests; ++i) own[i] = index_at(place(i));
    int count = 0;
    UNROLL for (const Index index : own) count += index >= low && index < high;
    count = __reduce_add_sync(all_lanes, count);
    if (lane == 0) warp_counts[warp] = count;
    __syncthreads();
    count = lane < threads / warp_size ? warp_counts[lane] : 0;
    int next = __reduce_add_sync(all_lanes, lane < warp ? count : 0);
    UNROLL for (int i = 0; i < tests; ++i) {
      const u32 hits = __ballot_sync(all_lanes, own[i] >= low && own[i] < high);
      const int slot = next + __popc(hits & ((1u << lane) - 1));
      if (hits >> lane & 1) indices[slot] = own[i], places[slot] = place(i);
      next += __popc(hits);
    }
    __syncthreads();
    return __reduce_add_sync(all_lanes, count);
  }
};

/// For indices that do not depend on q. A warp owns a part for 32 runs of `lanes` values of q, and a block's
/// warps share one p and its shortlist. A warp's latest destination stays in registers, which makes an index
/// that repeats cheap.
template <int threads, int lanes, class T>
void scatter_by_warp(Wide<T>* sums, Strided<i64> indices, Strided<T> updates, ScatterShape shape,
                     Divisor blocks, Divisor columns) {
  constexpr int warps = threads / warp_size, batch = 8;
  __shared__ Shortlist<threads> list;
  const int lane = threadIdx.x % warp_size;
  Index p = blockIdx.x;
  const Index first_owner = blocks.split(p) * warps;
  const auto part_start = [&](Index owner) { return owner / Index(columns.length) * shape.part_length; };
  const Index low = part_start(first_owner), high = part_start(first_owner + warps - 1) + shape.part_length;
  Index part = first_owner + threadIdx.x / warp_size;
  const Index wanted = (columns.split(part) * warp_size + lane) * lanes;
  const Index q = least(wanted, shape.inner - lanes), first = part * shape.part_length;

  Wide<T>* destination = nullptr;
  Pack<Wide<T>, lanes> sum;
  const auto flush = [&] {
    if (destination != nullptr && q == wanted) store(destination, sum);
  };
  for (Index start = 0; start < shape.updates; start += list.stretch) {
    const int count = list.fill(low, high, [&](int place) -> Index {
      return start + place < shape.updates ? *indices.at(p, start + place, 0) : -1;
    });
    for (int base = 0; base < count; base += warp_size) {
      const Index own = base + lane < count ? list.indices[base + lane] : -1;
      for (u32 hits = __ballot_sync(all_lanes, own >= first && own - first < shape.part_length); hits != 0;) {
        Pack<T, lanes> terms[batch];
        u32 ahead = hits;
        UNROLL for (int i = 0; i < batch && ahead != 0; ++i, ahead &= ahead - 1) terms[i] =
            load<lanes>(updates.at(p, start + list.places[base + __ffs(ahead) - 1], q));
        UNROLL for (int i = 0; i < batch && hits != 0; ++i, hits &= hits - 1) {
          Wide<T>* const next =
              sums + (p * shape.length + list.indices[base + __ffs(hits) - 1]) * shape.inner + q;
          if (next != destination) flush(), sum = load<lanes>(destination = next);
          UNROLL for (int j = 0; j < lanes; ++j) sum.lanes[j] += widen(terms[i].lanes[j]);
        }
      }
    }
  }
  flush();
}

/// For a `Fold` whose result does not depend on the order. A thread takes an update.
template <class T, class Fold>
void scatter_atomically(T* result, Strided<i64> indices, Strided<T> updates, Index total, Index length,
                        Divisor count, Divisor inner, Fold fold) {
  Index p = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (p >= total) return;
  const Index q = inner.split(p), j = count.split(p);
  T* const target = result + (p * length + Index(*indices.at(p, j, q))) * Index(inner.length) + q;
  const T update = *updates.at(p, j, q);
  using Bits = Unsigned<sizeof(T)>;
  Bits* const bits = reinterpret_cast<Bits*>(target);
  if constexpr (!is_floating<T> && is_same<Fold, fold::maximum>) {
    atomicMax(target, update);
  } else if constexpr (is_same<Fold, fold::add>) {
    atomicAdd(bits, Bits(update));
  } else {
    for (Bits seen = *bits;;) {
      const Bits held = seen;
      const T value = bit_cast<T>(held);
      // Between two zeros or two NaNs the bits decide, so that every order gives the same.
      const bool is_tie = is_floating<T> && (value == update || (value != value && update != update));
      const Bits wanted = is_tie ? least(held, bit_cast<Bits>(update)) : bit_cast<Bits>(fold(value, update));
      if (wanted == held || (seen = atomicCAS(bits, held, wanted)) == held) break;
    }
  }
}
