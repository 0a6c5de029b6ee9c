// `sums[p, indices[p,j,q], q] += updates[p,j,q]`, in the order of j and with no atomics: the destination's
// middle axis is cut into parts, and whoever owns a part reads every index and takes those that fall in it.
#pragma once

#include "prelude.cu"

template <class T>
struct Strided {
  const T* data;
  Index outer, middle, inner;

  T operator()(Index p, Index j, Index q) const { return data[p * outer + j * middle + q * inner]; }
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
    const Index index = indices(p, j, q);
    if (index >= first && index - first < shape.part_length) {
      sums[(p * shape.length + index) * shape.inner + q] += widen(updates(p, j, q));
    }
  }
}

/// For indices that do not depend on q. A warp owns a part for 32 values of q, and tests 32 indices at once.
template <class T>
void scatter_by_warp(Wide<T>* sums, Strided<i64> indices, Strided<T> updates, ScatterShape shape,
                     Divisor parts, Divisor columns) {
  const int lane = threadIdx.x % warp_size;
  Index p = Index(blockIdx.x) * (blockDim.x / warp_size) + threadIdx.x / warp_size;
  if (p >= shape.owners) return;
  const Index q = columns.split(p) * warp_size + lane;
  const Index first = parts.split(p) * shape.part_length;
  for (Index start = 0; start < shape.updates; start += warp_size) {
    const Index own = start + lane < shape.updates ? indices(p, start + lane, 0) : -1;
    u32 hits = __ballot_sync(all_lanes, own >= first && own - first < shape.part_length);
    for (; hits != 0; hits &= hits - 1) {
      const int source = __ffs(hits) - 1;
      const Index index = __shfl_sync(all_lanes, own, source);
      if (q < shape.inner)
        sums[(p * shape.length + index) * shape.inner + q] += widen(updates(p, start + source, q));
    }
  }
}
