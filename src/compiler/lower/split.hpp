#pragma once

#include "compiler/passes.hpp"

// Long sums with few results are cut into parts by shape alone. That fills a device, and keeps the bits the
// same at any thread count.
namespace plait::detail {

/// Reduces parts of a long extent separately, and then their results.
std::optional<Tensors> split_reduction(const Call& call, const Target& target);
/// The variance of 16-bit values in the same parts as their mean, so that one pass finds both.
std::optional<Tensors> split_variance(const Call& call, const Target& target);
/// Turns part of a long depth into a batch axis, and sums over it.
std::optional<Tensors> split_contraction(const Call& call, const Target& target);

}  // namespace plait::detail
