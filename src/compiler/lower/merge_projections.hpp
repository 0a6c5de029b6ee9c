#pragma once

#include "compiler/passes.hpp"

namespace plait::detail {

/// Turns products of one tensor with several fixed matrices, such as attention's query, key and value, into
/// slices of one product. `changing` are the variables that are not fixed.
Dataflow merge_projections(const Dataflow& dataflow, const std::unordered_set<const Variable*>& changing,
                           const Target& target);

}  // namespace plait::detail
