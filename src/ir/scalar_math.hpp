#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <type_traits>

#include "ir/scalar_op.hpp"

// What each `ScalarOp` means, on the types that arithmetic happens in: float, double and 32- and 64-bit
// integers.
namespace plait::detail {

/// Word `position % 4` of Philox4x32-10, whose counter is `position / 4` then `stream`.
inline std::uint32_t philox(std::uint64_t key, std::uint64_t stream, std::uint64_t position) {
  const auto low = [](std::uint64_t value) { return static_cast<std::uint32_t>(value); };
  const auto high = [](std::uint64_t value) { return static_cast<std::uint32_t>(value >> 32); };
  std::array<std::uint32_t, 4> words = {low(position / 4), high(position / 4), low(stream), high(stream)};
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * words[0];
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * words[2];
    words = {high(second) ^ words[1] ^ (low(key) + round * 0x9E3779B9U), low(second),
             high(first) ^ words[3] ^ (high(key) + round * 0xBB67AE85U), low(first)};
  }
  return words[position % 4];
}

template <class T>
[[gnu::always_inline]] inline T floating_math(ScalarOp op, T a, T b, T c) {
  using enum ScalarOp;
  constexpr T tanh_scale = 2 * std::numbers::sqrt2_v<T> * std::numbers::inv_sqrtpi_v<T>;
  switch (op) {
    case negate: return -a;
    case abs: return std::abs(a);
    case exp: return std::exp(a);
    case log: return std::log(a);
    case sqrt: return std::sqrt(a);
    case sin: return std::sin(a);
    case cos: return std::cos(a);
    case tanh: return std::tanh(a);
    case erf: return std::erf(a);
    case floor: return std::floor(a);
    case ceil: return std::ceil(a);
    case rint: return std::nearbyint(a);
    case truncate: return std::trunc(a);
    case sigmoid: return 1 / (1 + std::exp(-a));
    case gelu: return a * (std::erfc(-a / std::numbers::sqrt2_v<T>) / 2);
    case gelu_tanh: return a / (1 + std::exp(-tanh_scale * (a + T(0.044715) * a * a * a)));
    case add: return a + b;
    case subtract: return a - b;
    case multiply: return a * b;
    case divide: return a / b;
    case modulo: return std::fmod(a, b);
    case power: return std::pow(a, b);
    case minimum: return a < b || std::isnan(a) ? a : b;
    case maximum: return a > b || std::isnan(a) ? a : b;
    case fma: return a * b + c;
    default: return a;
  }
}

/// A negative exponent gives the truncated reciprocal.
template <class T>
T integer_power(T base, T exponent) {
  using Unsigned = std::make_unsigned_t<T>;
  if (std::is_signed_v<T> && exponent < 0 && base != 1 && base != T(-1)) return 0;
  Unsigned result = 1;
  for (auto factor = Unsigned(base), bits = Unsigned(exponent); bits != 0; bits >>= 1, factor *= factor) {
    if ((bits & 1) != 0) result *= factor;
  }
  return T(result);
}

template <class T>
[[gnu::always_inline]] inline T integer_math(ScalarOp op, T a, T b, T c) {
  using enum ScalarOp;
  using Unsigned = std::make_unsigned_t<T>;  // Wraps where T would overflow.
  constexpr Unsigned width = 8 * sizeof(T);
  const bool by_minus_one = std::is_signed_v<T> && b == T(-1);
  switch (op) {
    case negate: return T(0 - Unsigned(a));
    case abs: return a > 0 ? a : T(0 - Unsigned(a));
    case popcount: return T(std::popcount(Unsigned(a)));
    case add: return T(Unsigned(a) + Unsigned(b));
    case subtract: return T(Unsigned(a) - Unsigned(b));
    case multiply: return T(Unsigned(a) * Unsigned(b));
    case divide: return b == 0 ? 0 : by_minus_one ? T(0 - Unsigned(a)) : a / b;
    case modulo: return b == 0 || by_minus_one ? 0 : a % b;
    case power: return integer_power(a, b);
    case minimum: return a < b ? a : b;
    case maximum: return a > b ? a : b;
    case bitwise_and: return a & b;
    case bitwise_or: return a | b;
    case bitwise_xor: return a ^ b;
    case left_shift: return Unsigned(b) < width ? T(Unsigned(a) << b) : 0;
    case right_shift: return Unsigned(b) < width ? a >> b : a >> (width - 1) >> 1;
    case philox: return T(detail::philox(a, b, c));
    default: return a;
  }
}

/// Comparisons give 0 or 1. `cast` and `checked_index` are the caller's business.
template <class T>
[[gnu::always_inline]] inline T scalar_math(ScalarOp op, T a, T b = 0, T c = 0) {
  switch (op) {
    case ScalarOp::equal: return a == b;
    case ScalarOp::not_equal: return a != b;
    case ScalarOp::less: return a < b;
    case ScalarOp::less_equal: return a <= b;
    case ScalarOp::keep_if_positive: return a > 0 ? b : 0;
    case ScalarOp::select: return a != 0 ? b : c;
    default: break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    return floating_math(op, a, b, c);
  } else {
    return integer_math(op, a, b, c);
  }
}

}  // namespace plait::detail
