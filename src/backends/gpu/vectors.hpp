#pragma once

#include "backends/gpu/launch.hpp"

// A GPU's thread reaches the memory's rate only by moving aligned vectors. These say where it can.
namespace plait::detail::gpu {

inline constexpr int64_t vector_bytes = 16, half_lanes = vector_bytes / 2;
inline int64_t lanes_of(DType dtype) { return vector_bytes / bytes_in(dtype); }

inline bool touches_memory(const Instruction& instruction) {
  using enum Instruction::Kind;
  return instruction.kind == load || instruction.kind == gather || instruction.kind == store;
}

/// Whether `lanes` elements of an access are one aligned vector, wherever along the axis a tile starts.
bool is_packed(const KernelAccess& access, int64_t lanes, int64_t axis = -1);
/// How many neighbours along `lane_axis` one thread should take, if their number allows it.
int64_t preferred_lanes(const Kernel& kernel);
/// The axis that runs along memory. Where it is a kept one, each lane is a row of its own.
inline int64_t lane_axis(const Kernel& kernel) {
  return (kernel.columns_are_contiguous ? kernel.kept_rank() : std::ssize(kernel.shape)) - 1;
}

/// Whether its lines are runs of aligned vectors.
bool runs_along_depth(const ContractionStep::Factor& factor, int64_t lanes);
bool has_vector_rows(const Tensor& x);
Tensor with_vector_rows(const Tensor& x);
/// For `Target::rewrite`: lays out the weights of a "contract" with their depth along memory, in whole
/// vectors.
std::optional<Tensors> with_depth_major_weights(const Call& call,
                                                const std::function<bool(const Tensor&)>& is_weight);

}  // namespace plait::detail::gpu
