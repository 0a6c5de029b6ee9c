#pragma once

#include <optional>

#include "plait/tensor.hpp"

// Operations whose results have a length that depends on the data. That length is unknown in the graph, and a
// run plans what follows once it has counted. Positions and counts are `i64`.
namespace plait {

/// `[count, rank]`: the coordinates of the elements that are not zero, in row-major order.
Tensor non_zero(const Tensor& x, Site = {});

/// The slices of `axis` where `condition`, a list of `bool`, holds. It may be shorter than the axis.
Tensor compress(const Tensor& x, const Tensor& condition, std::int64_t axis = 0, Site = {});

struct UniqueOptions {
  /// Compares whole slices of this axis. By default, the elements of the flattened tensor.
  std::optional<std::int64_t> axis = {};
  /// False keeps the order in which the values first appear.
  bool sorted = true;
};

struct UniqueResult {
  Tensor values = {};
  /// Where each value first appears.
  Tensor indices = {};
  /// For each element or slice of the input, the position of its value.
  Tensor inverse = {};
  /// How often each value appears.
  Tensor counts = {};
};

/// The distinct values of `x`. Each NaN is distinct.
UniqueResult unique(const Tensor& x, const UniqueOptions& options = {}, Site = {});
/// One value for each run of equal neighbours. `axis` is as for `unique`.
UniqueResult unique_consecutive(const Tensor& x, std::optional<std::int64_t> axis = {}, Site = {});

/// How four numbers give a box: two opposite corners, or the centre and then the two sides.
enum class BoxFormat : std::uint8_t { corners, center_size };

/// Each operand is a number, or a tensor of one element that may change from run to run.
struct SuppressionOptions {
  /// A box is dropped when its intersection over union with a better one that was kept is above this.
  Operand iou_threshold = 0.5;
  /// Only boxes that score above it count.
  std::optional<Operand> score_threshold = {};
  /// The most boxes that are kept for each image and class.
  std::optional<Operand> max_count = {};
  /// An integer for each box. Boxes with different labels do not suppress each other.
  Tensor labels = {};
  BoxFormat box_format = BoxFormat::corners;
};

/// Greedy non-maximum suppression. For `boxes [N,4]` and `scores [N]` it gives the positions of the kept
/// boxes, best first. For `boxes [B,N,4]` and `scores [B,C,N]` it gives `[count,3]`: image, class and box.
Tensor non_maximum_suppression(const Tensor& boxes, const Tensor& scores,
                               const SuppressionOptions& options = {}, Site = {});

}  // namespace plait
