#pragma once

#include "core/numbers.hpp"

namespace plait::detail::vulkan {

/// What a device's shaders may use beyond what Plait requires of all.
struct Abilities {
  int64_t shared_bytes = 16 << 10;
  /// Whether it converts to `f16` by rounding to even, and keeps the subnormal numbers.
  bool rounds_f16 = false;
  /// The product of `f16` matrices that a subgroup adds to `f32` sums, if there is one.
  struct Matrix {
    int rows = 0, columns = 0, depth = 0;
    bool operator==(const Matrix&) const = default;
  } matrix;
  bool has_bf16_matrices = false;
  int subgroup_threads = 0;

  bool has_matrices(DType dtype) const {
    return dtype == f16 ? matrix.rows > 0 : dtype == bf16 && has_bf16_matrices;
  }
};

}  // namespace plait::detail::vulkan
