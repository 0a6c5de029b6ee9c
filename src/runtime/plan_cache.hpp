#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <set>

#include "runtime/plan.hpp"

namespace plait::detail {

/// The most recently used plans of an executable. A plan that is dropped lives on in whatever still runs it.
class PlanCache {
 public:
  using Key = Ints;

  explicit PlanCache(std::size_t capacity) : capacity_(capacity) {}

  std::shared_ptr<const Plan> find(const Key& key);
  /// `make` runs outside the lock. Threads that want the same key meanwhile wait for it; others do not.
  std::shared_ptr<const Plan> find_or_make(const Key& key,
                                           const std::function<std::shared_ptr<const Plan>()>& make);
  std::size_t size() const;

 private:
  struct Entry {
    std::shared_ptr<const Plan> plan;
    std::uint64_t last_use;
  };

  std::shared_ptr<const Plan> find_locked(const Key& key);
  /// Ends the making of `key`, which failed if `plan` is null.
  void finish(const Key& key, const std::shared_ptr<const Plan>& plan);

  std::size_t capacity_;
  mutable std::mutex mutex_;
  std::condition_variable finished_;
  std::map<Key, Entry> entries_;
  std::set<Key> in_progress_;
  std::uint64_t clock_ = 0;
};

}  // namespace plait::detail
