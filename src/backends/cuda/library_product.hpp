#pragma once

#include <array>

#include "backends/cuda/steps.hpp"

namespace plait::detail::cuda {

/// Whether cuBLASLt can take these factors, and is expected to beat the generated kernel and its epilogue.
bool suits_library(const ContractionStep& step);
/// Whether, beyond that, the epilogue only stores a matrix that cuBLASLt can write.
bool is_library_product(const ContractionStep& step);
int64_t library_workspace_bytes(const ContractionStep& step);

/// A matrix product by cuBLASLt, with its algorithm chosen by the library's heuristic, never by timing.
class LibraryProduct {
 public:
  /// `step` must pass `is_library_product`.
  LibraryProduct(const Gpu& gpu, const ContractionStep& step, int scratch, bool allow_tf32);

  /// Whether the library has an algorithm for it.
  bool is_supported() const { return is_supported_; }
  /// The two factors, the result and the workspace.
  std::span<const Word> words() const { return words_; }
  void start(const Addresses& addresses, Handle stream) const;

 private:
  Handle library_;
  DType dtype_;
  int64_t workspace_bytes_;
  std::array<Word, 4> words_;
  Owned operation_;
  std::vector<Owned> layouts_;
  MatmulChoice choice_ = {};
  bool is_supported_ = false;
};

}  // namespace plait::detail::cuda
