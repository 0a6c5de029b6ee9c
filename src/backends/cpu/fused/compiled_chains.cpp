// The passes of softmax and the norms, and common biases and activations, as plain loops. They are so short
// that the vector machine's dispatch can double their time, and they are in every model.
#include <algorithm>

#include "backends/cpu/fused/tile.hpp"
#include "backends/cpu/support/machine.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/fused/compiled_chains.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/support/functions-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

using Code = ChainOp::Code;
using Chain = std::span<const ChainOp>;

/// A chain without the prefetches that it starts with.
HWY_INLINE Chain work_of(Chain chain) {
  return {std::ranges::find(chain, Code::load, &ChainOp::code), chain.end()};
}

/// An operand's rows in a tile.
struct Rows {
  float* data;
  int64_t stride;

  HWY_INLINE float* operator[](int64_t row) const { return data + row * stride; }
};

template <Code function, int n>
HWY_INLINE void apply_function(Vector* x) {
  if constexpr (function == Code::exp) exp<n>(x);
  if constexpr (function == Code::exp_of_negative) exp<n, Exponent::negative>(x);
  if constexpr (function == Code::swish) swish<n>(x);
  if constexpr (function == Code::tanh) tanh<n>(x);
  if constexpr (function == Code::gelu) gelu<n>(x);
  if constexpr (function == Code::gelu_tanh) gelu_tanh<n>(x);
}

/// A tile, for a chain that loads rows, works on them, perhaps applies a `last` function, and then stores
/// them, sums them or both.
template <bool stores, bool sums_up, Code last = Code::load>
class Pass {
 public:
  HWY_INLINE Pass(Chain chain, std::byte* const* slots, TileShape shape)
      : work_(work_of(chain)),
        slots_(slots),
        shape_(shape),
        result_(a(work_.size() - 1)),
        sums_(a(work_.size() - (stores ? 2 : 1))) {
    const auto ahead = [&](const ChainOp& op) {
      return Rows{rows_of(op.a).data + op.b.row_stride, op.a.row_stride};
    };
    const std::size_t prefetches = chain.size() - work_.size();
    if (prefetches > 0) ahead_ = {ahead(chain[0]), ahead(chain[prefetches - 1])};
  }

  HWY_INLINE Rows a(std::size_t op) const { return rows_of(work_[op].a); }
  HWY_INLINE Rows b(std::size_t op) const { return rows_of(work_[op].b); }

  /// `formula(row)` gives a function of `read`, which loads from any row at the current column.
  template <class Formula>
  HWY_INLINE void map(const Formula& formula) const {
    if (shape_.columns < 256 && shape_.rows >= width) {
      for (int64_t row = 0; row < shape_.rows; row += width) map_short_rows(row, formula);
    } else {
      for (int64_t row = 0; row < shape_.rows; ++row) map_row(row, formula(row));
    }
  }

 private:
  /// Vectors in flight.
  static constexpr int width = interleaved;

  HWY_INLINE Rows rows_of(const TileOperand& operand) const {
    return {reinterpret_cast<float*>(slots_[operand.slot]), operand.row_stride};
  }

  /// Goes along several rows together, which share the cost of starting and ending. Past the end of the tile,
  /// its last row is done again.
  template <class Formula>
  HWY_INLINE void map_short_rows(int64_t first, const Formula& formula) const {
    const auto row = [&](int i) { return std::min(first + i, shape_.rows - 1); };
    const std::array functions = {formula(row(0)), formula(row(1)), formula(row(2)), formula(row(3))};
    Vector values[width], sums[width] = {splat(0), splat(0), splat(0), splat(0)};
    int64_t column = 0;
    for (; column + lanes <= shape_.columns; column += lanes) {
      unrolled<width>(
          [&](int i) { values[i] = functions[i]([&](const float* from) { return load(from + column); }); });
      apply_function<last, width>(values);
      unrolled<width>([&](int i) { sums[i] = sums[i] + values[i]; });
      if (stores) unrolled<width>([&](int i) { store(values[i], result_[row(i)] + column); });
      if (ahead_[0].data != nullptr)
        fetch(ahead_[0][first] + width * column, ahead_[1][first] + width * column);
    }
    if (column < shape_.columns) {
      const Partial partial(shape_.columns - column);
      unrolled<width>([&](int i) {
        values[i] = functions[i]([&](const float* from) { return partial.load(from + column); });
      });
      apply_function<last, width>(values);
      unrolled<width>([&](int i) { sums[i] = sums[i] + hn::IfThenElseZero(partial.mask(), values[i]); });
      if (stores) unrolled<width>([&](int i) { partial.store(values[i], result_[row(i)] + column); });
      if (ahead_[0].data != nullptr)
        fetch(ahead_[0][first] + width * column, ahead_[1][first] + width * column);
    }
    if (sums_up) unrolled<width>([&](int i) { store(sums[i], sums_[row(i)]); });
  }

