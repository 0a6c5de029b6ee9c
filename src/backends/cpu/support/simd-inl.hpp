// Vector helpers, compiled once for each instruction set.
// Highway includes a file like this once a target, so its guard flips with the target.
#if defined(PLAIT_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_SIMD_INL
#undef PLAIT_SIMD_INL
#else
#define PLAIT_SIMD_INL
#endif

#include <hwy/highway.h>

#include <bit>
#include <cstring>
#include <limits>
#include <utility>

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToSigned<Floats>;
using Vector = hn::Vec<Floats>;
using WordVector = hn::Vec<Words>;
using Mask = hn::Mask<Floats>;

inline constexpr int lanes = static_cast<int>(hn::MaxLanes(Floats()));
inline constexpr int vector_registers = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 16 : 32;
inline constexpr float infinity = std::numeric_limits<float>::infinity();

/// Calls `body(0)` ... `body(count - 1)` with no loop, so that arrays of vectors can stay in registers.
template <int count, class Body>
HWY_INLINE void unrolled(const Body& body) {
  if constexpr (count > 0) {
    unrolled<count - 1>(body);
    body(count - 1);
  }
}

HWY_INLINE Vector splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE WordVector splat_word(std::int32_t value) { return hn::Set(Words(), value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vector value, float* to) { hn::StoreU(value, Floats(), to); }
HWY_INLINE WordVector bits_of(Vector value) { return hn::BitCast(Words(), value); }
HWY_INLINE Vector from_bits(WordVector bits) { return hn::BitCast(Floats(), bits); }

/// In place, or GCC would move sums between registers that it does not have.
HWY_INLINE void add_product(Vector& sum, Vector a, Vector b) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

/// Elements ahead of a stream that cover the latency of memory. The hardware's own prefetching stops at each
/// page.
inline constexpr std::int64_t prefetch_distance = 1024;
HWY_INLINE void prefetch(const float* address) {
  __builtin_prefetch(address);
  asm volatile("");  // GCC drops calls to a lambda that does nothing but prefetch.
}

/// The first `count` lanes of a vector. Memory past them is never touched.
class Partial {
 public:
  HWY_INLINE explicit Partial(std::int64_t count)
      : mask_(hn::FirstN(Floats(), HWY_MIN(count, lanes))), count_(HWY_MIN(count, lanes)) {}

  HWY_INLINE Mask mask() const { return mask_; }

  /// The other lanes are zero.
  HWY_INLINE Vector load(const float* from) const {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    return hn::MaskedLoad(mask_, Floats(), from);
#else
    if (count_ == lanes) return HWY_NAMESPACE::load(from);
    float padded[lanes] = {};
    std::memcpy(padded, from, count_ * sizeof(float));
    return HWY_NAMESPACE::load(padded);
#endif
  }

  HWY_INLINE void store(Vector value, float* to) const {
    if (HWY_TARGET > HWY_AVX3 && count_ == lanes) return HWY_NAMESPACE::store(value, to);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    hn::BlendedStore(value, mask_, Floats(), to);
#else
    float padded[lanes];  // A masked store takes dozens of cycles on some AVX2 processors.
    HWY_NAMESPACE::store(value, padded);
    std::memcpy(to, padded, count_ * sizeof(float));
#endif
  }

 private:
  Mask mask_;
  std::int64_t count_;
};

#if HWY_TARGET != HWY_SCALAR
/// Transposes each square that four vectors make with one block of four lanes.
HWY_INLINE void transpose_blocks(Vector* four) {
  const hn::Repartition<std::uint64_t, Floats> pairs;
  const auto a = hn::BitCast(pairs, hn::InterleaveLower(Floats(), four[0], four[1]));
  const auto b = hn::BitCast(pairs, hn::InterleaveLower(Floats(), four[2], four[3]));
  const auto c = hn::BitCast(pairs, hn::InterleaveUpper(Floats(), four[0], four[1]));
  const auto d = hn::BitCast(pairs, hn::InterleaveUpper(Floats(), four[2], four[3]));
  four[0] = hn::BitCast(Floats(), hn::InterleaveLower(pairs, a, b));
  four[1] = hn::BitCast(Floats(), hn::InterleaveUpper(pairs, a, b));
  four[2] = hn::BitCast(Floats(), hn::InterleaveLower(pairs, c, d));
  four[3] = hn::BitCast(Floats(), hn::InterleaveUpper(pairs, c, d));
}

/// The even, or odd, blocks of four lanes in `low` and then in `high`.
template <bool is_odd>
HWY_INLINE Vector alternate_blocks(Vector low, Vector high) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return Vector{_mm512_shuffle_f32x4(low.raw, high.raw, is_odd ? 0xdd : 0x88)};
#else
  return is_odd ? hn::ConcatUpperUpper(Floats(), high, low) : hn::ConcatLowerLower(Floats(), high, low);
#endif
}
#endif

