#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <variant>

#include "plait/dtype.hpp"

namespace plait::detail {

/// A 16-bit IEEE-style float in storage. Arithmetic happens on `float`.
template <int mantissa_bits>
struct SmallFloat {
  static constexpr int bias = (1 << (14 - mantissa_bits)) - 1;
  static constexpr std::uint32_t infinity = (0x7fffU >> mantissa_bits) << mantissa_bits;

  std::uint16_t bits;

  /// Rounds to nearest, ties to even. Starting from `double` avoids rounding twice.
  static SmallFloat from(double value) {
    const auto wide = std::bit_cast<std::uint64_t>(value);
    const std::uint64_t sign = (wide >> 48) & 0x8000;
    if (std::isnan(value)) return {static_cast<std::uint16_t>(sign | infinity | (1U << (mantissa_bits - 1)))};
    const int exponent = static_cast<int>((wide >> 52) & 0x7ff) - 1023 + bias;
    const int dropped = std::min(52 - mantissa_bits + std::max(1 - exponent, 0), 60);
    const std::uint64_t significand = (wide & ((1ULL << 52) - 1)) | (1ULL << 52);
    const std::uint64_t kept =
        (significand + (1ULL << (dropped - 1)) - 1 + ((significand >> dropped) & 1)) >> dropped;
    // The leading one of `kept`, and any carry out of it, add to the exponent field.
    const std::uint64_t magnitude =
        (static_cast<std::uint64_t>(std::max(exponent - 1, 0)) << mantissa_bits) + kept;
    return {static_cast<std::uint16_t>(sign | std::min<std::uint64_t>(magnitude, infinity))};
  }

  float to_float() const {
    constexpr float rebias = std::bit_cast<float>(static_cast<std::uint32_t>(254 - bias) << 23);
    const std::uint32_t magnitude = bits & 0x7fffU;
    const std::uint32_t shifted = magnitude << (23 - mantissa_bits);
    const float value = magnitude >= infinity ? std::bit_cast<float>(shifted | 0x7f800000U)
                                              : std::bit_cast<float>(shifted) * rebias;
    return (bits & 0x8000U) != 0 ? -value : value;
  }
};
using Float16 = SmallFloat<10>;
using BFloat16 = SmallFloat<7>;

/// A `bool` in storage, where a caller's memory may hold any byte.
struct Bool {
  std::uint8_t byte;
};

/// The conversion that `Tensor::to` promises.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(static_cast<std::uint8_t>(value.byte != 0));
  } else if constexpr (std::is_class_v<From>) {
    return convert<To>(value.to_float());
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {value != 0};
  } else if constexpr (std::is_class_v<To>) {
    return To::from(static_cast<double>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    return static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

/// Calls `visitor` with a value of the C++ type that stores `dtype`.
template <class Visitor>
decltype(auto) visit_dtype(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case boolean: return visitor(Bool{});
    case i8: return visitor(std::int8_t{});
    case i16: return visitor(std::int16_t{});
    case i32: return visitor(std::int32_t{});
    case i64: return visitor(std::int64_t{});
    case u8: return visitor(std::uint8_t{});
    case u16: return visitor(std::uint16_t{});
    case u32: return visitor(std::uint32_t{});
    case u64: return visitor(std::uint64_t{});
    case f16: return visitor(Float16{});
    case bf16: return visitor(BFloat16{});
    case f32: return visitor(float{});
    case complex64:  // Specialising splits it into its parts, so no back end sees it.
    case f64: break;
  }
  return visitor(double{});
}

bool is_signed_integer(DType dtype);
inline bool is_half(DType dtype) { return dtype == f16 || dtype == bf16; }
/// The type that arithmetic on `dtype` happens in: itself, or its 32-bit relative.
DType compute_type(DType dtype);
/// The unsigned integer type of the same width.
DType unsigned_type(DType dtype);

/// One element of any type, held without loss.
using Scalar = std::variant<double, std::int64_t, std::uint64_t>;

template <class T>
T scalar_as(const Scalar& scalar) {
  return std::visit([](auto value) { return convert<T>(value); }, scalar);
}

Scalar load_scalar(DType dtype, const void* elements, std::int64_t index = 0);
void store_scalar(const Scalar& scalar, DType dtype, void* elements, std::int64_t index = 0);
/// The extremes of a type: infinities for floating point.
Scalar lowest(DType dtype);
Scalar highest(DType dtype);
std::string to_string(const Scalar& scalar);

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace plait::detail
