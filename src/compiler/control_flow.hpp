#pragma once

#include "compiler/passes.hpp"

// What the passes do with the operations of `ops/control/bodies.hpp`.
namespace plait::detail {

/// Whether it is an "if" or a "loop".
inline bool is_control_flow(const Node& node) { return node.is(Op::if_) || node.is(Op::loop); }

/// With its open lengths unknown, and no names.
Dims known_part(const Dims& shape);

struct Branches {
  Tensor condition;
  std::vector<std::vector<Tensor>> results;
};

/// Builds branch 0 and then branch 1. If one of them does not fit the plan, the other's results stand in for
/// its own, and the condition fails the runs that would take it.
Branches build_branches(const Tensor& condition, const std::function<std::vector<Tensor>(int)>& build);

/// The gradients of those operands that are `wanted`. The backward pass runs each body again.
std::vector<Tensor> control_flow_gradient(const Backward& node, const std::vector<bool>& wanted);
/// The same for a loop whose shapes change.
std::vector<Tensor> varying_loop_gradient(const Backward& node, const std::vector<bool>& wanted);

/// The same as a "branch" or a "repeat" with lowered bodies, in a graph that lowers what is added to it. Work
/// on weights moves out of the bodies, and so does whatever is the same on every trip of a loop.
Tensors lower_control_flow(const Call& call, const std::vector<bool>& is_weight);

/// The programs of a "branch" or a "repeat". A loop's program has no outputs: it overwrites its inputs.
std::vector<std::shared_ptr<const OpenProgram>> schedule_bodies(const Node& node, const Target& target);

}  // namespace plait::detail
