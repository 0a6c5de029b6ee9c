#include "backends/gpu/vectors.hpp"

#include <algorithm>

#include "backends/shared/operands.hpp"

namespace plait::detail::gpu {

bool is_packed(const KernelAccess& access, int64_t lanes, int64_t axis) {
  const auto is_aligned = [&](int64_t distance) { return distance % lanes == 0; };
  const auto own = (axis < 0 ? access.strides.end() : access.strides.begin()) + axis;
  return *own == 1 && is_aligned(access.offset) && std::all_of(access.strides.begin(), own, is_aligned) &&
         std::all_of(own + 1, access.strides.end(), is_aligned);
}

int64_t preferred_lanes(const Kernel& kernel) {
  // What repeats, such as a number for each channel, comes from the cache.
  int64_t widest = 0;
  for (const Instruction& instruction : kernel.instructions) {
    if (!touches_memory(instruction) || instruction.per_row) continue;
    const Strides& strides = kernel.accesses[instruction.access].strides;
    bool repeats = false;
    for (std::size_t axis = 0; instruction.kind == Instruction::Kind::load && axis < strides.size(); ++axis)
      repeats |= strides[axis] == 0 && kernel.shape[axis] > 1;
    if (!repeats) widest = std::max(widest, bytes_in(instruction.dtype));
  }
  return widest <= 2 ? 8 : 4;
}

bool runs_along_depth(const ContractionStep::Factor& factor, int64_t lanes) {
  return factor.depth.shape.back() % lanes == 0 &&
         is_packed({.strides = joined(factor.batch.strides, factor.free.strides, factor.depth.strides),
                    .offset = factor.offset},
                   lanes);
}

bool has_vector_rows(const Tensor& x) {
  OpenWindow window = window_in_memory(x);
  for (std::size_t axis = 0; axis < window.shape.size(); ++axis) {
    if (window.shape[axis] == 1) window.strides[axis] = 0;
  }
  return choose(
             joined(window.strides, Lengths{window.offset}), [lanes = lanes_of(x.dtype())](const Ints& all) {
               return is_packed({.strides = part(all, 0, std::ssize(all) - 1), .offset = all.back()}, lanes);
             }) != 0;
}

Tensor with_vector_rows(const Tensor& x) { return has_vector_rows(x) ? x : x.contiguous(); }

std::optional<Tensors> with_depth_major_weights(const Call& call,
                                                const std::function<bool(const Tensor&)>& is_weight) {
  if (call->integer("batch_rank") != 0 || call->integer("depth_rank") != 1 || call.type(1).rank() != 2 ||
      call->has("packed_width")) {
    return std::nullopt;
  }
  if (!is_weight(call[1])) return std::nullopt;
  const Window weights = pinned(window_in_memory(call[1]));
  if (weights.size() < 1024 || !weights.is_injective()) return std::nullopt;
  const auto missing = [&](int axis) {
    return round_up(weights.shape[axis], half_lanes) - weights.shape[axis];
  };
  // Padding to whole vectors may add a launch on each side, which only a large product pays for.
  const int64_t least_results = ceil_div(int64_t{1} << 26, weights.shape[0]);
  const bool is_whole = missing(0) == 0 && missing(1) == 0;
  if (is_whole ? weights.strides[0] == 1
               : std::ranges::min(weights.shape) < 128 || call.result_type().count() < least_results)
    return std::nullopt;

  const Ints none(call.type(0).rank());
  const Tensor x = call[0].pad(PadMode::zero, none, joined(part(none, 1), Ints{missing(0)}));
  const Tensor rows = call[1].transpose().pad(PadMode::zero, {0, 0}, {missing(1), missing(0)});
  return apply(Op::contract, {x, densely(rows).transpose()}, call.node().attributes)
      .slice(-1, {0, weights.shape[1]});
}

}  // namespace plait::detail::gpu
