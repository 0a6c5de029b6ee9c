#pragma once

#include "backends/vulkan/spirv/module.hpp"

namespace plait::detail::vulkan {

/// Cooperative matrices of the device's shape, which a subgroup holds and multiplies as one. They come from
/// and go to shared memory, where their lines are `pitch` vectors apart.
class Matrices {
 public:
  struct Factor {
    Id id;
  };
  /// A variable of `f32`.
  struct Sum {
    Id pointer;
  };

  Matrices(Module& module, DType dtype, SharedVectors memory);

  /// This thread's, as an `i32`.
  Value subgroup() const { return subgroup_; }

  /// A line is a row.
  Factor left(Value first, int64_t pitch) const;
  Factor right(Value first, int64_t pitch, bool lines_are_columns) const;
  Sum zero() const;
  void add_product(Sum sum, Factor a, Factor b) const;
  void store(Sum sum, Value first, int64_t pitch) const;

 private:
  Factor load(Id type, Value first, int64_t pitch, bool lines_are_columns) const;

  Module& module_;
  SharedVectors memory_;
  Value subgroup_;
  Id left_, right_, sum_;
};

}  // namespace plait::detail::vulkan
