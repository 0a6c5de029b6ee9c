// Copies into shared memory that run in the background, and the shared memory of a cluster.
#pragma once

#include "prelude.cu"

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

/// Starts to copy 16 aligned bytes, or to write zeros without reading if not `is_inside`.
template <bool is_read_again = false>
void start_copy(u32 destination, const void* source, bool is_inside) {
#define COPY(cache)                                                                                    \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), \
               "r"(is_inside ? 16 : 0)                                                                 \
               : "memory")
  if constexpr (is_read_again) {
    COPY("ca");
  } else {
    COPY("cg");
  }
#undef COPY
}

/// The same for data that is read once, which then leaves the second-level cache before anything else does.
template <int bytes = 16>
void start_stream(u32 destination, const void* source, bool is_inside = true) {
  // Up to CUDA 13.3, ptxas writes an illegal instruction if it can take a uniform term out of this address.
  // It cannot know that the other operand is 0.
  destination ^= threadIdx.y;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
                 "l"(source), "r"(is_inside ? 16 : 0), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(destination), "l"(source), "n"(bytes)
                 : "memory");
  }
}

/// Makes a group of the copies that this thread has started since the last one.
inline void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups but the newest `pending`.
template <int pending>
void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

inline void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// The same place in the shared memory of another block of the cluster.
inline u32 in_block(u32 own_address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(own_address) : "r"(block));
  return own_address;
}
