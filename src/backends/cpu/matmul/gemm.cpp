#include "backends/cpu/matmul/gemm.hpp"

#include <algorithm>
#include <array>

#include "backends/cpu/support/machine.hpp"
#include "core/numbers.hpp"
#include "core/process/made_once.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/matmul/gemm.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/matmul/epilogue-inl.hpp"
#include "backends/cpu/support/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// 6 x 4 sums, a row of the panel and one broadcast take 29 of 32 registers; 6 x 2 take 15 of 16.
constexpr int panel_vectors = vector_registers / 8;
constexpr int64_t panel_width = int64_t{panel_vectors} * lanes;

/// Where a tile is in the result, and memory to fetch during it. Asking for that all at once would stall the
/// multipliers.
struct Tile {
  int64_t row, column;
  /// A stream that moves on at each step of the depth.
  const float* next;
  int64_t step;
  /// Rows as wide as the tile, one of which is fetched every `gap` steps.
  std::span<const float* const> fetched;
  int64_t gap;
};

/// For the first `columns` of a single row, which are stored already.
HWY_FLATTEN void end_row(const BlockProduct& product, int64_t columns) {
  for (int64_t column = 0; column < columns && product.epilogue != nullptr; column += lanes) {
    const Partial partial(columns - column);
    Vector sum = partial.load(product.c + column);
    apply_epilogue<1>(*product.epilogue, &sum, 0, column,
                      [&](const float* from, int64_t) { return partial.load(from); });
    partial.store(sum, product.c + column);
  }
}

/// A ragged tile ends within its last vector.
template <int rows, int vectors, bool is_ragged>
HWY_FLATTEN void multiply_tile(const BlockProduct& product, const Tile& tile, const float* b) {
  const Partial last((product.columns - 1) % lanes + 1);
  const auto read = [&](const float* row, int64_t j) {
    return is_ragged && j == vectors - 1 ? last.load(row + j * lanes) : load(row + j * lanes);
  };
  Vector sums[rows][vectors];
  const float* a[rows];
  const auto result_row = [&](int i) { return product.c + (tile.row + i) * product.c_stride + tile.column; };
  unrolled<rows>([&](int i) {
    a[i] = product.a.data + product.a.first[tile.row + i];
    asm("" : "+r"(a[i]));  // Or GCC would add these up again at each step of the depth.
    unrolled<vectors>(
        [&](int64_t j) { sums[i][j] = product.accumulates ? read(result_row(i), j) : splat(0); });
  });
  const int64_t b_stride = product.b_depth_stride;
  const float* next = tile.next;
  const int64_t step = tile.step, *offset = product.a.second, *end = offset + product.depth;
  for (auto fetched = tile.fetched.begin(); offset != end;) {
    const int64_t* pause = end;
    if (fetched != tile.fetched.end()) {
      unrolled<(vectors * lanes + 15) / 16>([&](int64_t line) { prefetch(*fetched + 16 * line); });
      ++fetched;
      pause = std::min(offset + tile.gap, end);
    }
    do {
      __builtin_prefetch(next, 0, 2);
      next += step;
      Vector row[vectors];
      unrolled<vectors>([&](int64_t j) { row[j] = read(b, j); });
      unrolled<rows>([&](int i) {
        const Vector factor = splat(a[i][*offset]);
        unrolled<vectors>([&](int j) { sums[i][j] = hn::MulAdd(factor, row[j], sums[i][j]); });
      });
      b += b_stride;
    } while (++offset != pause);
  }
  asm volatile("" ::: "memory");  // What follows would otherwise wait in registers that the loop needs.
  const RegisterEpilogue* epilogue = product.epilogue;
  float* c = result_row(0);
  const int64_t c_stride = product.c_stride;
  unrolled<rows>([&](int i) {
    Vector row[vectors];
    unrolled<vectors>([&](int j) { row[j] = sums[i][j]; });
    if (epilogue != nullptr) apply_epilogue<vectors>(*epilogue, row, tile.row + i, tile.column, read);
    unrolled<vectors>([&](int64_t j) {
      float* to = c + i * c_stride + j * lanes;
      is_ragged&& j == vectors - 1 ? last.store(row[j], to) : store(row[j], to);
    });
  });
}

