#include "backends/vulkan/spirv/functions.hpp"

#include <array>
#include <cmath>
#include <numbers>
#include <utility>

namespace plait::detail::vulkan {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity(),
                 not_a_number = std::numeric_limits<double>::quiet_NaN();
/// The first has so few bits that its product with an exponent is exact.
constexpr double ln2_high = 0x1.62ep-1, ln2_low = 3.1946184945309417232e-5;

template <class T>
T by_type(Value x, T single, T twice) {
  return x.type == f32 ? single : twice;
}
int fraction_bits(Value x) { return by_type(x, 23, 52); }
int exponent_bias(Value x) { return by_type(x, 127, 1023); }
Value bits_of(Value x) { return x.as(by_type(x, i32, i64)); }
Value magnitude(Value x) { return call(Builtin::magnitude, x); }
Value with_sign_of(Value x, Value positive) { return pick(bits_of(x) < 0, -positive, positive); }

/// The sum of `coefficient(k) * x^k` for `k` below `terms`.
Value series(Value x, int terms, const std::function<double(int)>& coefficient) {
  Value sum = x.like(coefficient(terms - 1));
  for (int k = terms - 2; k >= 0; --k) sum = multiply_add(sum, x, coefficient(k));
  return sum;
}

double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

/// `x * 2^power`, for an `i32` of any size.
Value scaled(Value x, Value power) {
  const int most = exponent_bias(x) - 1;
  power = greatest(least(power, 3 * most), -3 * most);
  const Value third = power / 3, half = (power - third) >> 1;
  for (const Value part : {third, half, power - third - half})
    x = x * ((part + exponent_bias(x)).to(by_type(x, i32, i64)) << fraction_bits(x)).as(x.type);
  return x;
}

/// A positive finite `x` as a number from 1 to 2, and an `i32` power of two.
std::pair<Value, Value> decomposed(Value x) {
  const Value is_tiny = x < std::ldexp(1.0, 1 - exponent_bias(x));
  const Value bits = bits_of(pick(is_tiny, x * 0x1p54, x));
  const Value power = (bits >> fraction_bits(x)).to(i32) - exponent_bias(x);
  return {((bits & ((int64_t{1} << fraction_bits(x)) - 1)) | bits_of(x.like(1.0))).as(x.type),
          pick(is_tiny, power - 54, power)};
}

/// `exp(x) * 2^whole`. Neither is NaN.
Value scaled_exponential(Value x, const Term& whole) {
  x = greatest(least(x, 2800), -2800);
  const Value k = call(Builtin::rint, x * std::numbers::log2e);
  const Value rest = (x - k * ln2_high) - k * ln2_low;
  return scaled(series(rest, by_type(x, 8, 14), [](int n) { return 1 / factorial(n); }), (k + whole).to(i32));
}

/// A positive finite `x` as `exp(first) * 2^second`, with the first as small as can be.
std::pair<Value, Value> split_logarithm(Value x) {
  const auto [fraction, power] = decomposed(x);
  const Value is_large = fraction > std::numbers::sqrt2, near_one = pick(is_large, fraction * 0.5, fraction);
  const Value s = (near_one - 1) / (near_one + 1), square = s * s;
  const Value tail = square * series(square, by_type(x, 4, 10), [](int k) { return 2.0 / (2 * k + 3); });
  return {multiply_add(s, tail, s + s), (power + is_large.to(i32)).to(x.type)};
}

/// The high half of the product of two `u64`.
Value high_product(Value a, Value b) {
  const auto low = [](Value x) { return x & int64_t{0xffffffff}; };
  const Value middle = (a >> 32) * low(b) + (low(a) * low(b) >> 32);
  return (a >> 32) * (b >> 32) + (middle >> 32) + ((low(a) * (b >> 32) + low(middle)) >> 32);
}

/// A large positive `x` in quarter turns, modulo four, with 62 bits after the point, and what is left in
/// units of the last. It multiplies by only those bits of 2 / pi that neither give whole turns nor vanish.
std::pair<Value, Value> quarter_turns(Value x) {
  static constexpr std::array<std::uint64_t, 20> two_over_pi = {0,
                                                                0xa2f9836e4e441529,
                                                                0xfc2757d1f534ddc0,
                                                                0xdb6295993c439041,
                                                                0xfe5163abdebbc561,
                                                                0xb7246e3a424dd2e0,
                                                                0x06492eea09d1921c,
                                                                0xfe1deb1cb129a73e,
                                                                0xe88235f52ebb4484,
                                                                0xe99c7026b45f7e41,
                                                                0x3991d639835339f4,
                                                                0x9c845f8bbdf9283b,
                                                                0x1ff897ffde05980f,
                                                                0xef2f118b5a0a6d1f,
                                                                0x6d367ecf27cb09b7,
                                                                0x4f463f669e5fea2d,
                                                                0x7527bac7ebe5f17b,
                                                                0x3d0739f78a5292ea,
                                                                0x6bfb5fb11f8d5d08,
                                                                0};
  const Slot table = x.module->table(std::span(two_over_pi).first(by_type(x, 6, 20)));
  const auto [fraction, power] = decomposed(x);
  const Value whole = (fraction * std::ldexp(1.0, fraction_bits(x))).to(u64);
  const Value first = power + (64 - 2 - fraction_bits(x)), word = first >> 6, shift = first & 63;
  const auto window = [&](int at) {
    return table[word + at].get() << shift | table[word + (at + 1)].get() >> 1 >> (63 - shift);
  };
  const Value left = (whole * window(1)).to(x.type) + high_product(whole, window(2)).to(x.type);
  return {whole * window(0) + high_product(whole, window(1)), left * 0x1p-64};
}

/// `exp(x * x) * erfc(x)` is smooth in `t = 2 / (2 + x)`. These are Chebyshev's coefficients of it over `t`,
/// for `t` from `lowest` to 1.
std::vector<double> fit_of_erfc(int terms, long double lowest) {
  constexpr int nodes = 32;
  std::vector<long double> sums(terms);
  for (int node = 0; node < nodes; ++node) {
    const long double angle = std::numbers::pi_v<long double> * (node + 0.5L) / nodes;
    const long double t = lowest + (1 - lowest) * (std::cos(angle) + 1) / 2, x = 2 / t - 2;
    const long double value = std::exp(x * x) * std::erfc(x) / t;
    for (int k = 0; k < terms; ++k) sums[k] += value * std::cos(k * angle) * (k == 0 ? 1 : 2) / nodes;
  }
  return {sums.begin(), sums.end()};
}

/// Moves an `f32` `guess` by what `guess * factor` lacks of `product`, over `slope`. Halves of the two
/// multiply exactly, whether or not the device fuses.
Value corrected(Value guess, Value factor, Value product, Value slope) {
  const auto halves = [](Value x) {
    const Value high = (bits_of(x) & -(1 << 12)).as(f32);
    return std::array{high, x - high};
  };
  const std::array guesses = halves(-guess), factors = halves(factor);
  for (const Value a : guesses) {
    for (const Value b : factors) product = multiply_add(a, b, product);
  }
  const Value step = product / slope;
  return pick((magnitude(step) > 0) & (magnitude(step) < infinity), guess + step, guess);
}

}  // namespace

