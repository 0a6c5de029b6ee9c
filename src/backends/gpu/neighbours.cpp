#include "backends/gpu/neighbours.hpp"

#include <algorithm>

#include "compiler/program/instance.hpp"

namespace plait::detail::gpu {

std::optional<ContractionStep> as_fixed(const OpenContraction& step) {
  Lengths all = joined(step.epilogue.shape, Lengths{step.a.offset, step.b.offset});
  for (const OpenWindow* window :
       {&step.a.batch, &step.a.free, &step.a.depth, &step.b.batch, &step.b.free, &step.b.depth})
    all = joined(all, window->shape, window->strides);
  if (step.form || !all.are_fixed()) return std::nullopt;
  return std::get<ContractionStep>(instantiate({.work = step}).work);
}

Follower::Follower(const Kernel& kernel, const ContractionStep& step) {
  const int results = step.epilogue.accesses[step.epilogue.instructions.back().access].buffer;
  const auto access_of = [&](int index) { return kernel.accesses[kernel.instructions[index].access]; };
  for (int index = 0; index < std::ssize(kernel.instructions); ++index) {
    const bool is_given =
        kernel.instructions[index].kind == Instruction::Kind::load && access_of(index).buffer == results;
    (is_given ? given : rest).push_back(index);
  }
  std::ranges::sort(given, {}, [&](int index) { return access_of(index).offset; });
  own = {kernel.shape, access_of(given[0]).strides, access_of(given[0]).offset};
}

}  // namespace plait::detail::gpu
