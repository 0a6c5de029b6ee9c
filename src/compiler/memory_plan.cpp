#include <algorithm>

#include "compiler/collectives.hpp"
#include "compiler/passes.hpp"

namespace plait::detail {
namespace {

constexpr int64_t arena_alignment = 256;

struct Tenant {
  int buffer;
  int first_step;
  int last_step;
  std::size_t begin = 0;
  std::size_t size = 0;

  std::size_t end() const { return begin + size; }
};

std::vector<int> buffers_of(const Step& step) {
  return joined(step.reads, step.writes, step.scratch >= 0 ? std::vector{step.scratch} : std::vector<int>());
}

/// The bodies of a branch or a loop have their arenas there.
std::size_t scratch_bytes(const Step& step, const Target& target) {
  const auto* call = std::get_if<CallStep>(&step.work);
  if (call == nullptr || call->bodies.empty()) return target.scratch_bytes(step);
  return std::ranges::max(call->bodies, {}, &Program::arena_bytes)->arena_bytes;
}

/// The arena buffers that some step uses, in the order of their first use.
std::vector<Tenant> find_tenants(Program& program) {
  std::vector<Tenant> tenants;
  std::vector<int> tenant_of(program.buffers.size(), -1);
  for (int step = 0; step < std::ssize(program.steps); ++step) {
    for (const int buffer : buffers_of(program.steps[step])) {
      if (program.buffers[buffer].role != Buffer::Role::arena) continue;
      if (tenant_of[buffer] < 0) {
        tenant_of[buffer] = static_cast<int>(tenants.size());
        const auto bytes = static_cast<int64_t>(program.buffers[buffer].bytes);
        tenants.push_back({.buffer = buffer,
                           .first_step = step,
                           .size = static_cast<std::size_t>(round_up(bytes, arena_alignment))});
      }
      int& last_step = tenants[tenant_of[buffer]].last_step;
      last_step = std::max(last_step, end_of_step(program, step));
    }
  }
  for (std::size_t buffer = 0; buffer < program.buffers.size(); ++buffer) {
    if (program.buffers[buffer].role == Buffer::Role::arena && tenant_of[buffer] < 0)
      program.buffers[buffer].bytes = 0;
  }
  return tenants;
}

/// Largest first, each in the lowest gap between those that are alive with it.
void place(std::vector<Tenant>& tenants, std::size_t smallest_reused, Program& program) {
  std::vector<Tenant*> by_size(tenants.size());
  std::ranges::transform(tenants, by_size.begin(), [](Tenant& tenant) { return &tenant; });
  std::ranges::stable_sort(by_size, std::greater(), &Tenant::size);
  std::vector<Tenant> placed;  // By address.
  for (Tenant* tenant : by_size) {
    if (tenant->size < smallest_reused) {
      tenant->begin = program.arena_bytes;
    } else {
      for (const Tenant& other : placed) {
        if (other.begin >= tenant->end()) break;
        if (other.first_step <= tenant->last_step && tenant->first_step <= other.last_step)
          tenant->begin = std::max(tenant->begin, other.end());
      }
      placed.insert(std::ranges::upper_bound(placed, tenant->begin, {}, &Tenant::begin), *tenant);
    }
    program.buffers[tenant->buffer].arena_offset = tenant->begin;
    program.arena_bytes = std::max(program.arena_bytes, tenant->end());
  }
}

void order_steps(Program& program, const std::vector<Tenant>& tenants) {
  struct History {
    int writer = -1;
    std::vector<int> readers;  // Since that write.
  };
  std::vector<History> history(program.buffers.size());
  std::vector<Tenant> residents;
  std::vector<int> checks;
  auto arrival = tenants.begin();
  for (int index = 0; index < std::ssize(program.steps); ++index) {
    Step& step = program.steps[index];
    const auto wait_for_users = [&](int buffer) {
      step.after =
          joined(std::move(step.after), history[buffer].readers, std::vector{history[buffer].writer});
    };
    for (; arrival != tenants.end() && arrival->first_step == index; ++arrival) {
      for (const Tenant& resident : residents) {
        if (resident.begin < arrival->end() && arrival->begin < resident.end())
          wait_for_users(resident.buffer);
      }
      std::erase_if(residents, [&](const Tenant& resident) {
        return arrival->begin <= resident.begin && resident.end() <= arrival->end();
      });
      if (arrival->size != 0) residents.push_back(*arrival);
    }
    for (const int buffer : step.reads) step.after.push_back(history[buffer].writer);
    for (const int buffer : step.writes) wait_for_users(buffer);
    if (std::ranges::any_of(step.writes, [&](int buffer) {
          return program.buffers[buffer].role == Buffer::Role::variable;
        })) {
      step.after = joined(std::move(step.after), checks);
    }
    std::ranges::sort(step.after);
    step.after.erase(std::ranges::unique(step.after).begin(), step.after.end());
    std::erase(step.after, -1);

    for (const int buffer : step.reads) history[buffer].readers.push_back(index);
    for (const int buffer : step.writes) history[buffer] = {index};
    if (step.scratch >= 0) history[step.scratch] = {index};
    if (step.can_fail) checks.push_back(index);
  }
}

}  // namespace

void plan_memory(Program& program, const Target& target) {
  for (Step& step : program.steps) {
    if (is_collective(step)) continue;
    if (const std::size_t bytes = scratch_bytes(step, target); bytes != 0) {
      step.scratch = static_cast<int>(program.buffers.size());
      program.buffers.push_back({.bytes = bytes});
    }
  }
  std::vector<Tenant> tenants = find_tenants(program);
  place(tenants, target.smallest_reused_bytes(), program);
  order_steps(program, tenants);
}

}  // namespace plait::detail