template <std::size_t... index>
constexpr auto tile_table(std::index_sequence<index...>) {
  return std::array{multiply_tile<index / panel_vectors % strip_rows + 1, index % panel_vectors + 1,
                                  (index >= strip_rows * panel_vectors)>...};
}

/// For one row and a wide `b` that lies as it came: reads eight of its rows at a time from end to end, which
/// is how memory gives them fastest.
HWY_FLATTEN void multiply_along_rows(const BlockProduct& product) {
  const int64_t stride = product.b_depth_stride, columns = product.columns, whole = columns - columns % lanes;
  float* c = product.c;
  if (!product.accumulates) std::fill_n(c, columns, 0.0F);
  const auto add_rows = [&]<int count>(int64_t first, std::integral_constant<int, count>) {
    const float* b = product.b + first * stride;
    Vector factors[count];
    unrolled<count>(
        [&](int k) { factors[k] = splat(product.a.data[product.a.first[0] + product.a.second[first + k]]); });
    const auto summed = [&](int64_t column, const auto& read) {
      Vector sum = read(c + column);
      unrolled<count>([&](int k) { sum = hn::MulAdd(factors[k], read(b + k * stride + column), sum); });
      return sum;
    };
    for (int64_t column = 0; column < whole; column += lanes)
      store(summed(column, [](const float* at) { return load(at); }), c + column);
    const Partial rest(columns - whole);
    rest.store(summed(whole, [&](const float* at) { return rest.load(at); }), c + whole);
  };
  int64_t k = 0;
  for (; k + 8 <= product.depth; k += 8) add_rows(k, std::integral_constant<int, 8>());
  for (; k < product.depth; ++k) add_rows(k, std::integral_constant<int, 1>());
  end_row(product, columns);
}

/// For one row and dense panels, where all that counts is how fast the caches give them. Two panels at a time
/// are two streams, and twice the sums in flight. Gives the number of columns that it has done.
HWY_FLATTEN int64_t multiply_panel_pairs(const BlockProduct& product) {
  const bool is_far = product.depth * product.columns * int64_t{sizeof(float)} > l2_bytes() / 2;
  const float* a = product.a.data + product.a.first[0];
  const int64_t apart = product.b_panel_stride, pairs = product.columns / (2 * panel_width);
  const auto place = [](int64_t j, int64_t stride) {
    return j / panel_vectors * stride + j % panel_vectors * lanes;
  };
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float* b = product.b + 2 * pair * apart;
    float* c = product.c + 2 * pair * panel_width;
    Vector sums[2 * panel_vectors];
    unrolled<2 * panel_vectors>(
        [&](int64_t j) { sums[j] = product.accumulates ? load(c + j * lanes) : splat(0); });
    for (const int64_t offset : std::span(product.a.second, product.depth)) {
      const Vector factor = splat(a[offset]);
      unrolled<2 * panel_vectors>(
          [&](int j) { sums[j] = hn::MulAdd(factor, load(b + place(j, apart)), sums[j]); });
      if (is_far)
        unrolled<2 * panel_vectors>([&](int j) { prefetch(b + place(j, apart) + 4 * panel_width); });
      b += panel_width;
    }
    unrolled<2 * panel_vectors>([&](int64_t j) { store(sums[j], c + j * lanes); });
  }
  end_row(product, 2 * pairs * panel_width);
  return 2 * pairs * panel_width;
}

/// With 16 registers a step of the depth is so short that its offset, its fetch and its loop are a fifth of
/// the instructions, and in a shallow product a tile's start and end cost more than its sums.
constexpr bool has_lean_strips = HWY_TARGET == HWY_AVX2;

/// The `j`-th vector of step `k` in a panel of 16-bit weights. See `WeightFormat`.
template <class Half>
HWY_INLINE Vector widened_weights(const std::uint32_t* words, int64_t k, int64_t j) {
  words += k / 2 * panel_width + j * lanes;
  if (std::is_same_v<Half, Float16>)
    return load_widened(reinterpret_cast<const Float16*>(words) + k % 2 * lanes);
  const WordVector pairs = load_words(words);
  return from_bits(hn::ShiftLeft<16>(k % 2 == 0 ? pairs : hn::ShiftRight<16>(pairs)));
}

