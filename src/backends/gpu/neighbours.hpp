#pragma once

#include "backends/gpu/launch.hpp"
#include "compiler/program/open_program.hpp"

// For the products that take on a `prologue` and `followers`.
namespace plait::detail::gpu {

/// Nothing if it depends on a length.
std::optional<ContractionStep> as_fixed(const OpenContraction& step);

/// A follower's instructions.
struct Follower {
  Follower(const Kernel& kernel, const ContractionStep& step);

  /// The loads of its own result and then of any partner, and all the rest.
  std::vector<int> given, rest;
  /// Where its own results are among the product's.
  Window own;
};

}  // namespace plait::detail::gpu
