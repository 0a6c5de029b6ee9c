#pragma once

#include "plait/ops/convolution.hpp"

namespace plait {

/// Those of the convolution that this one transposes. Padding is therefore cut off the output, and the two
/// `same` styles give `length * stride` outputs.
struct ConvolutionTransposeOptions {
  /// One number an output channel.
  Tensor bias = {};
  std::vector<std::int64_t> strides = {1};
  std::vector<std::int64_t> dilations = {1};
  std::vector<std::int64_t> padding = {0};
  std::vector<std::int64_t> padding_end = {};
  PaddingStyle padding_style = PaddingStyle::explicit_padding;
  std::int64_t groups = 1;
  /// By default the input's tag, else NCHW.
  std::optional<Layout> layout = {};
  /// Further outputs at the end of each axis.
  std::vector<std::int64_t> output_padding = {0};
  /// The spatial lengths of the result. The padding then follows from them, split as for `same_lower` unless
  /// the style is `same_upper`.
  std::vector<std::int64_t> output_lengths = {};
};

/// The gradient of `convolution` for its input, over one, two or three spatial axes. `weight` is
/// `[I, O/groups, ...]`. An axis has `(length - 1) * stride + (kernel - 1) * dilation + 1` outputs before
/// padding.
Tensor convolution_transpose(const Tensor& x, const Tensor& weight,
                             const ConvolutionTransposeOptions& options = {}, Site = {});

}  // namespace plait
