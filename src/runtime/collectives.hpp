#pragma once

#include "runtime/weights.hpp"

namespace plait::detail {

/// Loads a program that holds collectives. The stretches between them are programs of their own, which run
/// while earlier collectives are still under way.
std::unique_ptr<LoadedProgram> load_with_collectives(const Program& program, WeightStore& weights);

}  // namespace plait::detail
