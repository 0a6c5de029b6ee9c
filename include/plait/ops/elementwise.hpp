#pragma once

#include "plait/tensor.hpp"

// Operands broadcast as in NumPy and must have one type. Integers wrap on overflow.
namespace plait {

// Floating point only. An argument outside a function's domain gives NaN.

Tensor exp(const Tensor& x, Site = {});
Tensor log(const Tensor& x, Site = {});
/// 2, or 10, to the power of `x`.
Tensor exp2(const Tensor& x, Site = {});
Tensor exp10(const Tensor& x, Site = {});
/// The logarithm to base 2, or 10.
Tensor log2(const Tensor& x, Site = {});
Tensor log10(const Tensor& x, Site = {});
Tensor sqrt(const Tensor& x, Site = {});
/// `1 / sqrt(x)`.
Tensor rsqrt(const Tensor& x, Site = {});
Tensor reciprocal(const Tensor& x, Site = {});
Tensor sin(const Tensor& x, Site = {});
Tensor cos(const Tensor& x, Site = {});
Tensor tan(const Tensor& x, Site = {});
Tensor asin(const Tensor& x, Site = {});
Tensor acos(const Tensor& x, Site = {});
Tensor atan(const Tensor& x, Site = {});
/// The angle of the point `(x, y)`, from -pi to pi.
Tensor atan2(const Operand& y, const Operand& x);
Tensor sinh(const Tensor& x, Site = {});
Tensor cosh(const Tensor& x, Site = {});
Tensor tanh(const Tensor& x, Site = {});
Tensor asinh(const Tensor& x, Site = {});
Tensor acosh(const Tensor& x, Site = {});
Tensor atanh(const Tensor& x, Site = {});
Tensor erf(const Tensor& x, Site = {});
Tensor is_nan(const Tensor& x, Site = {});
Tensor is_inf(const Tensor& x, Site = {});
Tensor is_finite(const Tensor& x, Site = {});
/// Whether the sign bit is set, as it is in -0.
Tensor signbit(const Tensor& x, Site = {});
Tensor divide(const Operand& a, const Operand& b);
/// `a / b`, or 0 where `b` is 0.
Tensor divide_no_nan(const Operand& a, const Operand& b);

// Any number

Tensor negate(const Tensor& x, Site = {});
Tensor abs(const Tensor& x, Site = {});
/// -1, 0 or 1. NaN stays NaN.
Tensor sign(const Tensor& x, Site = {});
Tensor square(const Tensor& x, Site = {});
Tensor floor(const Tensor& x, Site = {});
Tensor ceil(const Tensor& x, Site = {});
/// Rounds to the nearest whole number, halves to the even one.
Tensor rint(const Tensor& x, Site = {});
/// Rounds to the nearest whole number, halves away from zero.
Tensor round(const Tensor& x, Site = {});
/// Rounds toward zero, keeping the type, -0, infinities and NaN.
Tensor truncate(const Tensor& x, Site = {});
Tensor add(const Operand& a, const Operand& b);
Tensor subtract(const Operand& a, const Operand& b);
Tensor multiply(const Operand& a, const Operand& b);
/// The quotient rounded down. An integer divided by zero gives 0.
Tensor floor_divide(const Operand& a, const Operand& b);
/// The quotient rounded toward zero. An integer divided by zero gives 0.
Tensor truncate_divide(const Operand& a, const Operand& b);
/// What `floor_divide` leaves, with the sign of `b`.
Tensor floor_modulo(const Operand& a, const Operand& b);
/// What `truncate_divide` leaves, with the sign of `a`.
Tensor truncate_modulo(const Operand& a, const Operand& b);
Tensor power(const Operand& base, const Operand& exponent);
/// NaN in either operand gives NaN.
Tensor minimum(const Operand& a, const Operand& b);
Tensor maximum(const Operand& a, const Operand& b);
/// `minimum` and `maximum` that skip NaN: it comes out only where both operands are NaN.
Tensor fmin(const Operand& a, const Operand& b);
Tensor fmax(const Operand& a, const Operand& b);
/// See `Tensor::clamp`.
Tensor clamp(const Tensor& x, const Operand& low, const Operand& high, Site = {});

// Comparisons and `bool` tensors

Tensor equal(const Operand& a, const Operand& b);
Tensor not_equal(const Operand& a, const Operand& b);
Tensor less(const Operand& a, const Operand& b);
Tensor less_equal(const Operand& a, const Operand& b);
Tensor greater(const Operand& a, const Operand& b);
Tensor greater_equal(const Operand& a, const Operand& b);
Tensor logical_not(const Tensor& x, Site = {});
Tensor logical_and(const Operand& a, const Operand& b);
Tensor logical_or(const Operand& a, const Operand& b);
Tensor logical_xor(const Operand& a, const Operand& b);
/// The negations of those three.
Tensor logical_nand(const Operand& a, const Operand& b);
Tensor logical_nor(const Operand& a, const Operand& b);
Tensor logical_xnor(const Operand& a, const Operand& b);
/// `a` where `condition` holds, else `b`. Two plain numbers give `f32`, or `i64` if both are integers.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b, Site = {});

// Integers. On `bool` the first four are the logical operations.

Tensor bitwise_not(const Tensor& x, Site = {});
Tensor bitwise_and(const Operand& a, const Operand& b);
Tensor bitwise_or(const Operand& a, const Operand& b);
Tensor bitwise_xor(const Operand& a, const Operand& b);
/// A negative count, or one of the type's width or more, shifts every bit out.
Tensor left_shift(const Operand& x, const Operand& count);
Tensor right_shift(const Operand& x, const Operand& count);
/// The number of set bits.
Tensor popcount(const Tensor& x, Site = {});

/// The same bits as another type. A narrower type adds a last axis, and a wider one consumes it: `f32[n]` is
/// `u8[n,4]`. Neither type may be `bool`.
Tensor reinterpret(const Tensor& x, DType dtype, Site = {});

Tensor operator-(const Operand& x);
Tensor operator~(const Operand& x);
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
/// `floor_modulo`, as in NumPy.
Tensor operator%(const Operand& a, const Operand& b);
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);
Tensor operator^(const Operand& a, const Operand& b);
Tensor operator==(const Operand& a, const Operand& b);
Tensor operator!=(const Operand& a, const Operand& b);
Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);

}  // namespace plait
