#pragma once

#include <vector>

#include "plait/tensor.hpp"

// Sliding windows. A list of lengths has one entry for each sliding axis, or a single entry for them all.
namespace plait {

/// `explicit_padding` uses the amounts given and `valid` none. The other two give `ceil(length / stride)`
/// outputs, with an odd element of padding going after the input (`same_upper`) or before it (`same_lower`).
enum class PaddingStyle : std::uint8_t { explicit_padding, valid, same_upper, same_lower };

struct ConvolutionOptions {
  /// One number an output channel.
  Tensor bias = {};
  std::vector<std::int64_t> strides = {1};
  std::vector<std::int64_t> dilations = {1};
  /// Zeros before each axis, and after it too unless `padding_end` is given.
  std::vector<std::int64_t> padding = {0};
  std::vector<std::int64_t> padding_end = {};
  PaddingStyle padding_style = PaddingStyle::explicit_padding;
  std::int64_t groups = 1;
  /// By default the input's tag, else NCHW.
  std::optional<Layout> layout = {};
};

/// Cross-correlates `x` with `weight`, `[O, I/groups, ...]`, over one, two or three spatial axes.
Tensor convolution(const Tensor& x, const Tensor& weight, const ConvolutionOptions& options = {}, Site = {});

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

struct PatchOptions {
  std::vector<std::int64_t> strides = {1};
  std::vector<std::int64_t> dilations = {1};
  std::vector<std::int64_t> padding = {0};
  std::vector<std::int64_t> padding_end = {};
  PaddingStyle padding_style = PaddingStyle::explicit_padding;
};

/// `[N,C,spatial...]` as `[N, C * taps, windows]`: a column for each place of the kernel. PyTorch's `unfold`.
Tensor im2col(const Tensor& x, const std::vector<std::int64_t>& kernel, const PatchOptions& options = {},
              Site = {});
/// Adds such columns back into zeros with the given spatial lengths. PyTorch's `fold`.
Tensor col2im(const Tensor& columns, const ShapeOperand& lengths, const std::vector<std::int64_t>& kernel,
              const PatchOptions& options = {}, Site = {});

struct StencilOptions {
  std::vector<std::int64_t> strides = {1};
  std::vector<std::int64_t> dilations = {1};
  std::vector<std::int64_t> padding = {0};
  std::vector<std::int64_t> padding_end = {};
  PaddingStyle padding_style = PaddingStyle::explicit_padding;
  Reduction reduction = Reduction::sum;
  /// What lies outside `x`. See `Tensor::pad`.
  PadMode pad_mode = PadMode::zero;
  double pad_value = 0;
};

/// Slides `weights` over as many of the last axes of `x` as it has, and reduces the products in each window.
Tensor stencil(const Tensor& x, const Tensor& weights, const StencilOptions& options = {}, Site = {});

}  // namespace plait
