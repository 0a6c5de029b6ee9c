// Products of 64 rows by a warpgroup, four neighbouring warps, with both factors in shared memory.
//
// A factor is a `SwizzledTile`. Each warp gets 16 of the rows, in the layout of `tensor_cores.cu` for each 8
// columns.
#pragma once

#include "prelude.cu"
#include "tensor_cores.cu"

/// Lines of 64 16-bit elements along the depth, from an address that is a multiple of 1024.
struct SwizzledTile {
  static constexpr int depth = 64, line_bytes = 128;

  u32 address;

  /// Each line has its 16-byte pieces in another order, which keeps a column out of one bank.
  u32 piece(int line, int index) const { return address + line * line_bytes + (index ^ line % 8) * 16; }
  SwizzledTile from(int line) const { return {address + line * line_bytes}; }
  /// For the 16 elements of the depth from `k`: the address, 1024 bytes to the next 8 lines, and the swizzle.
  u64 descriptor(int k) const {
    return (((address & 0x3ffff) >> 4 | 1 << 16) + k / 8) | u64(1024 >> 4) << 32 | u64(1) << 62;
  }
};

/// Hopper's own instruction, which runs in the background between `start` and `finish`.
template <class T, int columns>
struct WarpgroupSums {
  f32 sums[columns / 8][4] = {};

  /// The shuffle shows the compiler that a warp's threads agree.
  int first_row = __shfl_sync(all_lanes, threadIdx.x / 128, 0) * 64;

  /// Each thread calls this between filling a tile and the barrier that hands it over.
  static void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  void start(SwizzledTile a, SwizzledTile b) {
    const SwizzledTile rows = a.from(first_row);
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int k = 0; k < SwizzledTile::depth; k += 16) add(rows.descriptor(k), b.descriptor(k));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  void finish() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }

 private:
  /// Keeps the compiler from moving a use of the sums to where they are still being written.
  void pin() {
    UNROLL for (auto& four : sums) asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]),
                                                "+f"(four[3])::"memory");
  }

  // clang-format off
  void add(u64 a, u64 b) {
#define SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3)
#define NAMES_16 "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17"
#define NAMES_32 NAMES_16 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define NAMES_64 NAMES_32 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49" \
                          ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define ADD_AS(type, width, names, ...)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" names \
               "}, %0, %1, 1, 1, 1, 0, 0;" : "+l"(a), "+l"(b), __VA_ARGS__)
#define ADD(width, ...)                                                             \
  if constexpr (columns == width && is_same<T, f16>) ADD_AS("f16", width, __VA_ARGS__); \
  if constexpr (columns == width && is_same<T, bf16>) ADD_AS("bf16", width, __VA_ARGS__)
    ADD(32, NAMES_16, SUMS_16(0));
    ADD(64, NAMES_32, SUMS_16(0), SUMS_16(4));
    ADD(128, NAMES_64, SUMS_16(0), SUMS_16(4), SUMS_16(8), SUMS_16(12));
  }
  // clang-format on
};

/// The same from the instructions that every supported GPU has.
template <class T, int columns>
struct WarpSums {
  f32 sums[columns / 8][4] = {};

  static void publish() {}

  void start(SwizzledTile a, SwizzledTile b) {
    const int line = threadIdx.x % 16;
    UNROLL for (int k = 0; k < SwizzledTile::depth; k += 16) {
      const int piece = k / 8 + threadIdx.x % warp_size / 16;
      u32 left[4], right[4];
      load_quarters<false>(a.from(threadIdx.x / warp_size * 16).piece(line, piece), left);
      UNROLL for (int column = 0; column < columns; column += 16) {
        load_quarters<false>(b.from(column).piece(line, piece), right);
        multiply_halves<T>(sums[column / 8], left, {right[0], right[2]});
        multiply_halves<T>(sums[column / 8 + 1], left, {right[1], right[3]});
      }
    }
  }

  void finish() {}
};
