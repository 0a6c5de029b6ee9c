#include "runtime/plans/open_plans.hpp"

#include "backends/reference/backend.hpp"
#include "compiler/verify.hpp"
#include "core/process/fork.hpp"
#include "ir/limits.hpp"
#include "runtime/plans/weights.hpp"
#include "runtime/trip_runner.hpp"

namespace plait::detail {

std::shared_ptr<const Plan> OpenPlans::instance_for(const Specialization& specialization) {
  Ints numbers = specialization.numbers(source_);
  if (!specialization.fed_back.empty()) numbers.push_back(specialization.offered_room);
  Kind kind{specialization.bound_variables, specialization.fed_back};
  for (const Ints& lengths : specialization.computed_shapes) kind.stages.push_back(std::ssize(lengths));
  for (const std::shared_ptr<const Entry>& entry : entries()) {
    if (entry->kind != kind) continue;
    if (std::shared_ptr<const Program> program =
            program_of(*entry->compiled, {entry->compiled->symbols, numbers}, entry->spare))
      return load(entry, std::move(program));
  }
  std::unique_ptr<const Compiled> compiled =
      make_program(source_, specialization, *weights_.processor()->backend, reference::evaluate);
  const auto spare = std::make_shared<Spare>();
  std::shared_ptr<const Program> program = program_of(*compiled, {}, spare);
  const auto common = std::make_shared<Plan::Common>(*program, weights_, kind.bound_variables);
  if (compiled->loop) common->loop = std::make_shared<TripRunner>(*compiled->loop, options_);
  return load(std::make_shared<const Entry>(Entry{std::move(kind), std::move(compiled), common, spare}),
              std::move(program));
}

std::shared_ptr<const Program> OpenPlans::program_of(const Compiled& compiled, const Symbols::Values& values,
                                                     const std::shared_ptr<Spare>& spare) const {
  if (!values.fit()) return nullptr;
  const Allowance allowance(int64_t{1} << 30, "one plan");
  std::unique_ptr<Instance> instance = spare->exchange(nullptr);
  if (!instance) instance = std::make_unique<Instance>();
  if (!instance->fill(compiled.program, values, *weights_.processor()->backend)) return nullptr;
  verify(instance->program, "scheduling");
  const std::shared_ptr<Instance> shared(instance.release(), [spare](Instance* given_up) {
    spare->exchange(std::unique_ptr<Instance>(given_up));
  });
  return {shared, &shared->program};
}

std::shared_ptr<const Plan> OpenPlans::load(const std::shared_ptr<const Entry>& entry,
                                            std::shared_ptr<const Program> program) {
  auto plan = std::make_shared<const Plan>(std::move(program), weights_, entry->common);
  std::shared_ptr<const Entry> evicted;  // Destroyed after the lock is released.
  const BriefLock lock(this);
  std::erase(entries_, entry);
  entries_.insert(entries_.begin(), entry);
  if (std::ssize(entries_) > options_.max_plans) {
    evicted = std::move(entries_.back());
    entries_.pop_back();
  }
  return plan;
}

std::size_t OpenPlans::size() const {
  const BriefLock lock(this);
  return entries_.size();
}

void OpenPlans::keep_only_latest() {
  const Entries dropped = entries();  // Destroyed after the lock is released.
  for (const std::shared_ptr<const Entry>& entry : dropped) entry->spare->exchange(nullptr);
  const BriefLock lock(this);
  entries_.resize(std::min<std::size_t>(entries_.size(), 1));
}

OpenPlans::Entries OpenPlans::entries() const {
  const BriefLock lock(this);
  return entries_;
}

}  // namespace plait::detail
