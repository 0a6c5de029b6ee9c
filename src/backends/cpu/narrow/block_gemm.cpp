#include "backends/cpu/narrow/block_gemm.hpp"

#include "backends/cpu/support/machine.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/narrow/block_gemm.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/narrow/dot-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {
namespace {

using Word = std::uint32_t;

constexpr int vectors = vector_registers / 8, chunk_vectors = chunk_depth / lanes;
constexpr int64_t width = int64_t{vectors} * lanes;

/// A level is masked where it lies in its half of the word, which saves a shift and leaves it this many times
/// too large.
template <WeightFormat format>
constexpr float excess(int64_t j) {
  constexpr FormatTraits traits = traits_of(format);
  return traits.has_scales ? static_cast<float>(1 << j * traits.bits % 16) : 1;
}

/// The `j`-th weight of each of a vector of words, times its `excess`. Not for `f16`.
template <WeightFormat format>
HWY_INLINE Vector weights_in(WordVector words, int j) {
  if constexpr (!traits_of(format).has_scales) {
    return from_bits(j == 0 ? hn::ShiftLeft<16>(words) : hn::And(words, splat_word(-0x10000)));
  } else {
    constexpr int bits = traits_of(format).bits;
    const WordVector half = j * bits < 16 ? words : hn::ShiftRight<16>(words);
    return hn::ConvertTo(Floats(), hn::And(half, splat_word(((1 << bits) - 1) << j * bits % 16)));
  }
}

template <WeightFormat format>
HWY_INLINE Vector weights_at(const Word* from, int j) {
  if constexpr (format == WeightFormat::f16)
    return load_widened(reinterpret_cast<const Float16*>(from) + int64_t{j} * lanes);
  return weights_in<format>(load_words(from), j);
}

HWY_INLINE Vector scales_at(const PanelLayout& layout, const Word* header, int64_t column) {
  return layout.has_half_scales ? load_widened(reinterpret_cast<const Float16*>(header) + column)
                                : from_bits(load_words(header + column));
}

HWY_INLINE Vector zero_points_at(const PanelLayout& layout, const Word* header, int64_t column) {
  return layout.zero_point ? splat(static_cast<float>(*layout.zero_point))
                           : from_bits(load_words(header + layout.scale_words + column));
}

HWY_INLINE float sum_of(const Vector* chunk) {
  Vector sum = chunk[0];
  unrolled<chunk_vectors - 1>([&](int i) { sum = sum + chunk[i + 1]; });
  return hn::GetLane(hn::SumOfLanes(Floats(), sum));
}

/// Activations as they are. Each product with a level is taken as it comes, and the zero point's share of a
/// whole chunk is subtracted at its end.
template <WeightFormat format>
struct PlainRows {
  static constexpr int per_word = traits_of(format).per_word();
  static constexpr float level_shift = 0;

  struct Chunk {
    float values[chunk_depth];
    float sum;
  };

  HWY_INLINE static void prepare(const Vector* x, Chunk& chunk) {
    static constexpr auto factors = [] {
      std::array<float, chunk_depth> all = {};
      for (int64_t i = 0; i < chunk_depth; ++i) all[i] = 1 / excess<format>(i % per_word);
      return all;
    }();
    unrolled<chunk_vectors>(
        [&](int64_t i) { store(x[i] * load(&factors[i * lanes]), chunk.values + i * lanes); });
    chunk.sum = sum_of(x);
  }

  /// Sums a chunk for each row and vector. With few of those, two sums each hide the latency.
  template <int rows>
  HWY_INLINE static void multiply(const Chunk* const* a, const Word* b, int64_t steps, Vector* results) {
    constexpr int count = rows * vectors, ways = count <= 4 ? 2 : 1;
    Vector sums[ways * count];
    unrolled<ways * count>([&](int i) { sums[i] = splat(0); });
    for (int64_t k = 0; k < steps; ++k, b += width) {
      fetch_ahead(b);
      unrolled<per_word>([&](int j) {
        Vector weights[vectors];
        unrolled<vectors>([&](int64_t v) { weights[v] = weights_at<format>(b + v * lanes, j); });
        unrolled<count>([&](int i) {
          Vector& sum = sums[j % ways * count + i];
          sum = hn::MulAdd(splat(a[i / vectors]->values[k * per_word + j]), weights[i % vectors], sum);
        });
      });
    }
    unrolled<count>(
        [&](int i) { results[i] = ways == 2 ? sums[i] + sums[(ways - 1) * count + i] : sums[i]; });
  }

