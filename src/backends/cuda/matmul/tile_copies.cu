// Hopper's engine that copies whole tiles.
#pragma once

#include "barrier.cu"
#include "warpgroup.cu"

/// The driver's description of a matrix and of its tiles, which arrive as `SwizzledTile`s with zeros outside.
struct alignas(64) TileMap {
  u64 words[16];

  /// The tile goes to the same place, and counts at the same barrier, in the cluster's first `blocks`.
  template <int blocks>
  void start_copy(SwizzledTile tile, int line, int k, Barrier barrier) const {
#define COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if constexpr (blocks == 1) {
      asm volatile(COPY " [%0], [%1, {%2, %3}], [%4];" ::"r"(tile.address), "l"(this), "r"(k), "r"(line),
                   "r"(barrier.address)
                   : "memory");
    } else {
      asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(tile.address), "l"(this),
                   "r"(k), "r"(line), "r"(barrier.address), "h"(u16((1 << blocks) - 1))
                   : "memory");
    }
#undef COPY
  }
};
