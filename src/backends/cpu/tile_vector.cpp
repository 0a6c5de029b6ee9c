// Tile loops for f32, on vectors.
#include <algorithm>

#include "backends/cpu/machine.hpp"
#include "backends/cpu/tile.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/tile_vector.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// Enough registers to hide both dispatch and latency, with room left for a polynomial's constants.
constexpr int accumulator_width = 8;
static_assert(sizeof(float) * accumulator_width * lanes <= chain_local_bytes);

/// How the accumulator lies on a tile: across a row, down one partial vector of several rows, or on just one.
enum class Sweep : std::uint8_t { across, down, single };

template <Sweep sweep>
class Block {
 public:
  static constexpr int width = sweep == Sweep::single ? 1 : accumulator_width;

  HWY_INLINE Block(std::byte* const* slots, int64_t row, int64_t column, const Partial& partial)
      : partial_(partial), slots_(slots), row_(row), column_(column) {}

  /// Calls `use` with a function from a register's number to the operand's vector for it.
  template <class Use>
  HWY_INLINE void read(const ChainOp::Operand& operand, const Use& use) const {
    const float* first = address(operand);
    const int64_t step = step_of(operand);
    if (operand.column_stride != 0 || operand.is_local) {
      use([&](int i) {
        return sweep == Sweep::across ? load(first + i * step) : partial_.load(first + i * step);
      });
    } else if constexpr (sweep == Sweep::down) {
      use([&](int i) { return splat(first[i * step]); });
    } else {
      use([value = splat(*first)](int) { return value; });
    }
  }

  HWY_INLINE void write(const ChainOp::Operand& operand, const Vector* values) const {
    float* first = address(operand);
    const int64_t step = step_of(operand);
    unrolled<width>([&](int i) {
      sweep == Sweep::across ? store(values[i], first + i * step)
                             : partial_.store(values[i], first + i * step);
    });
  }

  HWY_INLINE void stream(const ChainOp::Operand& operand, const Vector* values) const {
    float* first = address(operand);
    if (sweep != Sweep::across || reinterpret_cast<std::uintptr_t>(first) % 64 != 0)
      return write(operand, values);
    unrolled<width>([&](int64_t i) { hn::Stream(values[i], Floats(), first + i * lanes); });
  }

  HWY_INLINE void fetch_ahead(const ChainOp::Operand& operand, int64_t distance) const {
    constexpr int64_t line = 64 / sizeof(float);
    if (sweep == Sweep::across)
      unrolled<(width * lanes + line - 1) / line>(
          [&](int i) { prefetch(address(operand) + distance + i * line); });
  }

 private:
  HWY_INLINE float* address(const ChainOp::Operand& operand) const {
    return reinterpret_cast<float*>(slots_[operand.slot]) + row_ * operand.row_stride +
           column_ * operand.column_stride;
  }
  HWY_INLINE static int64_t step_of(const ChainOp::Operand& operand) {
    return sweep == Sweep::down && !operand.is_local ? operand.row_stride : lanes;
  }

  Partial partial_;
  std::byte* const* slots_;
  int64_t row_;
  int64_t column_;
};

HWY_INLINE Vector zero_or_one(Mask mask) { return hn::IfThenElseZero(mask, splat(1)); }

