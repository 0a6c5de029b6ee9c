// Hopper's engine that copies whole tiles, and the barriers in shared memory that count their bytes.
#pragma once

#include "warpgroup.cu"

/// It opens when its threads and the bytes that they announced have arrived, and then starts the next round.
struct Barrier {
  u32 address;

  void prepare(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  void announce(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  void arrive_in(int block) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, block)) : "memory");
  }
  /// It tells only even rounds from odd ones. Round -1 counts as over.
  void await(int round) const {
    u32 is_open;
    do {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
          : "=r"(is_open)
          : "r"(address), "r"(round & 1)
          : "memory");
    } while (!is_open);
  }
};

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
