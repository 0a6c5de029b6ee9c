#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "plait/array.hpp"

namespace plait::detail {

/// A whole file, mapped read-only. Copies of the handle, and arrays that lie in it, share the mapping.
class MappedFile {
 public:
  /// Refuses whatever is not a readable regular file, with its path and the reason.
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return bytes_; }
  /// The dense array in `elements`, a part of `bytes()` of exactly its size. It is read-only and keeps the
  /// file mapped, or is a copy if the elements are not aligned.
  Array array(std::string_view elements, const ArrayDescriptor& descriptor) const;
  /// The same even if they are not aligned, for a graph's constant. Most are packed, and then never copied.
  Array weights(std::string_view elements, const ArrayDescriptor& descriptor) const;

 private:
  std::string_view bytes_;
  std::shared_ptr<void> mapping_;
};

}  // namespace plait::detail
