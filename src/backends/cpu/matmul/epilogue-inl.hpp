// The epilogue that kernels apply in registers, compiled once for each instruction set.
#if defined(PLAIT_EPILOGUE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_EPILOGUE_INL
#undef PLAIT_EPILOGUE_INL
#else
#define PLAIT_EPILOGUE_INL
#endif

#include "backends/cpu/matmul/gemm.hpp"
#include "backends/cpu/support/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// Ends a tile of sums that starts at `row` and `column`. `read(from, j)` loads the `j`-th vector of a row.
template <int vectors, int rows = 1, class Read>
HWY_INLINE void apply_epilogue(const RegisterEpilogue& epilogue, Vector* sums, int64_t row, int64_t column,
                               const Read& read, int64_t row_step = 1) {
  constexpr int count = rows * vectors;
  unrolled<std::tuple_size_v<decltype(epilogue.addends)>>([&](std::size_t k) {
    if (k >= epilogue.addend_count) return;
    const float* addend = epilogue.addends[k].at(row, column);
    const int64_t stride = row_step * epilogue.addends[k].row_stride;
    if (epilogue.addends[k].column_stride == 0) {
      unrolled<count>([&](int i) { sums[i] = sums[i] + splat(addend[i / vectors * stride]); });
    } else if (rows > 1 && stride == 0) {
      unrolled<vectors>([&](int j) {
        const Vector bias = read(addend, j);
        unrolled<rows>([&](int i) { sums[i * vectors + j] = sums[i * vectors + j] + bias; });
      });
    } else {
      unrolled<count>([&](int i) { sums[i] = sums[i] + read(addend + i / vectors * stride, i % vectors); });
    }
  });
  using Activation = RegisterEpilogue::Activation;
  const auto clamped = [&](Vector x) {
    return lesser_or_second(splat(epilogue.high), greater_or_second(splat(epilogue.low), x));
  };
  if (epilogue.activation == Activation::relu) {
    unrolled<count>([&](int j) { sums[j] = hn::IfThenZeroElse(hn::Le(sums[j], splat(0)), sums[j]); });
  } else if (epilogue.activation == Activation::clamp) {
    unrolled<count>([&](int j) { sums[j] = clamped(sums[j]); });
  } else if (epilogue.activation == Activation::gate) {
    unrolled<count>([&](int j) {
      sums[j] = sums[j] * clamped(hn::MulAdd(sums[j], splat(epilogue.slope), splat(epilogue.shift)));
    });
  }
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
