#pragma once

#include <filesystem>
#include <plait/array.hpp>

namespace fashion {

inline constexpr int side = 28;
inline constexpr int classes = 10;

struct Dataset {
  /// `u8[count,28,28]`.
  plait::Array images;
  /// `i64[count]`.
  plait::Array labels;

  std::int64_t size() const { return labels.size(); }
  Dataset to(const plait::Device& device) const { return {images.to(device), labels.to(device)}; }
};

/// Reads the IDX files of `part`, "train" or "t10k", gzipped or not.
Dataset load_dataset(const std::filesystem::path& folder, const std::string& part);

}  // namespace fashion
