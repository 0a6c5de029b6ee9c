#pragma once

#include <array>

#include "backends/cpu/support/task.hpp"
#include "ir/operation.hpp"

// Convolutions and poolings that a matrix product over channels serves badly. Each becomes a contraction with
// a `form` of the back end's own, which pads as it reads.
namespace plait::detail::cpu {

/// A window that slides over the height and width of images.
struct Stencil {
  enum class Method : std::uint8_t {
    /// Images are NCHW and weights `[O, C/G, KH, KW]`. The space is `[N, O, OH * OW]`.
    planar,
    /// One channel a group. Images are NHWC and weights `[KH * KW, C]`. The space is `[1, N * OH * OW, C]`.
    channels_last,
    /// One channel a group, with the images and the space of `planar` and the weights of `channels_last`.
    transposed,
    /// 3x3 and one group, with the images and the space of `channels_last`. See `winograd_weights`.
    winograd,
    /// Three taps wide, with the images and the space of `channels_last`. Each group has whole vectors of
    /// outputs, and the weights are `[O / lanes, KH, C/G, 3, lanes]`.
    grouped,
  };
  /// Without `weighted` the second operand means nothing. A kernel takes the last once it has seen no NaN.
  enum class Fold : std::uint8_t { weighted, sum, maximum, maximum_of_numbers };
  using Pair = std::array<int64_t, 2>;
  /// The windows along a row that a kernel slides together. With a row of seven weights and a pixel they fit
  /// 16 registers.
  static constexpr int slid = 7;

  Method method = Method::planar;
  Fold fold = Fold::weighted;
  int64_t images = 1, groups = 1, group_inputs = 1, group_outputs = 1;
  Pair input = {}, output = {}, kernel = {}, strides = {}, dilations = {}, before = {};
  /// The side of the square of outputs that Winograd's method makes at once: 2 or 4.
  int64_t tile = 0;
  /// `channels_last` can read images of bytes or of 16-bit floats. Bytes are dequantised by two more rows of
  /// the weights: zero points, and then scales. Their maximum is given as it is.
  DType source = f32;

  int64_t taps() const { return kernel[0] * kernel[1]; }
  int64_t span(int axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }
  bool is_nchw() const { return method == Method::planar || method == Method::transposed; }
  /// The better of the two methods for NCHW images with one channel a group.
  Method nchw_method() const;
  Shape space() const;
  /// Whether the planar method's padded copy of a few rows is of a sensible size.
  bool fits_scratch() const;
  /// Whether the input rows under one row of windows are worth widening into scratch.
  bool rows_fit_cache() const;
  /// Whether the planar method gives each column of the kernel a copy of the input, so that its sums lie
  /// densely.
  bool copies_columns() const {
    return kernel[1] <= 8 && group_outputs >= std::max<int64_t>(12, group_inputs * kernel[1]) &&
           group_inputs * taps() <= 160;
  }
  int64_t padded_width() const {
    return std::max(before[1] + input[1], (output[1] - 1) * strides[1] + span(1));
  }
  /// The fewest output rows that are worth the input rows which they share with their neighbours.
  int64_t least_band() const { return 4 * ((span(0) - 1) / strides[0]) + 1; }

  static Stencil of(const Attributes& attributes);
};

/// For `Target::rewrite`: a faster form of a convolution, its gradient or a pooling, if there is
/// one.
std::optional<Tensors> rewrite_sliding(const Call& call, const std::function<bool(const Tensor&)>& is_weight);

/// Of Winograd's weights and rows of sums. Wider ones would leave most sets of the cache unused.
int64_t winograd_panel_width(int64_t outputs);
/// Weights `[O, C, 3, 3]` for tiles of that side, as `[panel, (tile + 2)^2 + 9, C, panel width]`:
/// transformed, and then as they are.
Tensor winograd_weights(const Tensor& weight, int64_t tile);

/// An "integer_convolution" on the integer kernels, unless it has groups.
std::optional<Tensor> convolve_bytes(const Call& call, bool has_fixed_weights);

/// Padded `i8` images, NHWC with whole vectors of 16-bit channels, by `i8 [O, C, 9]`, as `i32` NHWC.
Tensor convolve_by_integer_winograd(const Tensor& padded, const Tensor& weights, const Lengths& output,
                                    int64_t tile);
/// With more input channels, its results times 4 or 64 might not fit 32 bits.
constexpr int64_t most_integer_winograd_inputs(int64_t tile) {
  return ((int64_t{1} << 31) - 1) / (tile == 2 ? 4 : 64) / (int64_t{9} * 128 * 128);
}
std::unique_ptr<Task> make_integer_winograd_task(const ContractionStep& step, int threads);

/// `step` gives the operands and the epilogue.
std::unique_ptr<Task> make_stencil_task(const Stencil& stencil, const ContractionStep& step, int threads);
// What that chooses from.
std::unique_ptr<Task> make_planar_task(const Stencil& stencil, const ContractionStep& step, int threads);
std::unique_ptr<Task> make_transposed_task(const Stencil& stencil, const ContractionStep& step, int threads);
std::unique_ptr<Task> make_channels_task(const Stencil& stencil, const ContractionStep& step, int threads);
std::unique_ptr<Task> make_grouped_task(const Stencil& stencil, const ContractionStep& step, int threads);
std::unique_ptr<Task> make_winograd_task(const Stencil& stencil, const ContractionStep& step, int threads);
/// For a "max_pool" over two axes whose indices nothing reads; else null.
std::unique_ptr<Task> make_plain_pool_task(const CallStep& step, int threads);

}  // namespace plait::detail::cpu