template <Sweep sweep>
HWY_INLINE void run_block(std::span<const ChainOp> chain, const Block<sweep>& block) {
  constexpr int width = Block<sweep>::width;
  Vector acc[width];
  unrolled<width>([&](int i) { acc[i] = splat(0); });
  for (const ChainOp& op : chain) {
    const auto unary = [&](const auto& function) {
      unrolled<width>([&](int i) { acc[i] = function(acc[i]); });
    };
    const auto binary = [&](const auto& function) {
      block.read(op.a,
                 [&](const auto& a) { unrolled<width>([&](int i) { acc[i] = function(acc[i], a(i)); }); });
    };
    const auto ternary = [&](const auto& function) {
      block.read(op.a, [&](const auto& a) {
        block.read(op.b, [&](const auto& b) {
          unrolled<width>([&](int i) { acc[i] = function(acc[i], a(i), b(i)); });
        });
      });
    };
    using V = Vector;
    using Code = ChainOp::Code;
    // clang-format off
    switch (op.code) {
      case Code::load: binary([](V, V a) { return a; }); break;
      case Code::store: block.write(op.a, acc); break;
      case Code::stream: block.stream(op.a, acc); break;
      case Code::prefetch: block.fetch_ahead(op.a, op.b.row_stride); break;
      case Code::negate: unary([](V x) { return hn::Neg(x); }); break;
      case Code::abs: unary([](V x) { return hn::Abs(x); }); break;
      case Code::exp: unary([](V x) { return exp(x); }); break;
      case Code::log: unary([](V x) { return log(x); }); break;
      case Code::sqrt: unary([](V x) { return hn::Sqrt(x); }); break;
      case Code::tanh: unary([](V x) { return tanh(x); }); break;
      case Code::erf: unary([](V x) { return erf(x); }); break;
      case Code::floor: unary([](V x) { return hn::CopySign(hn::Floor(x), x); }); break;
      case Code::ceil: unary([](V x) { return hn::CopySign(hn::Ceil(x), x); }); break;
      case Code::rint: unary([](V x) { return rint(x); }); break;
      case Code::truncate: unary([](V x) { return hn::CopySign(hn::Trunc(x), x); }); break;
      case Code::sigmoid: unary([](V x) { return sigmoid(x); }); break;
      case Code::gelu: unary([](V x) { return gelu(x); }); break;
      case Code::gelu_tanh: unary([](V x) { return gelu_tanh(x); }); break;
      case Code::add: binary([](V x, V a) { return x + a; }); break;
      case Code::multiply: binary([](V x, V a) { return x * a; }); break;
      case Code::subtract: binary([](V x, V a) { return x - a; }); break;
      case Code::subtract_swapped: binary([](V x, V a) { return a - x; }); break;
      case Code::divide: binary([](V x, V a) { return x / a; }); break;
      case Code::divide_swapped: binary([](V x, V a) { return a / x; }); break;
      case Code::minimum: binary([](V x, V a) { return minimum(x, a); }); break;
      case Code::maximum: binary([](V x, V a) { return maximum(x, a); }); break;
      case Code::equal: binary([](V x, V a) { return zero_or_one(hn::Eq(x, a)); }); break;
      case Code::not_equal: binary([](V x, V a) { return hn::IfThenZeroElse(hn::Eq(x, a), splat(1)); }); break;
      case Code::less: binary([](V x, V a) { return zero_or_one(hn::Lt(x, a)); }); break;
      case Code::less_swapped: binary([](V x, V a) { return zero_or_one(hn::Lt(a, x)); }); break;
      case Code::less_equal: binary([](V x, V a) { return zero_or_one(hn::Le(x, a)); }); break;
      case Code::less_equal_swapped: binary([](V x, V a) { return zero_or_one(hn::Le(a, x)); }); break;
      case Code::keep_if_positive: binary([](V x, V a) { return hn::IfThenElseZero(hn::Gt(x, splat(0)), a); }); break;
      case Code::keep_if_positive_swapped: binary([](V x, V a) { return hn::IfThenElseZero(hn::Gt(a, splat(0)), x); }); break;
      case Code::scale_and_add: ternary([](V x, V a, V b) { return hn::MulAdd(x, a, b); }); break;
      case Code::add_product: ternary([](V x, V a, V b) { return hn::MulAdd(a, b, x); }); break;
      case Code::select: ternary([](V x, V a, V b) { return hn::IfThenElse(hn::Eq(x, splat(0)), b, a); }); break;
      default: __builtin_unreachable();
    }
    // clang-format on
  }
}

/// Runs the chain on the blocks that start in the given rows and columns.
template <Sweep sweep>
HWY_NOINLINE HWY_FLATTEN void sweep_tile(std::span<const ChainOp> chain, std::byte* const* slots,
                                         int64_t first_row, int64_t end_row, int64_t first_column,
                                         int64_t end_column) {
  for (int64_t row = first_row; row < end_row; row += sweep == Sweep::down ? accumulator_width : 1) {
    for (int64_t column = first_column; column < end_column;
         column += sweep == Sweep::across ? accumulator_width * lanes : lanes) {
      run_block(chain, Block<sweep>(slots, row, column, Partial(end_column - column)));
    }
  }
}

void run_chain(std::span<const ChainOp> chain, std::byte* const* slots, TileShape shape) {
  const int64_t wide = shape.columns - shape.columns % (int64_t{accumulator_width} * lanes);
  const int64_t tall = shape.rows - shape.rows % accumulator_width;
  if (wide > 0) sweep_tile<Sweep::across>(chain, slots, 0, shape.rows, 0, wide);
  if (wide == shape.columns) return;
  if (tall > 0) sweep_tile<Sweep::down>(chain, slots, 0, tall, wide, shape.columns);
  sweep_tile<Sweep::single>(chain, slots, tall, shape.rows, wide, shape.columns);
}

