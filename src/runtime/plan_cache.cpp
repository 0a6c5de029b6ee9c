#include "runtime/plan_cache.hpp"

#include <algorithm>

namespace plait::detail {

std::shared_ptr<const Plan> PlanCache::find(const Key& key) {
  const std::scoped_lock lock(mutex_);
  return find_locked(key);
}

std::shared_ptr<const Plan> PlanCache::find_or_make(
    const Key& key, const std::function<std::shared_ptr<const Plan>()>& make) {
  {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return !in_progress_.contains(key); });
    if (std::shared_ptr<const Plan> plan = find_locked(key)) return plan;
    in_progress_.insert(key);
  }
  std::shared_ptr<const Plan> plan;
  try {
    plan = make();
  } catch (...) {
    finish(key, nullptr);
    throw;
  }
  finish(key, plan);
  return plan;
}

std::size_t PlanCache::size() const {
  const std::scoped_lock lock(mutex_);
  return entries_.size();
}

std::shared_ptr<const Plan> PlanCache::find_locked(const Key& key) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return nullptr;
  found->second.last_use = ++clock_;
  return found->second.plan;
}

void PlanCache::finish(const Key& key, const std::shared_ptr<const Plan>& plan) {
  decltype(entries_)::node_type evicted;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  in_progress_.erase(key);
  finished_.notify_all();
  if (plan != nullptr) entries_.emplace(key, Entry{plan, ++clock_});
  if (entries_.size() > capacity_) {
    evicted = entries_.extract(
        std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
  }
}

}  // namespace plait::detail
