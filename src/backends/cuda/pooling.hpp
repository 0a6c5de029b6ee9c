#pragma once

#include "ir/operation.hpp"

namespace plait::detail::cuda {

/// For `Target::rewrite`: passes a pooling's local indices to its gradient as bytes, where they fit.
std::optional<Tensors> with_narrow_pool_indices(const Call& call);

}  // namespace plait::detail::cuda