template <ScalarOp op>
HWY_INLINE Vector combine(Vector a, Vector b) {
  if constexpr (op == ScalarOp::add) return a + b;
  if constexpr (op == ScalarOp::multiply) return a * b;
  return op == ScalarOp::maximum ? maximum(a, b) : minimum(a, b);
}

template <ScalarOp op>
constexpr float identity = op == ScalarOp::add        ? 0
                           : op == ScalarOp::multiply ? 1
                           : op == ScalarOp::maximum  ? -infinity
                                                      : infinity;

template <ScalarOp op>
HWY_INLINE float combine_lanes(Vector value) {
  if constexpr (op == ScalarOp::add) return hn::GetLane(hn::SumOfLanes(Floats(), value));
  if constexpr (op == ScalarOp::multiply) {
    float factors[lanes];
    store(value, factors);
    float product = 1;
    for (const float factor : factors) product *= factor;
    return product;
  }
  if (!hn::AllFalse(Floats(), hn::IsNaN(value))) return std::numeric_limits<float>::quiet_NaN();
  return hn::GetLane(op == ScalarOp::maximum ? hn::MaxOfLanes(Floats(), value)
                                             : hn::MinOfLanes(Floats(), value));
}

/// Independent running results, to hide the latency of each.
constexpr int streams = 8;

template <ScalarOp op>
HWY_INLINE void fold_streams(Vector* running, const Vector* next) {
  if constexpr (op == ScalarOp::maximum || op == ScalarOp::minimum) {
    // The plain instructions keep a NaN that is already there, so only new ones need looking for.
    Mask has_nan = hn::IsNaN(next[0]);
    unrolled<streams - 1>([&](int k) { has_nan = hn::Or(has_nan, hn::IsNaN(next[k + 1])); });
    if (HWY_LIKELY(hn::AllFalse(Floats(), has_nan))) {
      return unrolled<streams>([&](int k) {
        running[k] = op == ScalarOp::maximum ? greater_or_second(next[k], running[k])
                                             : lesser_or_second(next[k], running[k]);
      });
    }
  }
  unrolled<streams>([&](int k) { running[k] = combine<op>(running[k], next[k]); });
}

template <ScalarOp op>
HWY_FLATTEN void reduce_across(TileShape shape, const TileView* views) {
  const int64_t whole = shape.columns - shape.columns % lanes;
  const Partial tail(shape.columns - whole);
  for (int64_t row = 0; row < shape.rows; ++row) {
    const float* x = &views[1].at<float>(row, 0);
    Vector total = hn::IfThenElse(tail.mask(), tail.load(x + whole), splat(identity<op>));
    int64_t i = 0;
    if (whole >= int64_t{streams} * lanes) {
      Vector running[streams];
      unrolled<streams>([&](int64_t k) { running[k] = load(x + k * lanes); });
      for (i = int64_t{streams} * lanes; i + int64_t{streams} * lanes <= whole;
           i += int64_t{streams} * lanes) {
        Vector next[streams];
        unrolled<streams>([&](int64_t k) { next[k] = load(x + i + k * lanes); });
        fold_streams<op>(running, next);
      }
      unrolled<streams / 2>([&](int k) { running[k] = combine<op>(running[k], running[k + streams / 2]); });
      total = combine<op>(combine<op>(total, combine<op>(running[0], running[1])),
                          combine<op>(running[2], running[3]));
    }
    for (; i < whole; i += lanes) total = combine<op>(total, load(x + i));
    auto& result = views[0].at<float>(row, 0);
    result = hn::GetLane(combine<op>(splat(result), splat(combine_lanes<op>(total))));
  }
}

template <ScalarOp op>
HWY_FLATTEN void reduce_down(TileShape shape, const TileView* views) {
  const TileView x = views[1];
  for (int64_t column = 0; column < shape.columns; column += lanes) {
    const Partial partial(shape.columns - column);
    const float* first = &x.at<float>(0, column);
    Vector even = partial.load(first);
    Vector odd = splat(identity<op>);
    for (int64_t row = 1; row < shape.rows; row += 2) {
      odd = combine<op>(odd, partial.load(first + row * x.row_stride));
      if (row + 1 < shape.rows) even = combine<op>(even, partial.load(first + (row + 1) * x.row_stride));
    }
    float* result = &views[0].at<float>(0, column);
    partial.store(combine<op>(partial.load(result), combine<op>(even, odd)), result);
  }
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2  // Highway's emulation of f16 loses infinities and NaN.
using Halves = hn::Rebind<std::uint16_t, Floats>;

template <DType dtype>
HWY_INLINE void convert_vector(const std::uint16_t* from, float* to) {
  const auto halves = hn::LoadU(Halves(), from);
  if constexpr (dtype == f16) {
    store(hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), halves)), to);
  } else {
    store(from_bits(hn::ShiftLeft<16>(hn::PromoteTo(Words(), halves))), to);
  }
}

