// In decoding, a launch costs more than the work between two products. So a product takes on the norm before
// it, and after it the rotation, the write to a cache or the gate.
#include <algorithm>

#include "compiler/schedule/fusion.hpp"

namespace plait::detail {
namespace {

/// Every block of the product makes the row for itself.
constexpr int64_t longest_made_row = 8192;
constexpr std::size_t most_followers = 4;

bool is_prologue(const OpenStep& step, const OpenStep& reader, const OpenProgram& program,
                 const std::vector<int>& uses) {
  const OpenKernel* kernel = only_kernel(step);
  const auto& product = std::get<OpenContraction>(reader.work);
  const int row = product.a.buffer;
  if (kernel == nullptr || step.can_fail || product.rows() != 1 || !contains(step.writes, row) ||
      uses[row] != 2 || product.a.offset != 0 || !is_small(product.depth(), longest_made_row + 1) ||
      kernel->shape.product() != product.depth() || (kernel->reduced_rank != 0 && kernel->rows() != 1) ||
      program.buffers[row].bytes != product.depth() * 2)
    return false;
  const auto is_private = [&](int buffer) {
    return program.buffers[buffer].role == Buffer::Role::arena && !contains(step.reads, buffer) &&
           buffer != product.b.buffer &&
           std::ranges::count(product.epilogue.accesses, buffer, &OpenAccess::buffer) == 0;
  };
  return std::ranges::all_of(step.writes, is_private) && are_independent({.writes = reader.writes}, step);
}

/// How far the elements of `other` lie from those of `own`, if they are their partners. Otherwise 0.
int64_t distance_to_partners(Window own, const Window& other) {
  const int64_t distance = other.offset - own.offset;
  if (distance <= 0) return 0;
  int64_t last_in_run = own.offset % (2 * distance);
  for (std::size_t axis = 0; axis < own.shape.size(); ++axis) {
    const int64_t stride = own.strides[axis];
    const bool swaps = own.shape[axis] == 2 && stride == distance && other.strides[axis] == -distance;
    if (!swaps && other.strides[axis] != stride) return 0;
    if (!swaps && stride % (2 * distance) != 0) last_in_run += (own.shape[axis] - 1) * stride;
  }
  return last_in_run < distance ? distance : 0;
}

/// The `pair_distance` with which the kernel can follow the product, or 0 if it needs none.
std::optional<int64_t> following_distance(const OpenKernel& kernel, const OpenContraction& product,
                                          int results) {
  std::vector<Window> reads;
  for (const Instruction& instruction : kernel.instructions) {
    if (instruction.access < 0 || kernel.accesses[instruction.access].buffer != results) continue;
    const OpenAccess& access = kernel.accesses[instruction.access];
    if (instruction.kind != Instruction::Kind::load || !joined(kernel.shape, access.strides).are_fixed() ||
        !access.offset.is_fixed())
      return std::nullopt;
    reads.push_back(pinned({kernel.shape, access.strides, access.offset}));
  }
  std::ranges::sort(reads, {}, &Window::offset);
  if (reads.empty() || reads.size() > 2 || !reads[0].is_injective() ||
      std::ranges::min(reads[0].strides) <= 0)
    return std::nullopt;
  if (reads.size() == 1) return 0;
  const int64_t distance = distance_to_partners(reads[0], reads[1]);
  const bool fits = distance != 0 && product.columns() % (2 * distance) == 0 &&
                    (product.pair_distance == 0 || product.pair_distance == distance);
  return fits ? std::optional(distance) : std::nullopt;
}

/// Makes `step` a follower of `host`, if it can be one.
bool follow(const OpenStep& step, OpenStep& host) {
  auto& product = std::get<OpenContraction>(host.work);
  const OpenAccess& stored = product.epilogue.accesses[product.epilogue.instructions.back().access];
  const OpenKernel& kernel = *only_kernel(step);
  OpenStep apart{.reads = step.reads, .writes = step.writes};
  std::erase(apart.reads, stored.buffer);
  if (kernel.reduced_rank != 0 || step.can_fail || product.followers.size() == most_followers ||
      !are_independent(apart, host) || !are_independent({.reads = step.reads}, {.writes = step.writes}) ||
      product.epilogue.instructions.back().operands[1] >= 0 || stored.offset != 0 ||
      !OpenWindow{product.epilogue.shape, stored.strides}.is_contiguous())
    return false;
  const std::optional<int64_t> distance = following_distance(kernel, product, stored.buffer);
  if (!distance) return false;
  product.pair_distance = std::max(product.pair_distance, *distance);
  product.followers.push_back(kernel);
  summarize(host);
  return true;
}

/// Takes followers from among the kernels that come next. Those that stand in their way, and need nothing of
/// the product, move in front of it. Gives the product's new place.
std::size_t take_followers(std::vector<OpenStep>& steps, std::size_t place) {
  constexpr std::size_t look_ahead = 12;
  for (std::size_t next = place + 1; next < std::min(steps.size(), place + look_ahead);) {
    const OpenStep& step = steps[next];
    if (only_kernel(step) == nullptr) break;
    const auto at = [&](std::size_t index) { return steps.begin() + static_cast<std::ptrdiff_t>(index); };
    const bool can_move = std::all_of(at(place + 1), at(next), [&](const OpenStep& passed) {
      return !passed.can_fail && !step.can_fail && are_independent(passed, step);
    });
    if (can_move && follow(step, steps[place])) {
      steps.erase(at(next));
      continue;
    }
    const bool may_precede = !step.can_fail || std::get<OpenContraction>(steps[place].work).followers.empty();
    if (can_move && may_precede && are_independent(step, steps[place]))
      std::rotate(at(place++), at(next), at(next + 1));
    ++next;
  }
  return place;
}

}  // namespace

void join_neighbours(OpenProgram& program, const Target& target) {
  std::vector<OpenStep>& steps = program.steps;
  std::vector<int> uses(program.buffers.size());
  for (const OpenStep& step : steps) {
    for (const int buffer : joined(step.reads, step.writes)) ++uses[buffer];
  }
  for (std::size_t place = 0; place < steps.size(); ++place) {
    auto* product = std::get_if<OpenContraction>(&steps[place].work);
    if (product == nullptr || steps[place].can_fail || !target.joins_neighbours(*product)) continue;
    if (place > 0 && is_prologue(steps[place - 1], steps[place], program, uses)) {
      product->prologue = {*only_kernel(steps[place - 1])};
      summarize(steps[place]);
      steps.erase(steps.begin() + static_cast<std::ptrdiff_t>(--place));
    }
    place = take_followers(steps, place);
  }
}

}  // namespace plait::detail
