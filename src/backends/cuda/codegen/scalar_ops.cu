// One function for each `ScalarOp`, which follows `ir/scalar_math.hpp`. Operands are `Wide`.
#pragma once

#include "numbers.cu"

namespace op {

template <class T>
using Bits = Unsigned<sizeof(T)>;
/// Signed integers wrap by way of the unsigned type.
template <class T>
using Wrapping = Choose<is_floating<T>, T, Bits<T>>;

using ::ceil;
using ::cos;
using ::erf;
using ::exp;
using ::floor;
using ::fma;
using ::log;
using ::rint;
using ::sin;
using ::sqrt;
using ::tanh;

// clang-format off
template <class T> T negate(T a) { return T(-Wrapping<T>(a)); }
template <class T> T truncate(T a) { return trunc(a); }
template <class T> T popcount(T a) { return sizeof(T) == 8 ? __popcll(a) : __popc(a); }
template <class T> T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> T subtract(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> T multiply(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> u32 equal(T a, T b) { return a == b; }
template <class T> u32 not_equal(T a, T b) { return a != b; }
template <class T> u32 less(T a, T b) { return a < b; }
template <class T> u32 less_equal(T a, T b) { return a <= b; }
template <class T> T bitwise_and(T a, T b) { return a & b; }
template <class T> T bitwise_or(T a, T b) { return a | b; }
template <class T> T bitwise_xor(T a, T b) { return a ^ b; }
template <class T> T left_shift(T a, T b) { return Bits<T>(b) < 8 * sizeof(T) ? T(Bits<T>(a) << b) : 0; }
template <class T> T right_shift(T a, T b) { return Bits<T>(b) < 8 * sizeof(T) ? a >> b : a >> (8 * sizeof(T) - 1) >> 1; }
template <class T> T keep_if_positive(T a, T b) { return a > 0 ? b : 0; }
template <class Condition, class T> T select(Condition a, T b, T c) { return a != 0 ? b : c; }
// clang-format on

template <class T>
T abs(T a) {
  if constexpr (is_floating<T>) {
    return fabs(a);
  } else {
    return a > 0 ? a : negate(a);
  }
}

inline f64 sigmoid(f64 a) { return 1 / (1 + exp(-a)); }
inline f32 sigmoid(f32 a) {
  f32 result;  // Within one unit in the last place, at a tenth of a division's cost.
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + exp(-a)));
  return result;
}

/// For 16-bit results, within 1e-5 of its value at half the cost.
inline f32 sigmoid_of_half(f32 a) {
  a *= -1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

template <class T>
T gelu(T a) {
  return a * (erfc(a * T(-0.70710678118654752440)) * T(0.5));
}

/// For 16-bit results, at a third of the cost. The polynomial is the logarithm of the normal distribution's
/// tail, which it gives within 4e-6 of its value as far as `f16` can tell it from 0.
inline f32 gelu_of_half(f32 a) {
  constexpr f32 terms[] = {6.1596405e-5f, -9.3050955e-4f, 8.5078283e-3f, -5.3959933e-2f,
                           -0.45846454f,  -1.151251f,     -0.9999953f};
  f32 tail = -1.8347187e-6f;
#pragma unroll
  for (const f32 term : terms) tail = fma(tail, fabs(a), term);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return a * (a > 0 ? 1 - tail : tail);
}

template <class T>
T gelu_tanh(T a) {
  constexpr f64 scale = 1.59576912160573071176;  // 2 * sqrt(2 / pi)
  return a * sigmoid(a * fma(a * a, T(0.044715 * scale), T(scale)));
}

template <class T>
T divide(T a, T b) {
  if constexpr (is_floating<T>) {
    return a / b;
  } else {
    return b == 0 ? 0 : is_signed<T> && b == T(-1) ? negate(a) : a / b;
  }
}

template <class T>
T modulo(T a, T b) {
  if constexpr (is_floating<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || (is_signed<T> && b == T(-1)) ? 0 : a % b;
  }
}

template <class T>
T power(T base, T exponent) {
  if constexpr (is_same<T, f64>) {
    // NVIDIA's can just miss a whole result, such as the root of 9, which an integer would then truncate.
    const f64 result = pow(base, exponent), whole = ::rint(result);
    const bool may_be_whole = base == ::rint(base) && 32 * exponent == ::rint(32 * exponent);
    return may_be_whole && fabs(result - whole) <= 0x1p-51 * fabs(result) ? whole : result;
  } else if constexpr (is_floating<T>) {
    return pow(base, exponent);
  } else {
    if (is_signed<T> && exponent < 0 && base != 1 && base != T(-1)) return 0;
    Bits<T> result = 1;
    for (Bits<T> factor = base, bits = exponent; bits != 0; bits >>= 1, factor *= factor) {
      if ((bits & 1) != 0) result *= factor;
    }
    return T(result);
  }
}

inline u32 philox(u64 key, u64 stream, u64 position) {
  u32 a = u32(position / 4), b = u32(position / 4 >> 32), c = u32(stream), d = u32(stream >> 32);
#pragma unroll
  for (u32 round = 0; round < 10; ++round) {
    const u64 first = u64(0xD2511F53u) * a;
    const u64 second = u64(0xCD9E8D57u) * c;
    a = u32(second >> 32) ^ b ^ (u32(key) + round * 0x9E3779B9u);
    b = u32(second);
    c = u32(first >> 32) ^ d ^ (u32(key >> 32) + round * 0xBB67AE85u);
    d = u32(first);
  }
  return position % 4 == 0 ? a : position % 4 == 1 ? b : position % 4 == 2 ? c : d;
}

}  // namespace op

// What reductions fold with. The order of the operands does not matter to them.
namespace fold {

struct add {
  template <class T>
  T operator()(T a, T b) const {
    return op::add(a, b);
  }
};

struct multiply {
  template <class T>
  T operator()(T a, T b) const {
    return op::multiply(a, b);
  }
};

struct minimum {
  template <class T>
  T operator()(T a, T b) const {
    return op::minimum(a, b);
  }
  f32 operator()(f32 a, f32 b) const {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

struct maximum {
  template <class T>
  T operator()(T a, T b) const {
    return op::maximum(a, b);
  }
  f32 operator()(f32 a, f32 b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

}  // namespace fold