Value real_quotient(Value a, Value b, Precision precision) {
  if (a.type == f64) return a / b;
  // Vulkan multiplies by a rough reciprocal, which a huge divisor does not have.
  const Value size = magnitude(b);
  Value scale = pick(size > 0x1p100, a.like(0x1p-30), 1);
  if (precision == Precision::rough) return (a * scale) / (b * scale);
  scale = pick((magnitude(a) < 0x1p-60) & (size < 0x1p66), 0x1p60, scale);
  a = a * scale, b = b * scale;
  return corrected(a / b, b, a, b);
}

Value square_root(Value x, Precision precision) {
  Value root = call(Builtin::sqrt, x);
  if (x.type == f32 && precision == Precision::full)
    root = pick(x > 0x1p-70, corrected(root, root, x, root + root), root);
  return pick(x < 0, not_a_number, pick(same(x, 0) | same(x, infinity), x, root));
}

Value exponential(Value x, Precision precision) {
  if (precision == Precision::full) return pick(is_nan(x), x, scaled_exponential(x, 0));
  // Vulkan's own is undefined where it overflows. There, and for NaN, so large a product is the answer.
  const Value power = x * std::numbers::log2e;
  return pick(power < 128, call(Builtin::exp2, greatest(power, -200)), power * 0x1p127);
}

Value logarithm(Value x) {
  const auto [small, power] = split_logarithm(x);
  const Value usual = power * ln2_high + (small + power * ln2_low);
  return pick(same(x, 0), -infinity, pick(x > 0, pick(x < infinity, usual, x), not_a_number));
}

Value sine(Value x, bool is_cosine) {
  const Value size = magnitude(x), is_finite = size < infinity, is_small = size < by_type(x, 0x1p12, 0x1p19);
  // Pi / 2 in parts whose products with so few quarter turns are exact.
  using Parts = std::array<double, 3>;
  const Parts parts = by_type(x, Parts{0x1.92p0, 0x1.fb4p-12, 0x1.4442d2p-24},
                              Parts{0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2e037073p-69});
  const Value turns = pick(is_small, call(Builtin::rint, size * (2 / std::numbers::pi)), 0);
  const Slot rest = x.module->variable(size - turns * parts[0] - turns * parts[1] - turns * parts[2]);
  const Slot quadrant = x.module->variable(turns.to(i32));
  x.module->when(is_finite & !is_small, [&] {
    const auto [exact, left] = quarter_turns(size);
    quadrant.set(((exact + (int64_t{1} << 61)) >> 62).to(i32));
    rest.set(((exact << 2).as(i64).to(x.type) + left * 4) * (0x1p-65 * std::numbers::pi));
  });
  const Value r = rest.get(), square = -(r * r), turned = quadrant.get() + (is_cosine ? 1 : 0);
  const Value odd = multiply_add(
      r * square, series(square, by_type(x, 4, 8), [](int k) { return 1 / factorial(2 * k + 3); }), r);
  const Value even = series(square, by_type(x, 6, 9), [](int k) { return 1 / factorial(2 * k); });
  const Value positive = pick(same(turned & 1, 0), odd, even),
              result = pick(same(turned & 2, 0), positive, -positive);
  return pick(is_finite, is_cosine ? result : with_sign_of(x, result), not_a_number);
}

