#pragma once

#include "backends/vulkan/spirv/module.hpp"

// For `f32` and `f64`. Vulkan's own may be off in the third digit, are undefined for large arguments, and
// lack `f64`.
namespace plait::detail::vulkan {

/// `rough` is good to about 15 bits, which is enough for a result of 16.
enum class Precision : std::uint8_t { full, rough };
inline Precision precision_for(DType result) { return is_half(result) ? Precision::rough : Precision::full; }

Value real_quotient(Value a, Value b, Precision precision);
Value square_root(Value x, Precision precision);
Value exponential(Value x, Precision precision);
Value logarithm(Value x);
Value sine(Value x, bool is_cosine);
Value hyperbolic_tangent(Value x);
Value error_function(Value x, Precision precision);
/// `1 - erf(x)`.
Value error_complement(Value x, Precision precision);
Value real_power(Value x, Value y);
/// As `fmod`.
Value real_remainder(Value x, Value y);

}  // namespace plait::detail::vulkan
