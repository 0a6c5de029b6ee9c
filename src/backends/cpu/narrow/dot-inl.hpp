// Sums of products of bytes, four to a lane, compiled once for each instruction set. Highway has no such
// instruction. `is_native` asks for the processor's own, which `dot_instruction` must have found.
#if defined(PLAIT_DOT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_DOT_INL
#undef PLAIT_DOT_INL
#else
#define PLAIT_DOT_INL
#endif

#include <array>

#include "backends/cpu/support/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

inline constexpr bool has_x86_vectors = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;
inline constexpr bool may_have_dot = has_x86_vectors || HWY_ARCH_ARM_A64;
/// Arm multiplies two signed bytes. Elsewhere the first is unsigned.
inline constexpr bool is_first_signed = HWY_ARCH_ARM_A64;
/// Without VNNI, x86 first adds two products in 16 bits, which can saturate.
template <bool is_native>
inline constexpr bool saturates = has_x86_vectors && !is_native;

// With the sum tied to its register, GCC neither reorders a tile's additions nor spills to make room for
// that.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
HWY_INLINE WordVector add_pairs(WordVector sum, WordVector a, WordVector b) {
  asm("vpmaddwd %2, %1, %0" : "=v"(a.raw) : "v"(a.raw), "v"(b.raw));
  asm("vpaddd %1, %0, %0" : "+v"(sum.raw) : "v"(a.raw));
  return sum;
}
/// Half a vector of signed bytes, in 16 bits each.
HWY_INLINE WordVector widened_pairs(const void* from) {
  const hn::Repartition<std::int16_t, Words> shorts;
  const hn::Rebind<std::int8_t, decltype(shorts)> bytes;
  return hn::BitCast(Words(), hn::PromoteTo(shorts, hn::LoadU(bytes, static_cast<const std::int8_t*>(from))));
}
/// Two sums of two products each, in 16 bits.
HWY_INLINE WordVector short_sums(WordVector a, WordVector b) {
  asm("vpmaddubsw %2, %1, %0" : "=v"(a.raw) : "v"(a.raw), "v"(b.raw));
  return a;
}
HWY_INLINE WordVector add_short_sums(WordVector sums, WordVector a, WordVector b) {
  asm("vpaddw %1, %0, %0" : "+v"(sums.raw) : "v"(short_sums(a, b).raw));
  return sums;
}
/// Reads its ones from memory, for a tile that has no register to spare.
HWY_INLINE WordVector add_widened(WordVector sum, WordVector shorts) {
  alignas(64) static constexpr std::array<std::int16_t, std::size_t{2} * lanes> ones = [] {
    std::array<std::int16_t, std::size_t{2} * lanes> all = {};
    all.fill(1);
    return all;
  }();
  asm("vpmaddwd %1, %0, %0" : "+v"(shorts.raw) : "m"(ones));
  asm("vpaddd %1, %0, %0" : "+v"(sum.raw) : "v"(shorts.raw));
  return sum;
}
/// For two signed operands, of which the second is above -128. It cannot saturate.
HWY_INLINE WordVector signed_short_sums(WordVector a, WordVector b) {
  const hn::Repartition<std::int8_t, Words> bytes;
  const auto magnitudes = hn::BitCast(Words(), hn::Abs(hn::BitCast(bytes, a)));
#if HWY_TARGET == HWY_AVX2
  return short_sums(magnitudes, WordVector{_mm256_sign_epi8(b.raw, a.raw)});
#else
  return short_sums(magnitudes, WordVector{_mm512_mask_sub_epi8(b.raw, _mm512_movepi8_mask(a.raw),
                                                                _mm512_setzero_si512(), b.raw)});
#endif
}
#else
/// Adds the products of two 16-bit integers to each lane.
HWY_INLINE WordVector add_pairs(WordVector sum, WordVector a, WordVector b) {
  const auto low = [](WordVector x) { return hn::ShiftRight<16>(hn::ShiftLeft<16>(x)); };
  return sum + low(a) * low(b) + hn::ShiftRight<16>(a) * hn::ShiftRight<16>(b);
}
WordVector widened_pairs(const void* from);
WordVector short_sums(WordVector a, WordVector b);
WordVector add_short_sums(WordVector sums, WordVector a, WordVector b);
WordVector add_widened(WordVector sum, WordVector shorts);
WordVector signed_short_sums(WordVector a, WordVector b);
#endif

/// Adds the products of two `bf16` to each lane's `f32`.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
HWY_INLINE WordVector add_bf16_pairs(WordVector sum, WordVector a, WordVector b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}
#else
WordVector add_bf16_pairs(WordVector sum, WordVector a, WordVector b);
#endif

template <bool is_native>
HWY_INLINE WordVector add_quads(WordVector sum, WordVector a, WordVector b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  if constexpr (!is_native) {
    return add_pairs(sum, short_sums(a, b), splat_word(0x10001));
  } else if constexpr (HWY_TARGET == HWY_AVX2) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
  } else {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }
#elif HWY_ARCH_ARM_A64
  if constexpr (is_native) {
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
  } else {
    const int8x16_t x = vreinterpretq_s8_s32(a.raw), y = vreinterpretq_s8_s32(b.raw);
    sum = sum + WordVector(vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y))),
                                      vpaddlq_s16(vmull_high_s8(x, y))));
  }
#else
  unrolled<4>([&](int j) {
    sum = sum + hn::And(hn::ShiftRightSame(a, 8 * j), splat_word(0xff)) *
                    hn::ShiftRight<24>(hn::ShiftLeftSame(b, 24 - 8 * j));
  });
#endif
  return sum;
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