Value hyperbolic_tangent(Value x) {
  const Value size = least(magnitude(x), 20), square = size * size;
  const int terms = by_type(x, 5, 9);
  const Value small = size * series(square, terms, [](int k) { return 1 / factorial(2 * k + 1); }) /
                      series(square, terms, [](int k) { return 1 / factorial(2 * k); });
  const Value large = 1 - 2 / (scaled_exponential(size + size, 0) + 1);
  return pick(is_nan(x), x, with_sign_of(x, pick(size < 0.6, small, large)));
}

Value error_complement(Value x, Precision precision) {
  const bool is_rough = precision == Precision::rough;
  // Beyond this the result is below the normal numbers.
  const double largest = by_type(x, 10.0, 26.5), lowest = 2 / (2 + largest);
  const Value size = least(magnitude(x), largest), t = 2 / (2 + size);
  const Value twice = multiply_add(t, 4 / (1 - lowest), -2 * (1 + lowest) / (1 - lowest));
  const std::vector<double> fit = fit_of_erfc(is_rough ? 7 : by_type(x, 11, 24), lowest);
  Value sum = x.like(fit.back()), before = x.like(0.0);
  for (std::size_t k = fit.size() - 1; k-- > 0;)
    before = std::exchange(sum, multiply_add(k == 0 ? twice * 0.5 : twice, sum, fit[k] - before));
  const Value bell = is_rough ? call(Builtin::exp2, size * size * -std::numbers::log2e)
                              : scaled_exponential(-(size * size), 0);
  const Value tail = pick(size < largest, t * sum * bell, 0);
  return pick(is_nan(x), x, pick(x < 0, 2 - tail, tail));
}

Value error_function(Value x, Precision precision) {
  const Value small = x * series(-(x * x), precision == Precision::rough ? 5 : by_type(x, 8, 15), [](int k) {
                        return 2 * std::numbers::inv_sqrtpi / factorial(k) / (2 * k + 1);
                      });
  return pick(magnitude(x) < 0.7, small, with_sign_of(x, 1 - error_complement(magnitude(x), precision)));
}

Value real_power(Value x, Value y) {
  const Value size = magnitude(x), is_whole = same(y, call(Builtin::truncate, y));
  const auto [small, power] = split_logarithm(size);
  // With few bits of y, its product with the exponent is exact.
  const Value bounded = greatest(least(y, 0x1p70), -0x1p70),
              y_high = (bits_of(bounded) & -(int64_t{1} << 12)).as(x.type);
  const Value doublings = y_high * power, whole = call(Builtin::rint, doublings);
  const Value rest =
      multiply_add((doublings - whole) + (bounded - y_high) * power, std::numbers::ln2, bounded * small);
  const Value is_huge = magnitude(whole) > 3000, grows = (size > 1) ^ (y < 0);
  const Value extreme = pick(grows, x.like(infinity), 0);
  Value result = pick(is_huge | same(size, 0) | same(size, infinity), extreme,
                      scaled_exponential(rest, pick(is_huge, 0, whole)));
  if (x.type == f64) {
    // An integer would truncate a result that just misses a whole one, such as the root of 9.
    const Value nearest = call(Builtin::rint, result);
    const Value may_be_whole = same(x, call(Builtin::rint, x)) & same(32 * y, call(Builtin::rint, 32 * y));
    result = pick(may_be_whole & (magnitude(result - nearest) <= 0x1p-48 * result), nearest, result);
  }
  const Value is_odd = is_whole & !same(y * 0.5, call(Builtin::truncate, y * 0.5));
  result = pick(is_odd, with_sign_of(x, result), result);
  const Value is_undefined = is_nan(x) | is_nan(y) | ((x < 0) & (x > -infinity) & !is_whole);
  return pick(same(y, 0) | same(x, 1), 1, pick(is_undefined, not_a_number, result));
}

Value real_remainder(Value x, Value y) {
  const Value divisor = magnitude(y), is_defined = (magnitude(x) < infinity) & (divisor > 0);
  const Value fraction = decomposed(divisor).first;
  const Slot rest = x.module->variable(magnitude(x));
  // Each round takes off the largest multiple of the divisor by a power of two, which is exact.
  x.module->repeat_while([&] { return is_defined & (rest.get() >= divisor); },
                         [&] {
                           const auto [own, exponent] = decomposed(rest.get());
                           rest.set(scaled(own - pick(fraction > own, fraction * 0.5, fraction), exponent));
                         });
  return pick(is_defined, with_sign_of(x, rest.get()), not_a_number);
}

}  // namespace plait::detail::vulkan