  HWY_INLINE static void fetch_ahead(const Word* row) {
    unrolled<(width + 15) / 16>([&](int64_t line) {
      prefetch(reinterpret_cast<const float*>(row) + prefetch_distance / 2 + 16 * line);
    });
  }
};

/// Activations rounded to 8 bits, with a scale for each chunk.
template <WeightFormat format, bool is_native>
struct RoundedRows {
  static constexpr int high_bits = traits_of(format).high_bits;
  static constexpr bool has_nibbles = traits_of(format).bits == 4;
  static constexpr bool has_short_sums = saturates<is_native> && format == WeightFormat::levels4;
  /// Unsigned bytes would saturate, or are not what the processor multiplies.
  static constexpr bool has_signed_levels = !has_nibbles && (saturates<is_native> || is_first_signed);
  static constexpr float level_shift = has_signed_levels ? 128 : 0;

  struct Chunk {
    /// For nibbles, those at even depths and then the others, as a word's low and high halves of bytes are.
    std::int8_t levels[chunk_depth];
    float scale, sum;
  };

  HWY_INLINE static void prepare(const Vector* x, Chunk& chunk) {
    WordVector magnitudes = splat_word(0);  // Their bits are in their order, with NaN above all.
    unrolled<chunk_vectors>([&](int i) { magnitudes = hn::Max(magnitudes, bits_of(hn::Abs(x[i]))); });
    const Vector largest = from_bits(hn::MaxOfLanes(Words(), magnitudes));
    const Vector scale = greater_or_second(splat(0x1p-120F), largest * splat(1.0F / 127)),
                 inverse = splat(1) / scale;
    Vector levels[chunk_vectors];
    unrolled<chunk_vectors>([&](int64_t i) {
      const int64_t pair = 2 * i % chunk_vectors;
      const Vector in_order = !has_nibbles            ? x[i]
                              : 2 * i < chunk_vectors ? alternate_lanes<false>(x[pair], x[pair + 1])
                                                      : alternate_lanes<true>(x[pair], x[pair + 1]);
      const WordVector whole = hn::NearestInt(in_order * inverse);
      store_narrowed(from_bits(whole), chunk.levels + i * lanes);
      levels[i] = hn::ConvertTo(Floats(), whole);
    });
    chunk.scale = hn::GetLane(scale);
    chunk.sum = sum_of(levels) * chunk.scale;
  }

  HWY_INLINE static WordVector add(WordVector sum, WordVector weights, WordVector x) {
    if constexpr (has_short_sums)
      return add_short_sums(sum, weights, x);
    else if constexpr (saturates<is_native> && !has_nibbles)
      return add_pairs(sum, signed_short_sums(weights, x), splat_word(0x10001));
    else
      return add_quads<is_native>(sum, weights, x);
  }

