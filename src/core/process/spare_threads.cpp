#include "core/process/spare_threads.hpp"

#include <memory>
#include <utility>

#include "core/process/cancellation.hpp"
#include "core/process/fork.hpp"
#include "core/process/threads.hpp"

namespace plait::detail {
namespace {

/// This many spare threads stay. The others end when they have been idle for so long.
constexpr int lasting_spares = 4;
constexpr std::chrono::seconds idle_life(60);

using Work = std::unique_ptr<std::function<void()>>;

/// An idle thread, on whose stack it lives.
struct Spare {
  Work work;
  std::atomic<std::uint32_t> wakeups = 0;
  Spare* next = nullptr;
};

/// Under a `BriefLock`, with the one that was busy last in front.
struct Spares {
  Spare* first = nullptr;
  std::uint32_t generation = 0;

  Spare*& front() {
    if (std::exchange(generation, fork_generation()) != fork_generation()) first = nullptr;
    return first;
  }
};
constinit Spares spares;

/// Takes an idle thread off the list, unless it is one of those that stay.
bool retire(const Spare& own) {
  Spare** link = &spares.front();
  int place = 0;
  for (; *link != &own; link = &(*link)->next) ++place;
  if (place >= lasting_spares) *link = own.next;
  return place >= lasting_spares;
}

/// Null if the thread is to end.
Work await_work() {
  Spare own;
  {
    const BriefLock lock(&spares);
    own.next = std::exchange(spares.front(), &own);
  }
  const auto deadline = std::chrono::steady_clock::now() + idle_life;
  for (bool is_due = false;;) {
    sleep_while(own.wakeups, 0, is_due ? std::chrono::hours(24) : idle_life);
    is_due = std::chrono::steady_clock::now() >= deadline;
    const BriefLock lock(&spares);
    if (own.wakeups != 0 || (is_due && retire(own))) return std::move(own.work);
  }
}

void serve(Work work) {
  const std::uint32_t generation = fork_generation();
  while (work != nullptr) {
    {
      const Uncancellable afresh;  // A scope that a handler leaves open must not reach later work.
      (*std::exchange(work, nullptr))();
    }
    // After a handler's fork, this thread is all of the child, which ends with it.
    if (generation == fork_generation()) work = await_work();
  }
}

}  // namespace

void start_on_spare_thread(const char* purpose, std::function<void()> work) {
  const auto owned = std::make_shared<Work>(std::make_unique<std::function<void()>>(std::move(work)));
  if (const BriefLock lock(&spares); Spare* const spare = spares.front()) {
    spares.first = spare->next;
    spare->work = std::move(*owned);
    return wake_all(spare->wakeups);
  }
  start_thread(purpose, [owned] { serve(std::move(*owned)); }).detach();
}

}  // namespace plait::detail