/// `count` strips past one whole dense panel, four steps at a time. Gives the row that it got to. Given a
/// 16-bit type it fills the panel as it goes, for which the multipliers leave time.
template <int rows, class Source = float>
HWY_NOINLINE HWY_FLATTEN int64_t multiply_lean_strips(const BlockProduct& product, const Tile& tile,
                                                      int64_t count, const float* panel) {
  const int64_t column = tile.column, step = 4 * tile.step, stop = tile.row + count * rows;
  const float* next = tile.next;
  for (int64_t row = tile.row; row < stop; row += rows) {
    for (const MatrixView& matrix : product.upcoming) {
      const float* first = product.epilogue == nullptr               ? matrix.at(row, column)
                           : column + panel_width >= product.columns ? matrix.at(row + product.rows, 0)
                                                                     : matrix.at(row, column + panel_width);
      unrolled<rows>([&](int i) { prefetch(first + i * matrix.row_stride); });
    }
    Vector sums[rows * panel_vectors];
    const auto each_result = [&](const auto& visit) {
      const int64_t stride = product.c_stride;
      float* c = product.c + row * stride + column;
      unrolled<rows * panel_vectors>(
          [&](int64_t i) { visit(sums[i], c + i / panel_vectors * stride + i % panel_vectors * lanes); });
    };
    unrolled<rows * panel_vectors>([&](int i) { sums[i] = splat(0); });
    if (product.accumulates) each_result([](Vector& sum, const float* c) { sum = load(c); });
    const float* a[rows];
    unrolled<rows>([&](int i) {
      a[i] = product.a.data + product.a.first[row + i];
      asm("" : "+r"(a[i]));
    });
    const float* b = panel;
    constexpr bool widens = !std::is_same_v<Source, float>;
    const std::uint32_t* words = widens ? product.halves.words + column * product.halves.panel_rows : nullptr;
    const int64_t *offset = product.a.second, *end = offset + product.depth,
                  *fours_end = end - product.depth % 4;
    const auto take_step = [&](int64_t k) {
      Vector weights[panel_vectors];
      unrolled<panel_vectors>([&](int64_t j) {
        const float* place = b + k * panel_width + j * lanes;
        weights[j] = widens ? widened_weights<Source>(words, k, j) : load(place);
        if (widens) store(weights[j], const_cast<float*>(place));
      });
      unrolled<rows>([&](int i) {
        const Vector factor = splat(a[i][offset[k]]);
        unrolled<panel_vectors>([&](int j) { add_product(sums[i * panel_vectors + j], factor, weights[j]); });
      });
    };
    for (; offset != fours_end; offset += 4, b += 4 * panel_width, next += step) {
      __builtin_prefetch(next, 0, 2);
      unrolled<4>(take_step);
      if (widens) words += 2 * panel_width;
    }
    for (; !widens && offset != end; ++offset, b += panel_width) take_step(0);
    asm volatile("" ::: "memory");
    if (product.epilogue != nullptr)
      apply_epilogue<panel_vectors, rows>(
          *product.epilogue, sums, row, column,
          [](const float* from, int64_t j) { return load(from + j * lanes); });
    each_result([](Vector sum, float* c) { store(sum, c); });
  }
  return stop;
}

void multiply_lean_panel(const BlockProduct& product, Tile tile, const float* panel) {
  if constexpr (has_lean_strips) {
    int64_t strips = ceil_div(product.rows, strip_rows);
    const auto take = [&](auto multiply_strips, int64_t count) {
      tile.row = multiply_strips(product, tile, count, panel);
      tile.next += count * tile.step * product.depth;
      strips -= count;
    };
    if (product.halves.words != nullptr)
      take(product.halves.is_bf16 ? multiply_lean_strips<6, BFloat16> : multiply_lean_strips<6, Float16>, 1);
    static constexpr std::array by_height = {multiply_lean_strips<4>, multiply_lean_strips<5>,
                                             multiply_lean_strips<6>};
    const int64_t height = (product.rows - tile.row) / strips, taller = (product.rows - tile.row) % strips;
    if (taller != 0) take(by_height.at(height - 3), taller);
    take(by_height.at(height - 4), strips);
  }
}

/// How far the stream of fetches moves on at each step of a tile's depth.
int64_t fetched_each_step(const BlockProduct& product, int64_t strips) {
  if (!product.ahead.empty())
    return ceil_div(std::ssize(product.ahead),
                    strips * product.depth * ceil_div(product.columns, panel_width));
  if (product.next_panel == nullptr || strips == 1) return 0;
  return std::min<int64_t>(ceil_div(product.b_depth_stride, strips), 32);
}

