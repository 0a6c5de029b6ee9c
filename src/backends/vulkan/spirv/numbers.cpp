#include "backends/vulkan/spirv/numbers.hpp"

#include <cmath>
#include <numbers>

#include "backends/vulkan/spirv/functions.hpp"

namespace plait::detail::vulkan {
namespace {

int bits_in(DType dtype) { return 8 * static_cast<int>(size_of(dtype)); }

/// Vulkan's own conversion may truncate.
Value f16_bits(Value x) {
  const Value bits = x.as(u32), size = bits & 0x7fffffff;
  const Value normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // The sum's last bit is then the smallest `f16`.
  const Value subnormal = (size.as(f32) + 0.5).as(u32) - (126 << 23);
  const Value finite = pick(size < (113 << 23), subnormal, least(normal, 0x7c00));
  return pick(size > 0x7f800000, 0x7e00, finite) | (bits >> 16 & 0x8000);
}

Value bf16_bits(Value x) {
  const Value bits = x.as(u32);
  return pick((bits & 0x7fffffff) > 0x7f800000, bits >> 16 | 0x40, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/// Vulkan leaves the conversion undefined beyond the type's range.
Value saturated(Value x, DType dtype) {
  const int digits = bits_in(dtype) - (is_signed_integer(dtype) ? 1 : 0);
  const std::uint64_t highest = ~std::uint64_t{0} >> (64 - digits);
  const Value is_high = x >= std::ldexp(1.0, digits);
  const Value inside =
      greatest(pick(is_nan(x) | is_high, 0, x), is_signed_integer(dtype) ? -std::ldexp(1.0, digits) : 0.0);
  return pick(is_high, highest, inside.to(held_as(dtype)));
}

/// Marks an inexact result in its last bit, so that rounding it again gives what rounding once would.
Value rounded_to_odd(Value x) {
  if (x.type == f32) return x;
  const Value nearest = x.to(f32), back = rounded(nearest, x.type), bits = nearest.as(u32);
  const Value has_grown = pick(nearest < 0, back<x, back> x);
  return pick(same(back, x), bits, (bits - has_grown.to(u32)) | 1).as(f32);
}

/// An `f32` as an integer in the same order. A driver may compare subnormal numbers as zeros.
Value ordinal(Value x) { return pick(x.as(i32) < 0, -(x.as(i32) & 0x7fffffff), x.as(i32)); }
Value is_equal(Value a, Value b) {
  return a.type == f32 ? same(a, b) & same(ordinal(a), ordinal(b)) : same(a, b);
}
Value is_less(Value a, Value b) { return a.type == f32 ? (a <= b) & (ordinal(a) < ordinal(b)) : a < b; }

Value sigmoid(Value x, Precision precision) { return 1 / (1 + exponential(-x, precision)); }

Value quotient(Value a, Value b) {
  const Value is_minus_one = is_signed_integer(a.type) ? same(b, -1) : a.module->constant(0.0, boolean);
  return pick(same(b, 0), 0, pick(is_minus_one, -a, a / pick(same(b, 0) | is_minus_one, 1, b)));
}

Value whole_power(Value base, Value exponent) {
  Module& module = *base.module;
  const Slot result = module.variable(base.like(1.0)), factor = module.variable(base),
             bits = module.variable(exponent.as(unsigned_type(base.type)));
  module.repeat_while([&] { return bits.get() > 0; },
                      [&] {
                        result.set(result.get() * pick(same(bits.get() & 1, 0), 1, factor.get()));
                        factor.set(factor.get() * factor.get());
                        bits.set(bits.get() >> 1);
                      });
  if (!is_signed_integer(base.type)) return result.get();
  return pick((exponent < 0) & !(same(base, 1) | same(base, -1)), 0, result.get());
}

Value philox(Value key, Value stream, Value position) {
  const auto high = [](Value x) { return (x >> 32).to(u32); };
  std::array words = {(position >> 2).to(u32), high(position >> 2), stream.to(u32), high(stream)};
  for (int64_t round = 0; round < 10; ++round) {
    const Value first = words[0].to(u64) * int64_t{0xD2511F53},
                second = words[2].to(u64) * int64_t{0xCD9E8D57};
    words = {high(second) ^ words[1] ^ (key.to(u32) + round * 0x9E3779B9), second.to(u32),
             high(first) ^ words[3] ^ (high(key) + round * 0xBB67AE85), first.to(u32)};
  }
  const Value is_even = same(position & 1, 0);
  return pick(same(position & 2, 0), pick(is_even, words[0], words[1]), pick(is_even, words[2], words[3]));
}

Value compute_real(ScalarOp op, Precision precision, Value a, Value b, Value c) {
  constexpr double tanh_scale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  switch (op) {
    case ScalarOp::abs: return call(Builtin::magnitude, a);
    case ScalarOp::exp: return exponential(a, precision);
    case ScalarOp::log: return logarithm(a);
    case ScalarOp::sqrt: return square_root(a, precision);
    case ScalarOp::sin: return sine(a, false);
    case ScalarOp::cos: return sine(a, true);
    case ScalarOp::tanh: return hyperbolic_tangent(a);
    case ScalarOp::erf: return error_function(a, precision);
    case ScalarOp::floor: return call(Builtin::floor, a);
    case ScalarOp::ceil: return call(Builtin::ceil, a);
    case ScalarOp::rint: return call(Builtin::rint, a);
    case ScalarOp::truncate: return call(Builtin::truncate, a);
    case ScalarOp::sigmoid: return sigmoid(a, precision);
    case ScalarOp::gelu: return a * (error_complement(a * (-1 / std::numbers::sqrt2), precision) * 0.5);
    case ScalarOp::gelu_tanh:
      return a * sigmoid(a * multiply_add(a * a, 0.044715 * tanh_scale, tanh_scale), precision);
    case ScalarOp::divide: return real_quotient(a, b, precision);
    case ScalarOp::modulo: return real_remainder(a, b);
    case ScalarOp::power: return real_power(a, b);
    case ScalarOp::minimum: return pick((a < b) | is_nan(a), a, b);
    case ScalarOp::maximum: return pick((a > b) | is_nan(a), a, b);
    case ScalarOp::fma: return multiply_add(a, b, c);
    default: return a;
  }
}

Value compute_whole(ScalarOp op, Value a, Value b, Value c) {
  const int last = a.bits() - 1;
  const auto is_short_shift = [&] { return b.as(unsigned_type(b.type)) <= last; };
  switch (op) {
    case ScalarOp::abs: return pick(a > 0, a, -a);
    case ScalarOp::popcount:
      return a.bits() == 32 ? count_ones(a)
                            : (count_ones(a.to(u32)) + count_ones((a >> 32).to(u32))).to(a.type);
    case ScalarOp::divide: return quotient(a, b);
    case ScalarOp::modulo: return pick(same(b, 0), 0, a - quotient(a, b) * b);
    case ScalarOp::power: return whole_power(a, b);
    case ScalarOp::minimum: return least(a, b);
    case ScalarOp::maximum: return greatest(a, b);
    case ScalarOp::bitwise_and: return a & b;
    case ScalarOp::bitwise_or: return a | b;
    case ScalarOp::bitwise_xor: return a ^ b;
    case ScalarOp::left_shift: return pick(is_short_shift(), a << (b & last), 0);
    case ScalarOp::right_shift: return pick(is_short_shift(), a >> (b & last), a >> last >> 1);
    case ScalarOp::fma: return a * b + c;
    case ScalarOp::philox: return philox(a, b, c);
    default: return a;
  }
}

}  // namespace

Value load_element(Value address, DType dtype) {
  if (size_of(dtype) >= 4) return address.module->load(address, dtype);
  const Value bits = address.module->load(address, size_of(dtype) == 1 ? u8 : u16);
  if (is_half(dtype)) return dtype == f16 ? widen_f16(bits) : (bits << 16).as(f32);
  return rounded(bits, dtype);
}

void store_element(Value address, Value value, DType dtype) {
  if (is_half(dtype)) value = packed({value, value.like(0.0)}, dtype)[0];
  address.module->store(address, value, size_of(dtype) >= 4 ? dtype : size_of(dtype) == 1 ? u8 : u16);
}

Values unpacked(const Values& words, DType dtype) {
  Values values;
  const int bits = bits_in(dtype);
  for (int at = 0; at < 32 * std::ssize(words); at += bits) {
    const Value word = words[at / 32];
    const int shift = at % 32;
    values.push_back(bits == 64      ? (word.to(u64) | words[at / 32 + 1].to(u64) << 32).as(dtype)
                     : bits == 32    ? word.as(dtype)
                     : dtype == f16  ? word.module->unpack_f16(word, shift / 16)
                     : dtype == bf16 ? (shift == 0 ? word << 16 : word & int64_t{0xffff0000}).as(f32)
                                     : rounded(word >> shift & ((1 << bits) - 1), dtype));
  }
  return values;
}

Values packed(const Values& values, DType dtype) {
  Module& module = *values[0].module;
  const int bits = bits_in(dtype), count = std::max(32 / bits, 1);
  Values words;
  for (std::size_t first = 0; first < values.size(); first += count) {
    const Value& value = values[first];
    if (bits == 64) {
      words.insert(words.end(), {value.as(u64).to(u32), (value.as(u64) >> 32).to(u32)});
    } else if (dtype == f16 && module.abilities().rounds_f16) {
      const Value low = module.narrowed(value);
      words.push_back(module.pack_f16(low, module.narrowed(values[first + 1])));
    } else {
      const auto low_bits = [&](Value x) {
        return dtype == f16    ? f16_bits(x)
               : dtype == bf16 ? x.as(u32) >> 16
                               : x.as(u32) & ((int64_t{1} << bits) - 1);
      };
      words.push_back(low_bits(value));
      for (int i = 1; i < count; ++i) words.back() = words.back() | low_bits(values[first + i]) << i * bits;
    }
  }
  return words;
}

Values load_elements(Value address, DType dtype, int64_t count) {
  const int64_t bytes = count * bytes_in(dtype), piece = std::min(bytes, vector_bytes);
  Values values;
  if (count == 1 || bytes < 4) {
    for (int64_t at = 0; at < bytes; at += bytes_in(dtype))
      values.push_back(load_element(address + at, dtype));
    return values;
  }
  for (int64_t at = 0; at < bytes; at += piece)
    values = joined(values, address.module->load_words(address + at, static_cast<int>(piece / 4)));
  return unpacked(values, dtype);
}

void store_elements(Value address, const Values& values, DType dtype) {
  if (values.size() == 1 || values.size() * size_of(dtype) < 4) {
    for (int64_t i = 0; const Value& value : values)
      store_element(address + i++ * bytes_in(dtype), value, dtype);
    return;
  }
  const Values words = packed(values, dtype);
  for (int64_t at = 0; at < std::ssize(words); at += 4)
    address.module->store_words(address + 4 * at,
                                part(words, at, std::min<int64_t>(at + 4, std::ssize(words))));
}

Value rounded(Value value, DType dtype) {
  if (value.type == dtype && dtype != boolean) return value;
  if (dtype == boolean) return (value.type == boolean ? value : !is_equal(value, value.like(0.0))).to(u32);
  if (dtype == f16 && value.module->abilities().rounds_f16)
    return value.module->widened(value.module->narrowed(rounded_to_odd(value)));
  if (dtype == f16) return widen_f16(f16_bits(rounded_to_odd(value)));
  if (dtype == bf16) return (bf16_bits(rounded_to_odd(value)) << 16).as(f32);
  if (is_floating(value.type) && !is_floating(dtype)) return saturated(value, dtype);
  // Mesa 22 takes the result of a plain conversion for one that cannot be negative.
  if (value.type == i32 && is_integer(dtype) && bits_in(dtype) == 64)
    return (value ^ INT32_MIN).as(u32).to(dtype) + INT32_MIN;
  const Value wide = value.to(held_as(dtype));
  const int spare = wide.bits() - bits_in(dtype);
  return spare == 0 ? wide : wide << spare >> spare;
}

Value compute(ScalarOp op, DType result, Value a, Value b, Value c) {
  switch (op) {
    case ScalarOp::negate: return -a;
    case ScalarOp::add: return a + b;
    case ScalarOp::subtract: return a - b;
    case ScalarOp::multiply: return a * b;
    case ScalarOp::equal: return is_equal(a, b);
    case ScalarOp::not_equal: return !is_equal(a, b);
    case ScalarOp::less: return is_less(a, b);
    case ScalarOp::less_equal: return is_less(a, b) | is_equal(a, b);
    case ScalarOp::keep_if_positive: return pick(a > 0, b, 0);
    case ScalarOp::select: return pick(same(a, 0), c, b);
    default:
      return is_floating(a.type) ? compute_real(op, precision_for(result), a, b, c)
                                 : compute_whole(op, a, b, c);
  }
}

}  // namespace plait::detail::vulkan
