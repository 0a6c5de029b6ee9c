#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "compiler/program/instance.hpp"
#include "compiler/schedule/collectives.hpp"
#include "core/numbers.hpp"
#include "core/process/cancellation.hpp"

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

/// Gives the scratch that a step needs. The bodies of a branch or a loop have their arenas there.
std::size_t draft_step(Program& program, int index, const Target& target) {
  const Step& step = program.steps[index];
  if (step.like >= 0) {
    const int shared = program.steps[step.like].scratch;
    return shared < 0 ? 0 : program.buffers[shared].bytes;
  }
  if (is_collective(step)) return 0;
  if (const auto* call = std::get_if<CallStep>(&step.work); call != nullptr && call->is_hosted())
    return call->bodies.empty() ? 0 : std::ranges::max(call->bodies, {}, &Program::arena_bytes)->arena_bytes;
  check_cancelled();
  std::unique_ptr<const Draft>& draft = program.drafts[index];
  if (!draft) draft = target.draft(program, step);
  return draft ? draft->scratch_bytes() : 0;
}

/// The arena buffers that some step uses, in the order of their first use.
std::vector<Tenant> find_tenants(Program& program) {
  std::vector<Tenant> tenants;
  tenants.reserve(program.buffers.size());
  std::vector<int> tenant_of(program.buffers.size(), -1);
  for (int step = 0; step < std::ssize(program.steps); ++step) {
    const int end = end_of_step(program, step);
    const auto use = [&](int buffer) {
      if (buffer < 0 || program.buffers[buffer].role != Buffer::Role::arena) return;
      if (tenant_of[buffer] < 0) {
        tenant_of[buffer] = static_cast<int>(tenants.size());
        const auto bytes = static_cast<int64_t>(program.buffers[buffer].bytes);
        tenants.push_back({.buffer = buffer,
                           .first_step = step,
                           .size = static_cast<std::size_t>(round_up(bytes, arena_alignment))});
      }
      int& last_step = tenants[tenant_of[buffer]].last_step;
      last_step = std::max(last_step, end);
    };
    std::ranges::for_each(program.steps[step].reads, use);
    std::ranges::for_each(program.steps[step].writes, use);
    use(program.steps[step].scratch);
  }
  for (std::size_t buffer = 0; buffer < program.buffers.size(); ++buffer) {
    if (program.buffers[buffer].role == Buffer::Role::arena && tenant_of[buffer] < 0)
      program.buffers[buffer].bytes = 0;
  }
  return tenants;
}

/// The tenants that have been placed. Few are alive at once, so they are listed by periods of some steps.
class Placed {
 public:
  explicit Placed(std::span<Tenant* const> tenants) {
    int64_t steps = 0, lives = 0;
    for (const Tenant* tenant : tenants) {
      steps = std::max<int64_t>(steps, tenant->last_step + 1);
      lives += tenant->last_step + 1 - tenant->first_step;
    }
    // About as long as a life, so that each is in a few lists.
    shift_ = std::bit_width(static_cast<std::size_t>(lives) / std::max<std::size_t>(tenants.size(), 1));
    latest_.resize((steps >> shift_) + 1, -1);
    links_.reserve(2 * tenants.size() + (lives >> shift_));
  }

  /// Adds `tenant`, and gives the earlier ones that are alive with it, from the lowest.
  std::span<const Tenant* const> add(const Tenant& tenant) {
    neighbours_.clear();
    for (int period = tenant.first_step >> shift_; period <= tenant.last_step >> shift_; ++period) {
      for (int link = latest_[period]; link >= 0; link = links_[link].previous) {
        const Tenant* other = links_[link].tenant;
        const int start = std::max(other->first_step, tenant.first_step);
        if (start >> shift_ == period && start <= std::min(other->last_step, tenant.last_step))
          neighbours_.push_back(other);
      }
      links_.push_back({&tenant, std::exchange(latest_[period], static_cast<int>(links_.size()))});
    }
    std::ranges::sort(neighbours_, {}, &Tenant::begin);
    return neighbours_;
  }

 private:
  struct Link {
    const Tenant* tenant;
    int previous;
  };

  int shift_ = 0;
  /// By period, the link that ends its list.
  std::vector<int> latest_;
  std::vector<Link> links_;
  std::vector<const Tenant*> neighbours_;
};

/// Largest first, each in the lowest gap between those that are alive with it.
void place_by_size(std::vector<Tenant*> tenants) {
  std::ranges::stable_sort(tenants, std::greater(), &Tenant::size);
  Placed placed(tenants);
  for (Tenant* tenant : tenants) {
    for (const Tenant* other : placed.add(*tenant)) {
      if (other->begin >= tenant->end()) break;
      tenant->begin = std::max(tenant->begin, other->end());
    }
  }
}

/// The free parts of an arena that has no end.
class Gaps {
 public:
  Gaps() { add(0, std::numeric_limits<std::size_t>::max()); }

  /// From the smallest gap that is large enough.
  std::size_t take(std::size_t size) {
    const auto [room, begin] = *by_size_.lower_bound({size, 0});
    remove(by_address_.find(begin));
    if (room > size) add(begin + size, room - size);
    return begin;
  }