/// Takes every strip of `a` past one panel of `b` before the next, which leaves time to fetch that one.
void multiply(const BlockProduct& product) {
  static constexpr auto tiles =
      tile_table(std::make_index_sequence<std::size_t{2} * strip_rows * panel_vectors>());
  const bool lies_as_it_came = product.b_panel_stride == panel_width;
  if (product.rows == 1 && lies_as_it_came && product.columns >= 256) return multiply_along_rows(product);
  // Strips are of one height, give or take a row, since a very short one cannot keep the multipliers busy.
  const int64_t strips = ceil_div(product.rows, strip_rows);
  const int64_t height = strips == 1 ? product.rows : product.rows / strips,
                taller = product.rows - height * strips;
  const int64_t share = fetched_each_step(product, strips);
  const int64_t gap = product.upcoming.empty()
                          ? 0
                          : std::max<int64_t>(product.depth / (std::ssize(product.upcoming) * strip_rows), 1);
  const int64_t done =
      product.rows == 1 && product.b_depth_stride == panel_width ? multiply_panel_pairs(product) : 0;
  for (int64_t column = done, columns = 0; column < product.columns; column += columns) {
    const int64_t left = product.columns - column;
    // Where there are no panels to keep to, five vectors are three and two. One alone waits for its sums.
    const bool is_evened = panel_vectors == 4 && lies_as_it_came && ceil_div(left, lanes) == 5;
    columns = is_evened ? 3 * int64_t{lanes} : std::min(left, panel_width);
    const int64_t first_tile =
        (columns % lanes != 0 ? strip_rows * panel_vectors : 0) + ceil_div(columns, lanes) - 1;
    const float* panel =
        product.b + (lies_as_it_came ? column : column / panel_width * product.b_panel_stride);
    const float* next = share == 0 ? panel
                        : !product.ahead.empty()
                            ? product.ahead.data() + column / panel_width * strips * share * product.depth
                        : columns < left ? panel + product.b_panel_stride
                                         : product.next_panel;
    if constexpr (has_lean_strips) {
      if (columns == panel_width && product.b_depth_stride == panel_width && height >= 4 &&
          (4 * share <= panel_width || product.halves.words != nullptr)) {
        multiply_lean_panel(product, {0, column, next, share}, panel);
        continue;
      }
    }
    for (int64_t strip = 0, row = 0; strip < strips; ++strip) {
      const int64_t rows = height + (strip < taller ? 1 : 0);
      // An epilogue leaves no time to fetch for its own tile, so each tile fetches for the next.
      const auto [y, x] = product.epilogue == nullptr ? std::pair(row, column)
                          : strip + 1 < strips        ? std::pair(row + rows, column)
                          : columns < left            ? std::pair(int64_t{0}, column + columns)
                                                      : std::pair(row + rows, int64_t{0});
      std::array<const float*, most_upcoming * strip_rows> fetched;
      std::size_t count = 0;
      for (const MatrixView& matrix : product.upcoming) {
        for (int64_t i = y; i < y + rows; ++i) fetched[count++] = matrix.at(i, x);
      }
      tiles[first_tile + (rows - 1) * panel_vectors](
          product, {row, column, next + strip * share * product.depth, share, {fetched.data(), count}, gap},
          panel);
      row += rows;
    }
  }
}

HWY_INLINE bool are_neighbours(const int64_t* offsets, int64_t count) {
  bool all = true;
  for (int64_t i = 1; i < count; ++i) all &= offsets[i] == offsets[0] + i;
  return all;
}

/// Turns `lanes` columns, each of `lanes` neighbouring elements of the depth, into rows.
HWY_INLINE void transpose_square(const float* source, const int64_t* column_offsets, int64_t columns,
                                 float* to, int64_t stride) {
  Vector rows[lanes];
  unrolled<lanes>([&](int i) { rows[i] = i < columns ? load(source + column_offsets[i]) : splat(0); });
  transpose(rows);
  unrolled<lanes>([&](int i) { store(rows[i], to + i * stride); });
}

