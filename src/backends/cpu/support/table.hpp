#pragma once

#include <vector>

#include "core/window.hpp"

// What tasks work out once and keep. It can be as long as an operand, so it counts as the CPU's memory.
namespace plait::detail::cpu {

void* allocate_table(std::size_t bytes);
void release_table(void* table, std::size_t bytes) noexcept;

template <class T>
struct TableAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  /// An instance has hundreds of short ones, for which a counted block would cost more than the contents.
  static bool is_short(std::size_t count) {
    return alignof(T) == alignof(int64_t) && count * sizeof(T) < 1024;
  }

  T* allocate(std::size_t count) {
    return is_short(count) ? std::allocator<T>().allocate(count)
                           : static_cast<T*>(allocate_table(count * sizeof(T)));
  }
  void deallocate(T* table, std::size_t count) noexcept {
    is_short(count) ? std::allocator<T>().deallocate(table, count) : release_table(table, count * sizeof(T));
  }
  bool operator==(const TableAllocator&) const = default;
};

template <class T>
using Table = std::vector<T, TableAllocator<T>>;
using Offsets = Table<int64_t>;

/// The offsets of the elements of a window, in row-major order.
Offsets offsets_of(const Window& window);
/// The first `count` multiples of `step`.
Offsets multiples(int64_t count, int64_t step = 1);

/// The same for a kernel that takes at most `longest` of them at a time. Evenly spaced ones then need no
/// table of the whole.
class OffsetRuns {
 public:
  OffsetRuns() = default;
  OffsetRuns(const Window& window, int64_t longest);

  /// Element `first + i` is at `start(first) + from(first)[i]`.
  int64_t start(int64_t first) const { return first * step_; }
  const int64_t* from(int64_t first) const {
    return is_whole_ ? own_.data() + first : own_.empty() ? in_order_ : own_.data();
  }

 private:
  bool is_whole_ = false;
  int64_t step_ = 0;
  Offsets own_;
  const int64_t* in_order_ = nullptr;
};

}  // namespace plait::detail::cpu
