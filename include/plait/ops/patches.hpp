#pragma once

#include "plait/ops/convolution.hpp"

// The elements under a sliding window. The lists in the options are as for `convolution`.
namespace plait {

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