  void give_back(std::size_t begin, std::size_t size) {
    if (const auto next = by_address_.find(begin + size); next != by_address_.end()) size += remove(next);
    if (auto before = by_address_.lower_bound(begin); before != by_address_.begin()) {
      if (--before; before->first + before->second == begin) {
        begin = before->first;
        size += remove(before);
      }
    }
    add(begin, size);
  }

 private:
  void add(std::size_t begin, std::size_t size) {
    by_address_.emplace(begin, size);
    by_size_.emplace(size, begin);
  }
  std::size_t remove(std::map<std::size_t, std::size_t>::iterator gap) {
    const auto [begin, size] = *gap;
    by_size_.erase({size, begin});
    by_address_.erase(gap);
    return size;
  }

  std::map<std::size_t, std::size_t> by_address_;
  std::set<std::pair<std::size_t, std::size_t>> by_size_;
};

/// As an allocator would, step by step. It packs less tightly, but does not compare every pair.
void place_in_turn(const std::vector<Tenant*>& tenants) {
  Gaps gaps;
  std::multimap<int, const Tenant*> by_last_step;
  for (Tenant* tenant : tenants) {
    while (!by_last_step.empty() && by_last_step.begin()->first < tenant->first_step) {
      const Tenant* gone = by_last_step.extract(by_last_step.begin()).mapped();
      gaps.give_back(gone->begin, gone->size);
    }
    tenant->begin = gaps.take(tenant->size);
    by_last_step.emplace(tenant->last_step, tenant);
  }
}

void place(std::vector<Tenant>& tenants, std::size_t smallest_reused, Program& program) {
  constexpr std::size_t most_placed_by_size = 4096;
  const auto is_reused = [&](const Tenant& tenant) {
    return tenant.size != 0 && tenant.size >= smallest_reused;
  };
  std::vector<Tenant*> reused;
  for (Tenant& tenant : tenants) {
    if (is_reused(tenant)) reused.push_back(&tenant);
  }
  reused.size() <= most_placed_by_size ? place_by_size(reused) : place_in_turn(reused);
  for (const Tenant* tenant : reused) program.arena_bytes = std::max(program.arena_bytes, tenant->end());
  for (Tenant& tenant : tenants) {
    if (!is_reused(tenant))
      tenant.begin = std::exchange(program.arena_bytes, program.arena_bytes + tenant.size);
    program.buffers[tenant.buffer].arena_offset = tenant.begin;
  }
}

/// Which buffer was the last in each part of the arena.
class Residents {
 public:
  /// Gives those that `tenant` takes any memory from.
  std::vector<int> move_in(const Tenant& tenant) {
    std::vector<int> evicted;
    if (tenant.size == 0) return evicted;
    const auto first = cut_at(tenant.begin), last = cut_at(tenant.end());
    for (auto part = first; part != last; ++part) {
      if (part->second >= 0) evicted.push_back(part->second);
    }
    first->second = tenant.buffer;
    from_address_.erase(std::next(first), last);
    return evicted;
  }

 private:
  std::map<std::size_t, int>::iterator cut_at(std::size_t address) {
    return from_address_.emplace(address, std::prev(from_address_.upper_bound(address))->second).first;
  }

  std::map<std::size_t, int> from_address_ = {{0, -1}};
};

void order_steps(Program& program, const std::vector<Tenant>& tenants) {
  struct History {
    int writer = -1;
    std::vector<int> readers;  // Since that write.
  };
  std::vector<History> history(program.buffers.size());
  Residents residents;
  // Beyond this many, a write that has waited for the checks stands for them.
  constexpr std::size_t most_listed_checks = 64;
  std::vector<int> checks;
  auto arrival = tenants.begin();
  for (int index = 0; index < std::ssize(program.steps); ++index) {
    Step& step = program.steps[index];
    const auto wait_for_users = [&](int buffer) {
      step.after =
          joined(std::move(step.after), history[buffer].readers, std::vector{history[buffer].writer});
    };
    for (; arrival != tenants.end() && arrival->first_step == index; ++arrival) {
      for (const int buffer : residents.move_in(*arrival)) wait_for_users(buffer);
    }
    for (const int buffer : step.reads) step.after.push_back(history[buffer].writer);
    for (const int buffer : step.writes) wait_for_users(buffer);
    if (std::ranges::any_of(step.writes, [&](int buffer) {
          return program.buffers[buffer].role == Buffer::Role::variable;
        })) {
      step.after = joined(std::move(step.after), checks);
      if (checks.size() > most_listed_checks) checks = {index};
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
  program.mark_written_buffers();
  program.arena_bytes = 0;
  for (int index = 0; Step & step : program.steps) {
    step.after.clear();
    step.scratch = static_cast<int>(program.buffers.size());
    if (const std::size_t bytes = draft_step(program, index++, target); bytes != 0) {
      program.buffers.push_back({.bytes = bytes, .is_written = true});
    } else {
      step.scratch = -1;
    }
  }
  constexpr std::size_t most_bytes = std::size_t{1} << 62;
  for (std::size_t total = 0; const Buffer& buffer : program.buffers) {
    if (buffer.bytes > most_bytes - total) fail("the values of the plan take more than 2^62 bytes");
    total += buffer.bytes;
  }
  std::vector<Tenant> tenants = find_tenants(program);
  place(tenants, target.smallest_reused_bytes(), program);
  if (target.overlaps_steps() || std::ranges::any_of(program.steps, is_collective))
    order_steps(program, tenants);
}

}  // namespace plait::detail
