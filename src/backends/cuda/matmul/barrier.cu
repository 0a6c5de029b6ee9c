// Barriers in shared memory, by which warps with different jobs hand each other work.
#pragma once

#include "staging.cu"

/// It opens when its threads and the bytes that they announced have arrived, and then starts the next round.
struct Barrier {
  u32 address;

  void prepare(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  /// One arrival for the whole warp.
  void arrive_together() const {
    __syncwarp();
    if (threadIdx.x % warp_size == 0)
      asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(address) : "memory");
  }
  /// This thread arrives once the copies that it has started are done.
  void arrive_with_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  void announce(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  void arrive_in(int block) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, block)) : "memory");
  }

  /// It tells only even rounds from odd ones. Round -1 counts as over.
  template <bool may_sleep = false>
  bool is_over(int round) const {
    u32 is_open;
#define ASK(verb)                                                                                       \
  asm volatile("{.reg .pred p; mbarrier." verb ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" \
               : "=r"(is_open)                                                                          \
               : "r"(address), "r"(round & 1)                                                           \
               : "memory")
    if constexpr (may_sleep) {
      ASK("try_wait");
    } else {
      ASK("test_wait");
    }
#undef ASK
    return is_open;
  }
  void await(int round) const {
    constexpr bool can_sleep = __CUDA_ARCH__ >= 900;
    while (!is_over<can_sleep>(round)) {
      if constexpr (!can_sleep) __nanosleep(20);
    }
  }
};
