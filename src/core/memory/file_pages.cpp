#include "core/memory/file_pages.hpp"

#include <algorithm>

#include "core/arrays.hpp"
#include "core/process/fork.hpp"
#include "core/system/file.hpp"

void plait::Array::release_pages() const { detail::drop_file_pages(*this); }

namespace plait::detail {

void Unmap::operator()(void* start) const { system::unmap(start, bytes); }

void drop_file_pages(const Array& array) {
  const auto& mapping = Access::storage(array).owner;
  const Unmap* whole = std::get_deleter<Unmap>(mapping);
  if (whole == nullptr || !array.is_contiguous()) return;
  // Reading one page brings in those around it, up to this far.
  constexpr std::size_t reach = 64 << 10;
  auto* const start = static_cast<std::byte*>(mapping.get());
  const std::size_t offset = bytes_of(array) - start, first = (std::max(offset, reach) / reach - 1) * reach;
  system::drop_pages(start + first,
                     std::min(offset + array.descriptor().byte_size() + reach, whole->bytes) - first);
}

std::uint32_t scanned_once(const Array& array, Scan scan) {
  Unmap* mapping = std::get_deleter<Unmap>(Access::storage(array).owner);
  if (mapping == nullptr) return scan(array);
  const std::array<std::uintptr_t, 3> key = {reinterpret_cast<std::uintptr_t>(array.data()),
                                             array.descriptor().byte_size(),
                                             reinterpret_cast<std::uintptr_t>(scan)};
  {
    const BriefLock lock(mapping);
    if (const auto known = mapping->scans.find(key); known != mapping->scans.end()) return known->second;
  }
  const std::uint32_t answer = scan(array);
  const BriefLock lock(mapping);
  return mapping->scans[key] = answer;
}

}  // namespace plait::detail