template <DType dtype>
HWY_INLINE void convert_vector(const float* from, std::uint16_t* to) {
  const Vector x = load(from);
  if constexpr (dtype == f16) {
    hn::StoreU(hn::BitCast(Halves(), hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), x)), Halves(), to);
  } else {
    const WordVector odd = hn::And(hn::ShiftRight<16>(bits_of(x)), splat_word(1));
    const WordVector rounded =
        hn::And(hn::ShiftRight<16>(bits_of(x) + odd + splat_word(0x7fff)), splat_word(0xffff));
    hn::StoreU(hn::DemoteTo(Halves(), hn::IfThenElse(hn::RebindMask(Words(), hn::IsNaN(x)),
                                                     splat_word(0x7fc0), rounded)),
               Halves(), to);
  }
}

template <DType dtype, class From, class To>
void convert_rows(TileShape shape, const TileView* views) {
  const int64_t whole = shape.columns - shape.columns % lanes;
  for (int64_t row = 0; row < shape.rows; ++row) {
    const From* from = &views[1].at<From>(row, 0);
    To* to = &views[0].at<To>(row, 0);
    for (int64_t i = 0; i < whole; i += lanes) convert_vector<dtype>(from + i, to + i);
    if (whole == shape.columns) continue;
    From rest[lanes] = {};
    To converted[lanes];
    std::copy(from + whole, from + shape.columns, rest);
    convert_vector<dtype>(rest, converted);
    std::copy_n(converted, shape.columns - whole, to + whole);
  }
}

TileLoop conversion_for(DType from, DType to) {
  if (from == f32 && to == f16) return convert_rows<f16, float, std::uint16_t>;
  if (from == f32 && to == bf16) return convert_rows<bf16, float, std::uint16_t>;
  if (from == f16 && to == f32) return convert_rows<f16, std::uint16_t, float>;
  return from == bf16 && to == f32 ? convert_rows<bf16, std::uint16_t, float> : nullptr;
}
#else
TileLoop conversion_for(DType, DType) { return nullptr; }
#endif

HWY_FLATTEN void copy_transposed(TileShape shape, const TileView* views) {
  TileView to = views[0], from = views[1];
  if (to.column_stride != 1) {
    std::swap(to.row_stride, to.column_stride);
    std::swap(from.row_stride, from.column_stride);
    std::swap(shape.rows, shape.columns);
  }
  for (int64_t column = 0; column < shape.columns; column += lanes) {
    for (int64_t row = 0; row < shape.rows; row += lanes) {
      const Partial down(shape.rows - row), across(shape.columns - column);
      Vector square[lanes];
      unrolled<lanes>([&](int i) {
        square[i] = column + i < shape.columns ? down.load(&from.at<float>(row, column + i)) : splat(0);
      });
      transpose(square);
      unrolled<lanes>([&](int i) {
        if (row + i < shape.rows) across.store(square[i], &to.at<float>(row + i, column));
      });
    }
  }
}

TileLoop reduction_for(ScalarOp op, bool down) {
  using Op = ScalarOp;
  switch (op) {
    case Op::add: return down ? reduce_down<Op::add> : reduce_across<Op::add>;
    case Op::multiply: return down ? reduce_down<Op::multiply> : reduce_across<Op::multiply>;
    case Op::minimum: return down ? reduce_down<Op::minimum> : reduce_across<Op::minimum>;
    default: return down ? reduce_down<Op::maximum> : reduce_across<Op::maximum>;
  }
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

TileLoop vector_conversion(DType from, DType to) { return PLAIT_SIMD_CHOICE(conversion_for)(from, to); }
TileLoop transposing_copy() { return PLAIT_SIMD_CHOICE(copy_transposed); }
void finish_streams() { hwy::FlushStream(); }
ChainRunner chain_runner() { return PLAIT_SIMD_CHOICE(run_chain); }
TileLoop vector_reduction(ScalarOp op, bool down) { return PLAIT_SIMD_CHOICE(reduction_for)(op, down); }

}  // namespace plait::detail::cpu
#endif
