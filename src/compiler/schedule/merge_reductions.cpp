// Fusion follows values from reader to maker, and so leaves apart sums that only share their operands, as a
// norm's statistics and its parameters' gradients do.
#include <algorithm>

#include "compiler/schedule/fusion.hpp"

namespace plait::detail {
namespace {

using Kind = Instruction::Kind;

bool share_space(const OpenKernel& a, const OpenKernel& b) {
  return a.shape == b.shape && a.reduced_rank == b.reduced_rank &&
         a.columns_are_contiguous == b.columns_are_contiguous;
}

/// `host` with the instructions of `guest` after its own. Nothing if the guest reads an element that the host
/// stores at another index.
std::optional<OpenKernel> appended(OpenKernel host, const OpenKernel& guest) {
  std::vector<Instruction>& code = host.instructions;
  std::vector<int> places;
  for (Instruction instruction : guest.instructions) {
    for (int& operand : instruction.operands) operand = operand < 0 ? -1 : places[operand];
    if (instruction.access >= 0) {
      const OpenAccess& access = guest.accesses[instruction.access];
      if (!contains(host.accesses, access)) host.accesses.push_back(access);
      instruction.access = static_cast<int>(std::ranges::find(host.accesses, access) - host.accesses.begin());
      const auto store = std::ranges::find_if(code, [&](const Instruction& any) {
        return any.kind == Kind::store && host.accesses[any.access].buffer == access.buffer;
      });
      if (store != code.end()) {
        if (instruction.kind != Kind::load || store->access != instruction.access ||
            store->operands[1] >= 0 || code[store->operands[0]].dtype != instruction.dtype)
          return std::nullopt;
        places.push_back(store->operands[0]);
        continue;
      }
    }
    // 0 and -0 would compare equal.
    const auto equal = instruction.kind == Kind::constant ? code.end() : std::ranges::find(code, instruction);
    places.push_back(static_cast<int>(equal - code.begin()));
    if (equal == code.end()) code.push_back(instruction);
  }
  return host;
}

/// Moves a step into one of the last few of `earlier`, if one suits.
bool join_earlier(const OpenStep& step, std::span<OpenStep> earlier) {
  constexpr std::size_t look_back = 8, most_instructions = 96;
  const OpenKernel* own = only_kernel(step);
  if (own == nullptr || own->reduced_rank == 0 || step.can_fail) return false;
  for (OpenStep& host : earlier.last(std::min(look_back, earlier.size())) | std::views::reverse) {
    const OpenKernel* other = only_kernel(host);
    const bool suits = other != nullptr && share_space(*own, *other) && !host.can_fail &&
                       own->instructions.size() + other->instructions.size() <= most_instructions &&
                       are_independent({.writes = step.writes}, host);
    if (std::optional<OpenKernel> both = suits ? appended(*other, *own) : std::nullopt) {
      host.work = OpenFusedStep{{*std::move(both)}};
      summarize(host);
      return true;
    }
    if (other == nullptr || !are_independent(host, step)) break;
  }
  return false;
}

}  // namespace

void merge_reductions(OpenProgram& program) {
  std::vector<OpenStep> merged;
  for (OpenStep& step : program.steps) {
    if (!join_earlier(step, merged)) merged.push_back(std::move(step));
  }
  program.steps = std::move(merged);
}

}  // namespace plait::detail
