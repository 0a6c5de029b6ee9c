#pragma once

#include <array>

#include "backends/cpu/support/table.hpp"
#include "backends/shared/epilogue.hpp"

// The inner loops of f32 matrix products. Every sum of `multiply` runs through the depth in order, so its
// bits do not depend on how the product is cut into blocks.
namespace plait::detail::cpu {

/// Rows that one pass over a panel multiplies. With the panel's width it fills the vector registers.
inline constexpr int strip_rows = 6;

/// A matrix anywhere in memory: element `(i, j)` is `data[first[i] + second[j]]`. Tables of offsets let one
/// kernel read transposed matrices and the windows of a convolution in place.
struct OffsetMatrix {
  const float* data;
  const int64_t* first;
  const int64_t* second;
};

/// A strided matrix with the rows and columns of a product's result.
struct MatrixView {
  const float* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  const float* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

/// The commonest epilogues, done while the sums are still in registers: a bias, a residual, and an activation
/// that is made of straight lines.
struct RegisterEpilogue {
  using Activation = LayerEpilogue::Activation;

  /// Added in order. Their column strides are 0 or 1.
  std::array<MatrixView, 2> addends = {};
  std::size_t addend_count = 0;
  Activation activation = Activation::none;
  float low = 0, high = 0, slope = 0, shift = 0;
};

inline constexpr std::size_t most_upcoming = 3;

/// Panels of `f16` or `bf16` weights, each of `panel_rows` rows of words.
struct HalfPanels {
  const std::uint32_t* words = nullptr;
  int64_t panel_rows = 0;
  bool is_bf16 = false;
};

/// `c = a @ b`, or `c += a @ b`.
struct BlockProduct {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  /// By row, then depth.
  OffsetMatrix a;
  /// Panels of `Gemm::panel_width` columns.
  const float* b;
  int64_t b_depth_stride;
  int64_t b_panel_stride;
  float* c;
  int64_t c_stride;
  bool accumulates = false;
  /// These will be needed next, and are fetched while the multipliers are busy.
  std::span<const MatrixView> upcoming = {};
  /// For dense panels that may not be in the cache: the one that is needed after the last of these. Each is
  /// then fetched while the one before it is multiplied.
  const float* next_panel = nullptr;
  /// In place of that: memory to fetch evenly during the whole product.
  std::span<const float> ahead = {};
  const RegisterEpilogue* epilogue = nullptr;
  /// If given, `b` is scratch, which is filled from these. See `Gemm::widens`.
  HalfPanels halves = {};
};

struct Gemm {
  int lanes;
  int panel_width;
  void (*multiply)(const BlockProduct& product);
  /// Copies `source`, by depth and then by `count` columns, to `panels` as `[panel, depth, width]`. The last
  /// panel is padded with zeros to a whole vector. `width` is a multiple of the vector's.
  void (*pack)(const OffsetMatrix& source, int64_t depth, int64_t count, int64_t width, float* panels);

  /// For a single vector of columns, where `multiply` would need a load for each multiplication. Each lane
  /// takes every fourth term of a sum, so `a` must lie in runs of four along the depth. Null where vectors
  /// are too short to gain.
  void (*multiply_in_fours)(const BlockProduct& product);
  /// Arranges the `b` of `product` for that, in `depth` vectors.
  void (*pack_in_fours)(const BlockProduct& product, float* packed);

  bool takes_halves = false;
  /// Whether `product` may have `halves`.
  bool widens(const BlockProduct& product) const {
    return takes_halves && product.rows > 2 * int64_t{strip_rows} + 1 && product.depth % 4 == 0 &&
           product.columns % panel_width == 0;
  }
};

const Gemm& gemm();

}  // namespace plait::detail::cpu
