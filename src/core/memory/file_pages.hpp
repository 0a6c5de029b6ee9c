#pragma once

#include <array>
#include <cstddef>
#include <map>

#include "plait/array.hpp"

namespace plait::detail {

using Scan = std::uint32_t (*)(const Array&);

/// The deleter of a read-only mapping of a file.
struct Unmap {
  std::size_t bytes;
  /// By first element, size and function. Under a `BriefLock`.
  std::map<std::array<std::uintptr_t, 3>, std::uint32_t> scans = {};

  void operator()(void* start) const;
};

/// If a dense array lies in such a mapping, takes its pages out of the process. They come back when read.
void drop_file_pages(const Array& array);

/// `scan(array)`. For an array in such a mapping the answer is kept, so that a later plan does not bring the
/// pages back.
std::uint32_t scanned_once(const Array& array, Scan scan);

}  // namespace plait::detail