  HWY_INLINE static void fetch(const float* first, const float* second) {
    constexpr int lines = (width * lanes + 15) / 16;
    unrolled<lines>([&](int64_t line) { prefetch(first + 16 * line); });
    if (second != first) unrolled<lines>([&](int64_t line) { prefetch(second + 16 * line); });
  }

  template <class Function>
  HWY_INLINE void map_row(int64_t row, const Function& function) const {
    const int64_t columns = shape_.columns;
    float* result = result_[row];
    const bool streams = work_.back().code == Code::stream && !sums_up && columns >= 256;
    const float *first_ahead = ahead_[0][row], *second_ahead = ahead_[1][row];
    Vector sums[width] = {splat(0), splat(0), splat(0), splat(0)};
    int64_t column = 0;
    const auto by_vectors = [&](int64_t end) {
      for (; column + lanes <= end; column += lanes) {
        Vector value = function([&](const float* from) { return load(from + column); });
        apply_function<last, 1>(&value);
        sums[1] = sums[1] + value;
        if (stores) store(value, result + column);
        if (first_ahead != nullptr) prefetch(first_ahead + column), prefetch(second_ahead + column);
      }
      if (column < end) {
        const Partial partial(end - column);
        Vector value = function([&](const float* from) { return partial.load(from + column); });
        apply_function<last, 1>(&value);
        sums[0] = sums[0] + hn::IfThenElseZero(partial.mask(), value);
        if (stores) partial.store(value, result + column);
      }
      column = end;
    };
    // Stores then fill whole cache lines. A sum's bits must not depend on addresses.
    if (!sums_up && columns >= 256)
      by_vectors(static_cast<int64_t>(-reinterpret_cast<std::uintptr_t>(result) % 64 / sizeof(float)));
    for (; column + int64_t{width} * lanes <= columns; column += int64_t{width} * lanes) {
      Vector values[width];
      unrolled<width>([&](int64_t i) {
        values[i] = function([&](const float* from) { return load(from + column + i * lanes); });
      });
      apply_function<last, width>(values);
      unrolled<width>([&](int i) { sums[i] = sums[i] + values[i]; });
      if (first_ahead != nullptr) fetch(first_ahead + column, second_ahead + column);
      if (stores && streams)
        unrolled<width>([&](int64_t i) { hn::Stream(values[i], Floats(), result + column + i * lanes); });
      else if (stores)
        unrolled<width>([&](int64_t i) { store(values[i], result + column + i * lanes); });
    }
    by_vectors(columns);
    if (sums_up) store((sums[0] + sums[1]) + (sums[2] + sums[3]), sums_[row]);
  }

  Chain work_;
  std::byte* const* slots_;
  TileShape shape_;
  Rows result_, sums_;
  std::array<Rows, 2> ahead_ = {};
};

HWY_FLATTEN void exponentiate(Chain chain, std::byte* const* slots, TileShape shape) {
  const Pass<true, true, Code::exp_of_negative> pass(chain, slots, shape);
  const Rows inputs = pass.a(0), shifts = pass.a(1);
  pass.map([&](int64_t row) {
    return [x = inputs[row], shift = *shifts[row]](auto read) { return read(x) - splat(shift); };
  });
}

HWY_FLATTEN void scale(Chain chain, std::byte* const* slots, TileShape shape) {
  const Pass<true, false> pass(chain, slots, shape);
  const Rows inputs = pass.a(0), factors = pass.a(1);
  pass.map([&](int64_t row) {
    return [x = inputs[row], factor = *factors[row]](auto read) { return read(x) * splat(factor); };
  });
}

HWY_FLATTEN void sum_squared_deviations(Chain chain, std::byte* const* slots, TileShape shape) {
  const Pass<false, true> pass(chain, slots, shape);
  const Rows inputs = pass.a(0), means = pass.a(1);
  pass.map([&](int64_t row) {
    return [x = inputs[row], mean = *means[row]](auto read) {
      const Vector deviation = read(x) - splat(mean);
      return deviation * deviation;
    };
  });
}

