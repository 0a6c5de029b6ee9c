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

/// For indices that do not depend on q. A warp owns a part for 32 runs of `lanes` values of q, and tests 32
/// indices at once. Its latest destination stays in registers, which makes an index that repeats cheap.
template <int lanes, class T>
void scatter_by_warp(Wide<T>* sums, Strided<i64> indices, Strided<T> updates, ScatterShape shape,
                     Divisor parts, Divisor columns) {
  constexpr int tests = 8, batch = 8;
  const int lane = threadIdx.x % warp_size;
  Index p = Index(blockIdx.x) * (blockDim.x / warp_size) + threadIdx.x / warp_size;
  if (p >= shape.owners) return;
  const Index wanted = (columns.split(p) * warp_size + lane) * lanes;
  const Index q = least(wanted, shape.inner - lanes);
  const Index first = parts.split(p) * shape.part_length;

  Wide<T>* destination = nullptr;
  Pack<Wide<T>, lanes> sum;
  const auto flush = [&] {
    if (destination != nullptr && q == wanted) store(destination, sum);
  };
  const auto add_hits = [&](u32 hits, Index own, Index start) {
    while (hits != 0) {
      Pack<T, lanes> terms[batch];
      u32 ahead = hits;
      UNROLL for (int i = 0; i < batch && ahead != 0; ++i, ahead &= ahead - 1) terms[i] =
          load<lanes>(updates.at(p, start + __ffs(ahead) - 1, q));
      UNROLL for (int i = 0; i < batch && hits != 0; ++i, hits &= hits - 1) {
        Wide<T>* const next =
            sums + (p * shape.length + __shfl_sync(all_lanes, own, __ffs(hits) - 1)) * shape.inner + q;
        if (next != destination) flush(), sum = load<lanes>(destination = next);
        UNROLL for (int j = 0; j < lanes; ++j) sum.lanes[j] += widen(terms[i].lanes[j]);
      }
    }
  };
  for (Index start = 0; start < shape.updates; start += tests * warp_size) {
    Index own[tests];
    UNROLL for (int i = 0; i < tests; ++i) {
      const Index j = start + i * warp_size + lane;
      own[i] = j < shape.updates ? *indices.at(p, j, 0) : -1;
    }
    UNROLL for (int i = 0; i < tests; ++i) {
      const bool is_hit = Unsigned<sizeof(Index)>(own[i] - first) < shape.part_length;
      add_hits(__ballot_sync(all_lanes, is_hit), own[i], start + i * warp_size);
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
