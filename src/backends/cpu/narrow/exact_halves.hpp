#pragma once

#include "ir/operation.hpp"

namespace plait::detail::cpu {

/// `f32` constants in a 16-bit type, if one holds every value exactly, as when a checkpoint was widened for
/// its export. Otherwise `weights`.
Tensor in_exact_halves(const Tensor& weights);

}  // namespace plait::detail::cpu
