#pragma once

#include "plait/tensor.hpp"

namespace plait {

/// Along each axis. `linear` over two axes is bilinear.
enum class Interpolation : std::uint8_t { nearest, linear, cubic };

/// Where output `i` lies in the input, when an axis goes from length `n` to `m` by `scale`. As in ONNX.
enum class ResizeCoordinates : std::uint8_t {
  half_pixel,            ///< `(i + 0.5) / scale - 0.5`
  half_pixel_symmetric,  ///< The same, centred where `n * scale` was rounded.
  pytorch_half_pixel,    ///< The same as `half_pixel`, but 0 when `m` is 1.
  align_corners,         ///< `i * (n - 1) / (m - 1)`
  asymmetric,            ///< `i / scale`
};

/// Which element `Interpolation::nearest` takes. The `round` ones differ only halfway between two.
enum class NearestRounding : std::uint8_t {
  round_prefer_floor,
  round_prefer_ceil,
  floor,
  ceil,
  round_to_even,
  round_to_odd
};

struct ResizeOptions {
  Interpolation interpolation = Interpolation::linear;
  ResizeCoordinates coordinates = ResizeCoordinates::half_pixel;
  NearestRounding rounding = NearestRounding::round_prefer_ceil;
  /// Widens the filter by as much as an axis shrinks.
  bool antialias = false;
  /// Gives no weight to positions outside the input, instead of repeating its edge.
  bool exclude_outside = false;
  double cubic_coefficient = -0.75;
  /// By default the spatial axes of `layout`.
  std::vector<std::int64_t> axes = {};
  /// By default the input's tag, else NCHW.
  std::optional<Layout> layout = {};
};

/// `x` with new `lengths`, one for each resized axis. Only floating point is interpolated.
Tensor resize(const Tensor& x, const ShapeOperand& lengths, const ResizeOptions& options = {}, Site = {});
/// The same with lengths of `floor(length * scale)`. There is a scale for each resized axis, or one for them
/// all.
Tensor resize_by(const Tensor& x, const std::vector<double>& scales, const ResizeOptions& options = {},
                 Site = {});

struct SampleOptions {
  /// `nearest` rounds halves to the even position.
  Interpolation interpolation = Interpolation::linear;
  /// What lies outside `x`. See `Tensor::pad`.
  PadMode pad_mode = PadMode::zero;
  double pad_value = 0;
  /// Whether coordinates run from -1 to 1. Otherwise they count elements from 0.
  bool normalized = true;
  /// Whether -1 and 1 are the centres of the outermost elements, instead of their outer edges.
  bool align_corners = false;
};

/// Interpolates `x`, `[N,C,spatial...]` with one to three spatial axes, at the points of `grid`,
/// `[N,points...,rank]`, giving `[N,C,points...]`. A point lists the last axis first, `(x, y)`, as in
/// PyTorch's `grid_sample`.
Tensor sample_grid(const Tensor& x, const Tensor& grid, const SampleOptions& options = {}, Site = {});

}  // namespace plait
