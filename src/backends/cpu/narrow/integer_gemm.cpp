#include "backends/cpu/narrow/integer_gemm.hpp"

#include <array>

#include "backends/cpu/support/machine.hpp"
#include "core/process/made_once.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/narrow/integer_gemm.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/narrow/dot-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr int row_vectors = vector_registers / 8;
constexpr int64_t width = int64_t{row_vectors} * lanes, row_bytes = 4 * width;

enum class Step : std::uint8_t { pairs, byte_pairs, quads, double_quads, native_quads, matrices, bf16_pairs };

/// Sums in 16 bits need registers too, which with 16 of those costs rows.
constexpr int rows_for(Step step) {
  if (step == Step::double_quads) return vector_registers == 16 ? 4 : 5;
  return vector_registers == 16 && step == Step::quads ? 5 : 6;
}

struct IntegerTile {
  int64_t row;
  const std::uint32_t* b;
  std::int32_t* c;
  /// Weights to fetch, a few more at each step.
  const char* next;
  int64_t advance;
};

/// See `Packing`.
HWY_INLINE const std::uint8_t* saturation_of(const IntegerProduct& product, const std::uint32_t* panel) {
  return reinterpret_cast<const std::uint8_t*>(panel + product.steps * width);
}

template <Step step, int rows, int vectors>
HWY_FLATTEN void multiply_words(const IntegerProduct& product, const IntegerTile& tile) {
  WordVector sums[rows * vectors];
  unrolled<rows * vectors>([&](int i) { sums[i] = splat_word(0); });
  const std::byte* a[rows];
  unrolled<rows>([&](int i) {
    a[i] = product.a + product.row_offsets[tile.row + i];
    asm("" : "+r"(a[i]));  // Or GCC would add these up again at each step.
  });
  constexpr int together = step == Step::double_quads ? 2 : 1;
  constexpr bool may_saturate = saturates<false> && (step == Step::quads || step == Step::double_quads);
  const int64_t groups = product.steps / together, advance = together * tile.advance;
  const std::uint8_t* safe_groups = saturation_of(product, tile.b) + 1;
  const char* next = tile.next;
  std::uint32_t apart[together * width];
  // Trained weights have few large neighbours. A group with some takes a turn for each weight of a 16-bit
  // sum.
  for (int64_t group = 0, turn = 0; group < groups;) {
    const std::uint32_t* b = tile.b + group * together * width;
    const int64_t* offset = product.step_offsets + group * together;
    int64_t count = may_saturate ? safe_groups[group] : groups;
    group += count;
    if (HWY_UNLIKELY(count == 0)) {
      unrolled<together * row_vectors>([&](int64_t j) {
        const std::int32_t mask = turn / 2 != j / row_vectors ? 0 : turn % 2 == 0 ? 0x00ff00ff : ~0x00ff00ff;
        store_words(hn::And(load_words(b + j * lanes), splat_word(mask)), apart + j * lanes);
      });
      b = apart;
      count = 1;
      turn = (turn + 1) & (2 * together - 1);
      group += turn == 0 ? 1 : 0;
    }
    for (const int64_t* end = offset + count * together; offset != end;
         offset += together, b += together * width, next += advance) {
      unrolled<(together * row_bytes + 63) / 64>(
          [&](int64_t line) { __builtin_prefetch(next + 64 * line, 0, rows == 1 ? 3 : 2); });
      if constexpr (step == Step::byte_pairs) {
        unrolled<2>([&](int64_t half) {
          WordVector pairs[vectors];
          unrolled<vectors>([&](int64_t j) { pairs[j] = widened_pairs(b + j * lanes + half * lanes / 2); });
          unrolled<rows>([&](int i) {
            const WordVector x = splat_bytes(a[i] + *offset + 4 * half);
            unrolled<vectors>(
                [&](int j) { sums[i * vectors + j] = add_pairs(sums[i * vectors + j], x, pairs[j]); });
          });
        });
        continue;
      }
      WordVector weights[together * vectors];
      unrolled<together * vectors>(
          [&](int64_t j) { weights[j] = load_words(b + j / vectors * width + j % vectors * lanes); });
      unrolled<rows>([&](int i) {
        const WordVector x = splat_bytes(a[i] + offset[0]), second = splat_bytes(a[i] + offset[together - 1]);
        unrolled<vectors>([&](int j) {
          WordVector& sum = sums[i * vectors + j];
          if constexpr (step == Step::double_quads)
            sum = add_widened(sum, add_short_sums(short_sums(x, weights[j]), second, weights[vectors + j]));
          else if constexpr (step == Step::bf16_pairs)
            sum = add_bf16_pairs(sum, x, weights[j]);
          else
            sum = step == Step::pairs ? add_pairs(sum, x, weights[j])
                                      : add_quads < step == Step::native_quads > (sum, x, weights[j]);
        });
      });
    }
  }
  std::int32_t* c = tile.c;
  const int64_t stride = product.c_stride;
  unrolled<rows * vectors>(
      [&](int64_t i) { store_words(sums[i], c + i / vectors * stride + i % vectors * lanes); });
}

