#include "backends/cpu/support/table.hpp"

#include "core/memory/device_driver.hpp"
#include "core/process/made_once.hpp"

namespace plait::detail::cpu {

void* allocate_table(std::size_t bytes) { return host_driver().allocate(bytes); }

void release_table(void* table, std::size_t bytes) noexcept {
  host_driver().release(static_cast<std::byte*>(table), bytes);
}

Offsets offsets_of(const Window& window) {
  Offsets offsets(window.size());
  if (offsets.empty()) return offsets;
  // Each axis, from the last, repeats what the later ones have filled.
  int64_t filled = 1;
  for (auto axis = window.shape.size(); axis-- > 0;) {
    const int64_t count = window.shape[axis], stride = window.strides[axis];
    for (int64_t i = 1; i < count; ++i) {
      for (int64_t j = 0; j < filled; ++j) offsets[i * filled + j] = offsets[j] + i * stride;
    }
    filled *= count;
  }
  return offsets;
}

Offsets multiples(int64_t count, int64_t step) {
  Offsets offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * step;
  return offsets;
}

OffsetRuns::OffsetRuns(const Window& window, int64_t longest) : is_whole_(window.shape.size() != 1) {
  const Ints& in_order = made_once([] { return sequence(0, 1024); });
  if (!is_whole_) step_ = window.strides[0];
  if (step_ == 1 && longest <= std::ssize(in_order)) {
    in_order_ = in_order.data();
  } else {
    own_ = is_whole_ ? offsets_of(window) : multiples(longest, step_);
  }
}

}  // namespace plait::detail::cpu