/// Swaps the rows and columns of `lanes` vectors: first within squares of four, where shuffles are cheapest.
HWY_INLINE void transpose([[maybe_unused]] Vector* rows) {
#if HWY_TARGET != HWY_SCALAR
  constexpr int blocks = lanes / 4;

  unrolled<blocks>([&](int64_t block) __attribute__((always_inline)) { transpose_blocks(rows + 4 * block); });
  // Separating even from odd blocks rotates the bits of a block's index by one.
  unrolled<std::countr_zero(unsigned{blocks})>([&](int) __attribute__((always_inline)) {
    Vector next[lanes];
    unrolled<lanes / 2>([&](int64_t i) {
      const int64_t low = i / 4 * 8 + i % 4;
      next[i] = alternate_blocks<false>(rows[low], rows[low + 4]);
      next[i + lanes / 2] = alternate_blocks<true>(rows[low], rows[low + 4]);
    });
    unrolled<lanes>([&](int i) { rows[i] = next[i]; });
  });
#endif
}

/// Lane `i` of the result combines the lanes of `rows[i]`, which are overwritten.
template <class Combine>
HWY_INLINE Vector fold_lanes(Vector* rows, [[maybe_unused]] const Combine& combine) {
#if HWY_TARGET != HWY_SCALAR
  unrolled<std::countr_zero(unsigned{lanes})>([&](int level) __attribute__((always_inline)) {
    unrolled<lanes / 2>([&](int64_t i) __attribute__((always_inline)) {
      if (i >= lanes / 2 >> level) return;
      rows[i] = combine(hn::ConcatEven(Floats(), rows[2 * i + 1], rows[2 * i]),
                        hn::ConcatOdd(Floats(), rows[2 * i + 1], rows[2 * i]));
    });
  });
#endif
  return rows[0];
}
HWY_INLINE Vector sums_of_lanes(Vector* rows) {
  return fold_lanes(rows, [](Vector a, Vector b) { return a + b; });
}

/// `a > b ? a : b` and `a < b ? a : b`: a NaN in `b` comes through, and one in `a` does not.
HWY_INLINE Vector greater_or_second(Vector a, Vector b) {
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 ? hn::Max(a, b) : hn::IfThenElse(hn::Gt(a, b), a, b);
}
HWY_INLINE Vector lesser_or_second(Vector a, Vector b) {
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 ? hn::Min(a, b) : hn::IfThenElse(hn::Lt(a, b), a, b);
}
HWY_INLINE Vector maximum(Vector a, Vector b) {
  return hn::IfThenElse(hn::IsNaN(a), a, greater_or_second(a, b));
}
HWY_INLINE Vector minimum(Vector a, Vector b) {
  return hn::IfThenElse(hn::IsNaN(a), a, lesser_or_second(a, b));
}

/// Halves go to even. Where there is no instruction: from 2^23 on every float is whole, so adding that
/// rounds.
HWY_INLINE Vector rint(Vector x) {
  if constexpr ((HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_ARCH_ARM_A64) return hn::Round(x);
  const Vector whole = splat(0x1p23F);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), whole), hn::CopySign(hn::Abs(x) + whole - whole, x), x);
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
