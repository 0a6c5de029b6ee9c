// A warp's products of a 16-row matrix `a` and an 8-column matrix `b`, added to `sums`.
//
// With `line = lane / 4` and `piece = lane % 4`, a thread holds one piece of the depth for row `line` in
// `a[0]` and `a[2]`, for row `line + 8` in `a[1]` and `a[3]`, and for column `line` in `b`. Its sums are
// columns `2 * piece` and `2 * piece + 1` of row `line`, then of row `line + 8`. Which part of the depth a
// piece holds is the caller's choice, as long as `a` and `b` agree.
#pragma once

#include "staging.cu"

/// The depth is 256 bits.
inline void count_common_bits(int (&sums)[4], const u32 (&a)[4], uint2 b) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}

/// The depth is 32 bytes, which in `b` are signed.
template <bool is_signed>
int4 multiply_bytes(const u32 (&a)[4], uint2 b, int4 sums = {}) {
#define MULTIPLY(type)                                         \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type            \
      ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "        \
      "{%0,%1,%2,%3};"                                         \
      : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y))
  if constexpr (is_signed) {
    MULTIPLY("s8");
  } else {
    MULTIPLY("u8");
  }
#undef MULTIPLY
  return sums;
}

/// The depth is 16 elements.
template <class Half>
void multiply_halves(f32 (&sums)[4], const u32 (&a)[4], uint2 b) {
#define MULTIPLY(type)                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "               \
      "{%0,%1,%2,%3};"                                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y))
  if constexpr (is_same<Half, f16>) {
    MULTIPLY("f16");
  } else {
    MULTIPLY("bf16");
  }
#undef MULTIPLY
}

/// Loads four 8 by 8 matrices of 16-bit elements from shared memory, in the layout above. Each lane names one
/// line of one matrix.
template <bool transposed>
void load_quarters(u32 line, u32 (&words)[4]) {
#define LOAD(suffix)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(line)                                                               \
               : "memory")
  if constexpr (transposed) {
    LOAD(".trans");
  } else {
    LOAD("");
  }
#undef LOAD
}