#if HWY_ARCH_ARM_A64
/// `smmla` multiplies two rows by two columns over two steps, at twice the rate of `sdot`.
template <int rows, int vectors>
HWY_FLATTEN void multiply_matrices(const IntegerProduct& product, const IntegerTile& tile) {
  constexpr int pairs = (rows + 1) / 2;
  int32x4_t sums[pairs][2 * vectors] = {};
  const std::int8_t* a[2 * pairs];
  unrolled<2 * pairs>([&](int i) {
    a[i] = reinterpret_cast<const std::int8_t*>(product.a) +
           product.row_offsets[tile.row + std::min(i, rows - 1)];
  });
  for (int64_t k = 0; k < product.steps; k += 2) {
    unrolled<2>([&](int64_t i) { __builtin_prefetch(tile.next + (k + i) * tile.advance, 0, 2); });
    const int64_t offset = product.step_offsets[k];
    int8x16_t x[pairs];
    unrolled<pairs>(
        [&](int64_t i) { x[i] = vcombine_s8(vld1_s8(a[2 * i] + offset), vld1_s8(a[2 * i + 1] + offset)); });
    unrolled<2 * vectors>([&](int64_t j) {
      const std::uint32_t* b = tile.b + k * width + j / 2 * lanes;
      const uint32x4_t first = vld1q_u32(b), second = vld1q_u32(b + width);
      const uint32x4_t columns = j % 2 == 0 ? vzip1q_u32(first, second) : vzip2q_u32(first, second);
      unrolled<pairs>([&](int i) {
        asm(".arch armv8.2-a+dotprod+i8mm\n smmla %0.4s, %1.16b, %2.16b"
            : "+w"(sums[i][j])
            : "w"(x[i]), "w"(columns));
      });
    });
  }
  unrolled<rows * 2 * vectors>([&](int64_t n) {
    const int64_t i = n / (2 * vectors), j = n % (2 * vectors);
    vst1_s32(tile.c + i * product.c_stride + 2 * j,
             i % 2 == 0 ? vget_low_s32(sums[i / 2][j]) : vget_high_s32(sums[i / 2][j]));
  });
}
#endif

template <Step step, int rows, int vectors>
constexpr auto tile_function() {
#if HWY_ARCH_ARM_A64
  if constexpr (step == Step::matrices)
    return rows == 1 ? multiply_words<Step::native_quads, rows, vectors> : multiply_matrices<rows, vectors>;
  else
#endif
    return multiply_words<step, rows, vectors>;
}

/// Takes every strip of `a` past one panel, and fetches the next meanwhile.
template <Step step>
HWY_INLINE void multiply_panel(const IntegerProduct& product, const std::uint32_t* panel, int64_t column) {
  static constexpr auto tiles = []<std::size_t... i>(std::index_sequence<i...>) {
    return std::array{tile_function<step, i / row_vectors + 1, i % row_vectors + 1>()...};
  }(std::make_index_sequence<std::size_t{rows_for(step)} * row_vectors>());
  const int64_t strips = ceil_div(product.rows, rows_for(step)), height = product.rows / strips,
                taller = product.rows % strips, advance = ceil_div(row_bytes, strips);
  const int64_t vectors = ceil_div(std::min(width, product.columns - column), lanes);
  // One strip is bound by memory, and fetches only as far ahead as covers its latency.
  const char* next = reinterpret_cast<const char*>(panel) +
                     (strips == 1 ? prefetch_distance * 2 : product.steps * row_bytes);
  for (int64_t strip = 0, row = 0; strip < strips; ++strip, next += advance * product.steps) {
    const int64_t rows = height + (strip < taller ? 1 : 0);
    tiles.at((rows - 1) * row_vectors + vectors - 1)(
        product, {row, panel, product.c + row * product.c_stride + column, next, advance});
    row += rows;
  }
}

template <Step step>
void multiply_integers(const IntegerProduct& product) {
  const std::uint32_t* panel = product.b;
  for (int64_t column = 0; column < product.columns; column += width, panel += product.panel_words) {
    if constexpr (step == Step::quads && saturates<false>) {
      // This is read first, but lies at the panel's end.
      __builtin_prefetch(saturation_of(product, panel + product.panel_words));
      if (*saturation_of(product, panel) == 2) {
        multiply_panel<Step::double_quads>(product, panel, column);
        continue;
      }
    }
    multiply_panel<step>(product, panel, column);
  }
}

}  // namespace

IntegerGemm make_integer_gemm() {
  constexpr DType input = is_first_signed ? i8 : u8;
#if HWY_ARCH_ARM_A64
  if (dot_instruction() == DotInstruction::matrices)
    return {input, 8, 6, 12, multiply_integers<Step::matrices>};
#endif
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (has_fast_bf16())
    return {input,
            4,
            6,
            8,
            multiply_integers<Step::native_quads>,
            nullptr,
            nullptr,
            multiply_integers<Step::bf16_pairs>};
#endif
  if constexpr (may_have_dot) {
    if (dot_instruction() != DotInstruction::none)
      return {input, 4, 6, 8, multiply_integers<Step::native_quads>};
  }
  IntegerGemm plain = {input, 4, rows_for(Step::quads), 4, multiply_integers<Step::quads>};
  if constexpr (has_x86_vectors) {
    plain.multiply_byte_pairs = multiply_integers<Step::byte_pairs>;
    plain.multiply_shorts = multiply_integers<Step::pairs>;
  }
  return plain;
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

const IntegerGemm& integer_gemm() {
  return made_once([] { return PLAIT_SIMD_CHOICE(make_integer_gemm)(); });
}

}  // namespace plait::detail::cpu
#endif
