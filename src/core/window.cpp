#include "core/window.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/text.hpp"

namespace plait::detail {

Window Window::dense(const Shape& shape) {
  element_count(shape);  // Refuses lengths whose strides would overflow.
  Strides strides(shape.size());
  int64_t stride = 1;
  for (auto axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return {shape, std::move(strides)};
}

bool is_row_major(const Shape& shape, const Strides& strides) {
  if (contains(shape, 0)) return true;
  int64_t expected = 1;
  for (auto axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

bool Window::is_injective() const {
  if (contains(shape, 0)) return true;
  const Ints order = memory_order();
  int64_t reach = 0;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (shape[*axis] == 1) continue;
    if (std::abs(strides[*axis]) <= reach) return false;
    reach += std::abs(strides[*axis]) * (shape[*axis] - 1);
  }
  return true;
}

std::pair<int64_t, int64_t> Window::bounds() const {
  int64_t low = offset;
  int64_t high = offset;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    int64_t reach = 0;
    int64_t& end = strides[axis] < 0 ? low : high;
    if (__builtin_mul_overflow(strides[axis], shape[axis] - 1, &reach) ||
        __builtin_add_overflow(end, reach, &end)) {
      fail("strides {} are too large for shape {}", strides, shape);
    }
  }
  return {low, high};
}

void Window::check_within(int64_t count) const {
  if (strides.size() != shape.size()) fail("shape {} needs {} strides, got {}", shape, shape.size(), strides);
  if (size() == 0) return;
  if (const auto [low, high] = bounds(); low < 0 || high >= count) {
    fail("the window {} reaches elements {} to {}, but there are only {}", *this, low, high, count);
  }
}

Window Window::sliced(int axis, const SliceRange& range) const {
  Window result = *this;
  result.offset += range.start * strides[axis];
  result.shape[axis] = range.count;
  // A step that is never taken may be of any size.
  if (range.count > 1) result.strides[axis] *= range.step;
  return result;
}

Window Window::broadcast(const Shape& target) const {
  Window result{target, Strides(target.size()), offset};
  const std::size_t added = target.size() - shape.size();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) result.strides[added + axis] = strides[axis];
  }
  return result;
}

Window Window::coalesced() const {
  Window result{{}, {}, offset};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (!result.shape.empty() && result.strides.back() == strides[axis] * shape[axis]) {
      result.shape.back() *= shape[axis];
      result.strides.back() = strides[axis];
    } else {
      result.shape.push_back(shape[axis]);
      result.strides.push_back(strides[axis]);
    }
  }
  return result;
}

Ints Window::memory_order() const {
  Ints order = sequence(0, std::ssize(shape));
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return std::abs(strides[axis]); });
  return order;
}

int64_t Window::position(int64_t index) const {
  int64_t result = offset;
  for (auto axis = shape.size(); axis-- > 1;) {
    result += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return shape.empty() ? result : result + index * strides[0];
}

// A position in `inner` is a number whose digits are its indices. Strides express the composition when
// walking `outer` never carries from one digit to the next.
std::optional<Window> compose(const Window& outer, const Window& inner) {
  if (outer.size() == 0) return Window::dense(outer.shape);
  const Window digits = inner.coalesced();
  const Strides weights = Window::dense(digits.shape).strides;
  Window result{outer.shape, Strides(outer.shape.size()), digits.offset};
  for (std::size_t place = 0; place < weights.size(); ++place) {
    const auto digit = [&](int64_t position) {
      return place == 0 ? position / weights[place] : position / weights[place] % digits.shape[place];
    };
    int64_t low = digit(outer.offset);
    int64_t high = low;
    result.offset += low * digits.strides[place];
    for (std::size_t axis = 0; axis < outer.shape.size(); ++axis) {
      if (outer.shape[axis] == 1) continue;
      const int64_t step = digit(outer.strides[axis]);
      (step < 0 ? low : high) += step * (outer.shape[axis] - 1);
      result.strides[axis] += step * digits.strides[place];
    }
    if (low < 0 || high >= digits.shape[place]) return std::nullopt;
  }
  return result;
}

std::optional<AxisSplit> split_to_compose(const Window& outer, const Window& inner) {
  for (const int64_t weight : Window::dense(inner.coalesced().shape).strides) {
    for (int axis = 0; axis < std::ssize(outer.shape); ++axis) {
      const int64_t stride = std::abs(outer.strides[axis]);
      if (stride == 0 || weight % stride != 0) continue;
      const int64_t length = weight / stride;
      if (length > 1 && length < outer.shape[axis] && outer.shape[axis] % length == 0)
        return AxisSplit{axis, length};
    }
  }
  return std::nullopt;
}

std::string to_string(const Window& window) {
  return format("{} with strides {} from {}", window.shape, window.strides, window.offset);
}

}  // namespace plait::detail