  template <int rows>
  HWY_INLINE static void multiply(const Chunk* const* a, const Word* b, int64_t steps, Vector* results) {
    WordVector sums[rows * vectors];
    unrolled<rows * vectors>([&](int i) { sums[i] = splat_word(0); });
    const Word* const high = b;
    for (int64_t k = 0; 4 * k < steps * high_bits; ++k, b += width) PlainRows<format>::fetch_ahead(b);
    for (int64_t k = 0; k < steps; ++k, b += width) {
      PlainRows<format>::fetch_ahead(b);
      unrolled<has_nibbles ? 2 : 1>([&](int64_t half) {
        WordVector weights[vectors];
        unrolled<vectors>([&](int64_t v) {
          const WordVector words = load_words(b + v * lanes);
          weights[v] = has_nibbles
                           ? hn::And(half == 0 ? words : hn::ShiftRight<4>(words), splat_word(0x0f0f0f0f))
                       : has_signed_levels ? hn::Xor(words, splat_word(~0x7f7f7f7f))
                                           : words;
          if constexpr (high_bits != 0) {
            const int64_t bit = (2 * k + half) * high_bits;
            const WordVector own =
                hn::ShiftRightSame(load_words(high + bit / 8 * width + v * lanes), bit % 8);
            weights[v] =
                hn::OrAnd(weights[v], hn::ShiftLeft<4>(own), splat_word(0x10101010 * (2 * high_bits - 1)));
          }
        });
        unrolled<rows>([&](int i) {
          const WordVector x = splat_bytes(a[i]->levels + half * chunk_depth / 2 + 4 * k);
          unrolled<vectors>(
              [&](int v) { sums[i * vectors + v] = add(sums[i * vectors + v], weights[v], x); });
        });
      });
    }
    unrolled<rows * vectors>([&](int i) {
      if (has_short_sums) sums[i] = add_pairs(splat_word(0), sums[i], splat_word(0x10001));
      results[i] = hn::ConvertTo(Floats(), sums[i]) * splat(a[i / vectors]->scale);
    });
  }
};

template <class Rows>
HWY_FLATTEN void prepare_row(const PanelLayout& layout, const float* row, std::byte* to) {
  auto* chunk = reinterpret_cast<typename Rows::Chunk*>(to);
  for (int64_t start = 0; start < layout.depth; start += layout.block_size) {
    const int64_t end = std::min(start + layout.block_size, layout.depth);
    for (int64_t k = start; k < start + layout.chunks_in_block * chunk_depth; k += chunk_depth) {
      Vector x[chunk_vectors];
      unrolled<chunk_vectors>([&](int64_t i) {
        const int64_t at = k + i * lanes;
        x[i] = k + chunk_depth <= end ? load(row + at)
               : at < end             ? Partial(end - at).load(row + at)
                                      : splat(0);
      });
      Rows::prepare(x, *chunk++);
    }
  }
}

template <WeightFormat format, class Rows, int rows>
HWY_FLATTEN void multiply_strip(const PanelLayout& layout, const std::byte* prepared, const Word* b, float* c,
                                int64_t c_stride) {
  const int64_t steps = layout.rows_in_chunk, chunks = layout.chunks_in_block;
  const typename Rows::Chunk* a[rows];
  unrolled<rows>([&](int64_t i) {
    a[i] = reinterpret_cast<const typename Rows::Chunk*>(prepared) + i * layout.blocks * chunks;
  });
  Vector totals[rows * vectors];
  unrolled<rows * vectors>([&](int i) { totals[i] = splat(0); });
  for (int64_t block = 0; block < layout.blocks; ++block) {
    const Word* header = b;
    for (int64_t at = 0; at < layout.header_words; at += width) PlainRows<format>::fetch_ahead(b + at);
    b += layout.header_words;
    for (int64_t chunk = 0; chunk < chunks; ++chunk, b += (layout.high_rows_in_chunk + steps) * width) {
      Vector sums[rows * vectors];
      Rows::template multiply<rows>(a, b, steps, sums);
      if constexpr (traits_of(format).has_scales) {
        unrolled<vectors>([&](int64_t v) {
          const Vector scales = scales_at(layout, header, v * lanes),
                       zero = zero_points_at(layout, header, v * lanes) - splat(Rows::level_shift);
          unrolled<rows>([&](int64_t row) {
            const int64_t i = row * vectors + v;
            totals[i] = hn::MulAdd(hn::NegMulAdd(zero, splat(a[row]->sum), sums[i]), scales, totals[i]);
          });
        });
      } else {
        unrolled<rows * vectors>([&](int i) { totals[i] = totals[i] + sums[i]; });
      }
      unrolled<rows>([&](int i) { ++a[i]; });
    }
  }
  unrolled<rows * vectors>(
      [&](int64_t i) { store(totals[i], c + i / vectors * c_stride + i % vectors * lanes); });
}

template <WeightFormat format, class Rows>
void multiply_prepared(const PanelLayout& layout, const PreparedProduct& product) {
  static constexpr auto strips = []<int... i>(std::integer_sequence<int, i...>) {
    return std::array{multiply_strip<format, Rows, i + 1>...};
  }(std::make_integer_sequence<int, block_strip_rows>());
  const int64_t row_bytes = layout.blocks * layout.chunks_in_block * int64_t{sizeof(typename Rows::Chunk)};
  for (int64_t column = 0; column < product.columns; column += width) {
    for (int64_t row = 0; row < product.rows; row += block_strip_rows) {
      strips[std::min<int64_t>(product.rows - row, block_strip_rows) - 1](
          layout, product.a + row * row_bytes, product.b + column * layout.panel_rows,
          product.c + row * product.c_stride + column, product.c_stride);
    }
  }
}

template <WeightFormat format>
HWY_FLATTEN void decode_panel(const PanelLayout& shared_layout, const Word* panel, int64_t first,
                              int64_t count, float* to) {
  const PanelLayout layout = shared_layout;  // Or each store would have it read again.
  constexpr FormatTraits traits = traits_of(format);
  constexpr int per_word = traits.per_word(), half = per_word / 2;
  if constexpr (!traits.has_scales) {
    // Whole rows of words need no care, and are read in order.
    for (; first % 2 == 0 && count >= 2; first += 2, count -= 2, to += 2 * width) {
      const Word* words = panel + first / 2 * width;
      unrolled<2 * vectors>([&](int64_t i) {
        store(weights_at<format>(words + i % vectors * lanes, i / vectors), to + i * lanes);
      });
    }
    if (count == 0) return;
  }
  const int64_t size = layout.block_size;
  for (int64_t block = first / size; block * size < first + count; ++block) {
    // Depths count from the block's start.
    const int64_t start = block * size, low = std::max<int64_t>(first - start, 0),
                  high = std::min(first + count - start, size);
    for (int64_t column = 0; column < width; column += lanes) {
      const Word* header = panel + block * layout.block_words();
      Vector scales[half], shift = splat(0);
      if constexpr (traits.has_scales) {
        unrolled<half>(
            [&](int j) { scales[j] = scales_at(layout, header, column) * splat(1 / excess<format>(j)); });
        shift = zero_points_at(layout, header, column) * scales[0];
      }
      int64_t k = low - low % per_word;
      if (traits.has_scales && traits.high_bits == 0 && k == low) {
        const Word* words = header + layout.header_words + column + k / per_word * width;
        float* row = to + (start + k - first) * width + column;
        for (; k + per_word <= high; k += per_word, words += width, row += per_word * width) {
          prefetch(reinterpret_cast<const float*>(words) + prefetch_distance / 2);
          const WordVector word = load_words(words);
          unrolled<per_word>([&](int j) {
            store(hn::MulSub(weights_in<format>(word, j), scales[j % half], shift), row + j * width);
          });
        }
      }
      for (; k < high; k += per_word) {
        const int64_t chunk = k / chunk_depth, row = k % chunk_depth / per_word;
        const Word* words = header + layout.header_words + column +
                            ((chunk + 1) * layout.high_rows_in_chunk + k / per_word) * width;
        prefetch(reinterpret_cast<const float*>(words) + prefetch_distance / 2);
        Vector weights[per_word];
        unrolled<per_word>([&](int j) {
          weights[j] = weights_at<format>(words, j);
          if constexpr (traits.high_bits != 0) {
            const int64_t bit = (2 * row + j % 2) * traits.high_bits;
            const WordVector all = load_words(words + (bit / 8 - row - layout.high_rows_in_chunk) * width);
            const WordVector own =
                hn::And(hn::ShiftRightSame(all, j / 2 * 8 + bit % 8), splat_word(2 * traits.high_bits - 1));
            weights[j] = hn::MulAdd(hn::ConvertTo(Floats(), own), splat(16 * excess<format>(j)), weights[j]);
          }
          if constexpr (traits.has_scales) weights[j] = hn::MulSub(weights[j], scales[j % half], shift);
        });
        const auto put = [&](int64_t j) { store(weights[j], to + (start + k + j - first) * width + column); };
        if (HWY_LIKELY(k >= low && k + per_word <= high)) {
          unrolled<per_word>(put);
        } else {
          unrolled<per_word>([&](int64_t j) { k + j >= low&& k + j < high ? put(j) : void(); });
        }
      }
    }
  }
}

template <WeightFormat format, class Rows = PlainRows<format>>
constexpr BlockGemm loops = {sizeof(typename Rows::Chunk), prepare_row<Rows>, multiply_prepared<format, Rows>,
                             decode_panel<format>};

template <WeightFormat format>
BlockGemm loops_for_levels(const Packing& packing) {
  if constexpr (traits_of(format).high_bits == 0) {
    if (!packing.rounds_activations) return loops<format>;
  }
  return dot_instruction() == DotInstruction::none ? loops<format, RoundedRows<format, false>>
                                                   : loops<format, RoundedRows<format, may_have_dot>>;
}

}  // namespace

BlockGemm choose_block_gemm(const Packing& packing) {
  switch (packing.format) {
    case WeightFormat::f16: return loops<WeightFormat::f16>;
    case WeightFormat::bf16: return loops<WeightFormat::bf16>;
    case WeightFormat::levels8: return loops_for_levels<WeightFormat::levels8>(packing);
    case WeightFormat::levels5: return loops_for_levels<WeightFormat::levels5>(packing);
    case WeightFormat::levels6: return loops_for_levels<WeightFormat::levels6>(packing);
    default: return loops_for_levels<WeightFormat::levels4>(packing);
  }
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

BlockGemm block_gemm(const Packing& packing) { return PLAIT_SIMD_CHOICE(choose_block_gemm)(packing); }

}  // namespace plait::detail::cpu
#endif
