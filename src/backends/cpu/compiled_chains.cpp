// The passes of softmax and the norms as plain loops. They are so short that the vector machine's dispatch
// would double their time, and they are in every transformer.
#include <algorithm>

#include "backends/cpu/machine.hpp"
#include "backends/cpu/tile.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/compiled_chains.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

using Code = ChainOp::Code;
using Chain = std::span<const ChainOp>;

/// A chain without the prefetches that it starts with.
HWY_INLINE Chain work_of(Chain chain) {
  return {std::ranges::find(chain, Code::load, &ChainOp::code), chain.end()};
}

/// One row of a tile, for a chain that loads a row, works on it and perhaps stores it last.
class Row {
 public:
  HWY_INLINE Row(Chain chain, Chain work, std::byte* const* slots, int64_t row)
      : work_(work), slots_(slots), row_(row) {
    const auto ahead = [&](const ChainOp& op) { return start(op.a) + op.b.row_stride; };
    const std::size_t prefetches = chain.size() - work_.size();
    if (prefetches > 0) ahead_ = {ahead(chain[0]), ahead(chain[prefetches - 1])};
  }

  HWY_INLINE float* a(std::size_t op) const { return start(work_[op].a); }
  HWY_INLINE float* b(std::size_t op) const { return start(work_[op].b); }

  /// Gives the partial sums of `function(read)`, where `read` loads from any row at the current column.
  template <bool stores, bool sums_up, class Function>
  HWY_INLINE Vector map(int64_t columns, const Function& function) const {
    constexpr int64_t width = 4;
    float* result = a(work_.size() - 1);
    const bool streams = work_.back().code == Code::stream && !sums_up && columns >= 256;
    const auto [first_ahead, second_ahead] = ahead_;
    Vector sums[width] = {splat(0), splat(0), splat(0), splat(0)};
    int64_t column = 0;
    const auto by_vectors = [&](int64_t end) {
      for (; column + lanes <= end; column += lanes) {
        const Vector value = function([&](const float* row) { return load(row + column); });
        sums[1] = sums[1] + value;
        if (stores) store(value, result + column);
        if (first_ahead != nullptr) prefetch(first_ahead + column), prefetch(second_ahead + column);
      }
      if (column < end) {
        const Partial partial(end - column);
        const Vector value = function([&](const float* row) { return partial.load(row + column); });
        sums[0] = sums[0] + hn::IfThenElseZero(partial.mask(), value);
        if (stores) partial.store(value, result + column);
      }
      column = end;
    };
    // Stores then fill whole cache lines. A sum's bits must not depend on addresses.
    if (!sums_up && columns >= 256)
      by_vectors(static_cast<int64_t>(-reinterpret_cast<std::uintptr_t>(result) % 64 / sizeof(float)));
    for (; column + width * lanes <= columns; column += width * lanes) {
      Vector values[width];
      unrolled<width>([&](int64_t i) {
        values[i] = function([&](const float* row) { return load(row + column + i * lanes); });
        sums[i] = sums[i] + values[i];
      });
      const auto fetch = [&](const float* ahead) {
        unrolled<(width * lanes + 15) / 16>([&](int64_t line) { prefetch(ahead + column + 16 * line); });
      };
      if (first_ahead != nullptr) fetch(first_ahead);
      if (second_ahead != first_ahead) fetch(second_ahead);
      if (stores && streams)
        unrolled<width>([&](int64_t i) { hn::Stream(values[i], Floats(), result + column + i * lanes); });
      else if (stores)
        unrolled<width>([&](int64_t i) { store(values[i], result + column + i * lanes); });
    }
    by_vectors(columns);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

 private:
  HWY_INLINE float* start(const TileOperand& operand) const {
    return reinterpret_cast<float*>(slots_[operand.slot]) + row_ * operand.row_stride;
  }

  Chain work_;
  std::byte* const* slots_;
  int64_t row_;
  std::pair<const float*, const float*> ahead_ = {};
};

HWY_INLINE void exponentiate(const Row& row, int64_t columns) {
  const float* x = row.a(0);
  const Vector shift = splat(*row.a(1));
  store(row.map<true, true>(columns, [&](auto read) { return exp(read(x) - shift); }), row.a(3));
}

HWY_INLINE void scale(const Row& row, int64_t columns) {
  const float* x = row.a(0);
  const Vector factor = splat(*row.a(1));
  row.map<true, false>(columns, [&](auto read) { return read(x) * factor; });
}

HWY_INLINE void sum_squared_deviations(const Row& row, int64_t columns) {
  const float* x = row.a(0);
  const Vector mean = splat(*row.a(1));
  store(row.map<false, true>(columns, [&](auto read) { return (read(x) - mean) * (read(x) - mean); }),
        row.a(3));
}

HWY_INLINE void normalize(const Row& row, int64_t columns) {
  const float *x = row.a(0), *gain = row.a(3), *bias = row.b(3);
  const Vector mean = splat(*row.a(1)), factor = splat(*row.a(2));
  row.map<true, false>(
      columns, [&](auto read) { return hn::MulAdd((read(x) - mean) * factor, read(gain), read(bias)); });
}

template <auto run_row>
HWY_FLATTEN void for_rows(Chain chain, std::byte* const* slots, TileShape shape) {
  const Chain work = work_of(chain);
  for (int64_t row = 0; row < shape.rows; ++row) run_row(Row(chain, work, slots, row), shape.columns);
}

/// An instruction, and how many of its operands run along the row: none, the first or both.
struct Form {
  Code code;
  int varying = 0;

  bool matches(const ChainOp& op) const {
    return (op.code == Code::stream ? Code::store : op.code) == code && !op.a.is_local && !op.b.is_local &&
           op.a.column_stride == (varying > 0 ? 1 : 0) && op.b.column_stride == (varying > 1 ? 1 : 0);
  }
};

ChainRunner find_compiled(Chain chain) {
  const auto is = [&](std::initializer_list<Form> forms) {
    return std::ranges::equal(forms, work_of(chain), &Form::matches);
  };
  constexpr Form first{Code::load, 1}, last{Code::store, 1}, shift{Code::subtract}, sum{Code::sum};
  if (is({first, shift, {Code::exp}, sum, last})) return for_rows<exponentiate>;
  if (is({first, {Code::multiply}, last})) return for_rows<scale>;
  if (is({first, shift, {Code::square}, sum})) return for_rows<sum_squared_deviations>;
  if (is({first, shift, {Code::multiply}, {Code::scale_and_add, 2}, last})) return for_rows<normalize>;
  return nullptr;
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

ChainRunner compiled_chain(std::span<const ChainOp> chain) { return PLAIT_SIMD_CHOICE(find_compiled)(chain); }

}  // namespace plait::detail::cpu
#endif
