#pragma once

#include <vector>

#include "plait/ops/convolution.hpp"
#include "plait/ops/search.hpp"

// The lists in the options are as for `convolution`.
namespace plait {

/// What a pooling index counts: the winner's row-major position over the innermost 1 to 4 axes, of the source
/// (global) or of the window (local). The axes must include every pooled one. `automatic` is the global mode
/// with the fewest axes that hold the spatial ones: `global_2d` for NCHW, as in PyTorch, `global_3d` for NHWC
/// and CHWN, and `global_4d` for 4D pooling.
enum class IndexMode : std::uint8_t {
  automatic,
  global_1d,
  global_2d,
  global_3d,
  global_4d,
  local_1d,
  local_2d,
  local_3d,
  local_4d
};

struct PoolOptions {
  std::vector<std::int64_t> kernel = {2};
  /// By default the kernel's lengths.
  std::vector<std::int64_t> strides = {};
  std::vector<std::int64_t> dilations = {1};
  /// Before each axis, and after it too unless `padding_end` is given.
  std::vector<std::int64_t> padding = {0};
  std::vector<std::int64_t> padding_end = {};
  PaddingStyle padding_style = PaddingStyle::explicit_padding;
  /// Keeps a last window that overhangs the end, if it starts before the end of the input.
  bool ceil_mode = false;
  /// For 2D pooling. By default the input's tag, else NCHW.
  std::optional<Layout> layout = {};
  IndexMode index_mode = IndexMode::automatic;
  /// `i64` or `i32`.
  DType index_dtype = i64;
  /// Whether an average divides by the padding too.
  bool count_padding = false;
};

/// The largest element of each window. Padding never wins, NaN always does, and ties go to the first element.
Tensor max_pool_2d(const Tensor& x, const PoolOptions& options = {}, Site = {});
/// The same with a window over the last four axes.
Tensor max_pool_4d(const Tensor& x, const PoolOptions& options = {}, Site = {});
ValuesAndIndices max_pool_2d_with_indices(const Tensor& x, const PoolOptions& options = {}, Site = {});
ValuesAndIndices max_pool_4d_with_indices(const Tensor& x, const PoolOptions& options = {}, Site = {});

/// Adds each element of `gradient` at its winner, in zeros shaped as the forward input. An index that is not
/// in its own window fails the run.
Tensor max_pool_2d_gradient(const Tensor& gradient, const Tensor& indices, const ShapeOperand& input_shape,
                            const PoolOptions& options = {}, Site = {});
Tensor max_pool_4d_gradient(const Tensor& gradient, const Tensor& indices, const ShapeOperand& input_shape,
                            const PoolOptions& options = {}, Site = {});

/// The mean of each window.
Tensor average_pool_2d(const Tensor& x, const PoolOptions& options = {}, Site = {});
Tensor average_pool_4d(const Tensor& x, const PoolOptions& options = {}, Site = {});

/// The square root of each window's sum of squares.
Tensor l2_pool_2d(const Tensor& x, const PoolOptions& options = {}, Site = {});
Tensor l2_pool_4d(const Tensor& x, const PoolOptions& options = {}, Site = {});

}  // namespace plait
