// Products of 64 rows by a warpgroup, four neighbouring warps, which run in the background.
//
// Each warp gets 16 of the rows, in the layout of `tensor_cores.cu` for each 8 columns.
#pragma once

#include "prelude.cu"
#include "tensor_cores.cu"

/// The shuffle shows the compiler that a warp's threads agree.
inline int first_warpgroup_row() { return __shfl_sync(all_lanes, threadIdx.x / 128, 0) * 64; }

/// Each thread calls this between filling shared memory and the barrier that hands it over.
inline void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Keeps the compiler from moving work on these registers to where a product is using them.
template <class T, int count>
void pin(T (&registers)[count][4]) {
  UNROLL for (int i = 0; i < 4 * count; ++i) {
    if constexpr (is_same<T, f32>) asm volatile("" : "+f"(registers[i / 4][i % 4])::"memory");
    if constexpr (is_same<T, u32>) asm volatile("" : "+r"(registers[i / 4][i % 4])::"memory");
  }
}

/// The products between these two make one group.
inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all groups but the newest `pending`, and so for `sums`.
template <int pending, class... Sums>
void await_products(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
  (pin(sums), ...);
}

/// 16 elements of the depth. `b` describes shared memory, where the depth runs along it unless `transposed`.
/// So does `a`, or it is the four registers of `tensor_cores.cu`.
// clang-format off
template <class T, bool adds, bool transposed, int fours, class A>
void multiply_by_warpgroup(f32 (&sums)[fours][4], const A& a, u64 b) {
#define SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                          ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define START(type, width, names) \
  "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" names "}, "
#define MULTIPLY_AS(type, width, names, B, ADDS, TURNS, A0, A1, A2, A3, ...)                             \
  if constexpr (is_same<A, u64>)                                                                         \
    asm volatile(START(type, width, names) A0 "," B "," ADDS ", 1, 1, 0," TURNS ";"                      \
                 : __VA_ARGS__ : "l"(b), "n"(int(adds)), "n"(int(transposed)), "l"(a));                  \
  else                                                                                                   \
    asm volatile(START(type, width, names) "{" A0 "," A1 "," A2 "," A3 "}," B "," ADDS ", 1, 1," TURNS ";" \
                 : __VA_ARGS__ : "l"(b), "n"(int(adds)), "n"(int(transposed)),                           \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define MULTIPLY(width, ...)                                                                      \
  if constexpr (8 * fours == width && is_same<T, f16>) { MULTIPLY_AS("f16", width, __VA_ARGS__); } \
  if constexpr (8 * fours == width && is_same<T, bf16>) { MULTIPLY_AS("bf16", width, __VA_ARGS__); }
  MULTIPLY(32, NAMES_16, "%16", "%17", "%18", "%19", "%20", "%21", "%22", SUMS_16(0))
  MULTIPLY(64, NAMES_32, "%32", "%33", "%34", "%35", "%36", "%37", "%38", SUMS_16(0), SUMS_16(4))
  MULTIPLY(128, NAMES_64, "%64", "%65", "%66", "%67", "%68", "%69", "%70",
           SUMS_16(0), SUMS_16(4), SUMS_16(8), SUMS_16(12))
#undef MULTIPLY
}
// clang-format on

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

/// The product of two such tiles by Hopper's own instruction, between `start` and `finish`.
template <class T, int columns>
struct WarpgroupSums {
  f32 sums[columns / 8][4] = {};
  int first_row = first_warpgroup_row();

  static void publish() { publish_to_warpgroups(); }

  void start(SwizzledTile a, SwizzledTile b) {
    const SwizzledTile rows = a.from(first_row);
    pin(sums);
    open_products();
    UNROLL for (int k = 0; k < SwizzledTile::depth; k += 16)
        multiply_by_warpgroup<T, true, false>(sums, rows.descriptor(k), b.descriptor(k));
    close_products();
  }

  void finish() { await_products<0>(sums); }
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
