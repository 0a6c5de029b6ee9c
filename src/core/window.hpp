#pragma once

#include <optional>
#include <string>
#include <utility>

#include "core/shapes.hpp"

namespace plait::detail {

bool is_row_major(const Shape& shape, const Strides& strides);

/// A strided selection from a row of elements: index `i` lands on `offset + sum(i[k] * strides[k])`.
/// Every reshape, permutation, slice and broadcast is one.
struct Window {
  Shape shape;
  Strides strides;
  int64_t offset = 0;

  /// All of a row-major array.
  static Window dense(const Shape& shape);

  int64_t size() const { return element_count(shape); }
  /// Whether it steps through neighbouring elements in order.
  bool is_contiguous() const { return is_row_major(shape, strides); }
  /// Whether it is all of `count` elements in order, and so at most a reshape.
  bool is_whole(int64_t count) const { return offset == 0 && size() == count && is_contiguous(); }
  /// True only if no two indices land on one element.
  bool is_injective() const;
  /// The lowest and highest position reached. It must not be empty.
  std::pair<int64_t, int64_t> bounds() const;
  /// Refuses a window that leaves `count` elements.
  void check_within(int64_t count) const;

  Window permuted(const Ints& order) const { return {pick(shape, order), pick(strides, order), offset}; }
  Window sliced(int axis, const SliceRange& range) const;
  Window broadcast(const Shape& target) const;
  /// The axes from `first` up to `last`, starting at position 0.
  Window axes(int64_t first, int64_t last) const {
    return {part(shape, first, last), part(strides, first, last)};
  }
  /// The same positions in the same order, with as few axes as possible.
  Window coalesced() const;
  /// The axes from the largest stride to the smallest.
  Ints memory_order() const;
  /// The position of the `index`-th element in row-major order.
  int64_t position(int64_t index) const;

  bool operator==(const Window&) const = default;
};

/// `outer` applied to the row-major contents of `inner`, as one window, if strides can express it.
std::optional<Window> compose(const Window& outer, const Window& inner);

/// Cutting `axis` of a window in two, the faster part having `length`.
struct AxisSplit {
  int axis;
  int64_t length;
};
/// A split of `outer` that removes one reason for `compose` to fail.
std::optional<AxisSplit> split_to_compose(const Window& outer, const Window& inner);

std::string to_string(const Window& window);

}  // namespace plait::detail