HWY_FLATTEN void normalize(Chain chain, std::byte* const* slots, TileShape shape) {
  const Pass<true, false> pass(chain, slots, shape);
  const Rows inputs = pass.a(0), means = pass.a(1), factors = pass.a(2), gains = pass.a(3),
             biases = pass.b(3);
  pass.map([&](int64_t row) {
    return [x = inputs[row], mean = *means[row], factor = *factors[row], gain = gains[row],
            bias = biases[row]](auto read) {
      return hn::MulAdd((read(x) - splat(mean)) * splat(factor), read(gain), read(bias));
    };
  });
}

/// A bias for each row, as the channels of NCHW images have.
template <bool rectifies>
HWY_FLATTEN void add_bias(Chain chain, std::byte* const* slots, TileShape shape) {
  const Pass<true, false> pass(chain, slots, shape);
  const Rows inputs = pass.a(0), biases = pass.a(1), floors = pass.a(rectifies ? 2 : 1);
  pass.map([&](int64_t row) {
    return [x = inputs[row], bias = *biases[row], floor = *floors[row]](auto read) {
      return rectifies ? maximum(read(x) + splat(bias), splat(floor)) : read(x) + splat(bias);
    };
  });
}

/// One function, by itself or as the activation after a bias for each column.
template <Code function, bool has_bias>
HWY_FLATTEN void activate(Chain chain, std::byte* const* slots, TileShape shape) {
  const Pass<true, false, function> pass(chain, slots, shape);
  const Rows inputs = pass.a(0), biases = pass.a(has_bias ? 1 : 0);
  pass.map([&](int64_t row) {
    return [x = inputs[row], bias = biases[row]](auto read) {
      return has_bias ? read(x) + read(bias) : read(x);
    };
  });
}

/// Integer sums, less an offset and then scaled and shifted for each column. Before a norm it `adds` a
/// residual and sums each row.
template <Code function, bool adds>
HWY_FLATTEN void dequantize(Chain chain, std::byte* const* slots, TileShape shape) {
  const Pass<true, adds, function> pass(chain, slots, shape);
  const Rows inputs = pass.a(0), offsets = pass.a(1), scales = pass.a(3), biases = pass.b(3),
             residuals = pass.a(adds ? 4 : 0);
  pass.map([&](int64_t row) {
    return [x = inputs[row], offset = offsets[row], scale = scales[row], bias = biases[row],
            residual = residuals[row]](auto read) {
      const Vector centred = hn::ConvertTo(Floats(), bits_of(read(x)) - bits_of(read(offset)));
      const Vector y = hn::MulAdd(centred, read(scale), read(bias));
      return adds ? y + read(residual) : y;
    };
  });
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
  if (is({first, shift, {Code::exp_of_negative}, sum, last})) return exponentiate;
  if (is({first, {Code::exp}, last})) return activate<Code::exp, false>;
  if (is({first, {Code::tanh}, last})) return activate<Code::tanh, false>;
  if (is({first, {Code::add, 1}, {Code::gelu}, last})) return activate<Code::gelu, true>;
  if (is({first, {Code::add, 1}, {Code::gelu_tanh}, last})) return activate<Code::gelu_tanh, true>;
  if (is({first, {Code::add, 1}, {Code::swish}, last})) return activate<Code::swish, true>;
  if (is({first, {Code::add}, last})) return add_bias<false>;
  if (is({first, {Code::add}, {Code::maximum}, last})) return add_bias<true>;
  if (is({first, {Code::multiply}, last})) return scale;
  if (is({first, shift, {Code::square}, sum})) return sum_squared_deviations;
  if (is({first, shift, {Code::multiply}, {Code::scale_and_add, 2}, last})) return normalize;
  constexpr Form centre{Code::subtract_words, 1}, convert{Code::to_float}, affine{Code::scale_and_add, 2};
  if (is({first, centre, convert, affine, last})) return dequantize<Code::load, false>;
  if (is({first, centre, convert, affine, {Code::gelu}, last})) return dequantize<Code::gelu, false>;
  if (is({first, centre, convert, affine, {Code::add, 1}, sum, last})) return dequantize<Code::load, true>;
  return nullptr;
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

ChainRunner compiled_chain(std::span<const ChainOp> chain) { return PLAIT_SIMD_CHOICE(find_compiled)(chain); }

}  // namespace plait::detail::cpu
#endif