HWY_FLATTEN void pack(const OffsetMatrix& source, int64_t depth, int64_t count, int64_t width,
                      float* panels) {
  if (are_neighbours(source.second, count)) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* from = source.data + source.first[k] + source.second[0];
      for (int64_t first = 0; first < count; first += width) {
        float* to = panels + first * depth + k * width - first;
        for (int64_t column = first; column < std::min(count, first + width); column += lanes) {
          store(column + lanes <= count ? load(from + column) : Partial(count - column).load(from + column),
                to + column);
        }
      }
    }
    return;
  }
  const int64_t squared = are_neighbours(source.first, depth) ? depth - depth % lanes : 0;
  for (int64_t column = 0; column < count; column += lanes) {
    const int64_t* offsets = source.second + column;
    const int64_t columns = std::min<int64_t>(lanes, count - column);
    float* to = panels + column / width * width * depth + column % width;
    int64_t k = 0;
    if (are_neighbours(offsets, columns)) {
      for (const Partial partial(columns); k < depth; ++k)
        store(partial.load(source.data + source.first[k] + offsets[0]), to + k * width);
    }
    for (; k < squared; k += lanes)
      transpose_square(source.data + source.first[k], offsets, columns, to + k * width, width);
    for (; k < depth; ++k) {
      store(splat(0), to + k * width);
      for (int64_t i = 0; i < columns; ++i) to[k * width + i] = source.data[source.first[k] + offsets[i]];
    }
  }
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
HWY_FLATTEN void pack_in_fours(const BlockProduct& product, float* packed) {
  const Partial columns(product.columns);
  for (int64_t k = 0; k < product.depth; k += 4) {
    Vector four[4];
    unrolled<4>([&](int i) { four[i] = columns.load(product.b + (k + i) * product.b_depth_stride); });
    transpose_blocks(four);
    unrolled<4>([&](int i) { store(four[i], packed + (k + i) * lanes); });
  }
}

template <int rows>
HWY_FLATTEN void multiply_strip_in_fours(const BlockProduct& product, int64_t row) {
  Vector sums[rows][4];
  const float* a[rows];
  unrolled<rows>([&](int i) {
    a[i] = product.a.data + product.a.first[row + i];
    asm("" : "+r"(a[i]));
    unrolled<4>([&](int j) { sums[i][j] = splat(0); });
  });
  const float* b = product.b;
  const int64_t *offset = product.a.second, *end = offset + product.depth;
  do {
    Vector four[4];
    unrolled<4>([&](int64_t j) { four[j] = load(b + j * lanes); });
    unrolled<rows>([&](int i) {
      const Vector factors = hn::LoadDup128(Floats(), a[i] + *offset);
      unrolled<4>([&](int j) { sums[i][j] = hn::MulAdd(factors, four[j], sums[i][j]); });
    });
    b += int64_t{4} * lanes;
  } while ((offset += 4) != end);
  asm volatile("" ::: "memory");
  const Partial columns(product.columns);
  const auto read = [&](const float* from, int64_t) { return columns.load(from); };
  unrolled<rows>([&](int i) {
    Vector parts[4];
    unrolled<4>([&](int j) { parts[j] = sums[i][j]; });
    transpose_blocks(parts);
    float* c = product.c + (row + i) * product.c_stride;
    Vector sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    if (product.accumulates) sum = sum + columns.load(c);
    if (product.epilogue != nullptr) apply_epilogue<1>(*product.epilogue, &sum, row + i, 0, read);
    columns.store(sum, c);
  });
}

void multiply_in_fours(const BlockProduct& product) {
  static constexpr std::array strips = {multiply_strip_in_fours<1>, multiply_strip_in_fours<2>,
                                        multiply_strip_in_fours<3>, multiply_strip_in_fours<4>,
                                        multiply_strip_in_fours<5>, multiply_strip_in_fours<6>};
  for (int64_t row = 0; row < product.rows; row += strip_rows) {
    const int64_t rows = std::min<int64_t>(strip_rows, product.rows - row);
    for (const MatrixView& matrix : product.upcoming)
      unrolled<strip_rows>([&](int i) { prefetch(matrix.at(row + i, 0)); });
    strips[rows - 1](product, row);
  }
}

Gemm make_gemm() { return {lanes, panel_width, multiply, pack, multiply_in_fours, pack_in_fours}; }
#else
Gemm make_gemm() { return {lanes, panel_width, multiply, pack, nullptr, nullptr, has_lean_strips}; }
#endif

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

const Gemm& gemm() {
  return made_once([] { return PLAIT_SIMD_CHOICE(make_gemm)(); });
}

}  // namespace plait::detail::cpu
#endif
