#include "core/cancellation.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <utility>

#include "core/text.hpp"
#include "plait/cancel_scope.hpp"

namespace plait {
namespace detail {
namespace {

thread_local CancelScope* innermost = nullptr;
thread_local int checks_under_way = 0;

/// A check may itself run or wait, which must not call it again.
struct CheckUnderWay {
  CheckUnderWay() { ++checks_under_way; }
  ~CheckUnderWay() { --checks_under_way; }

  Uncancellable hidden;
};

}  // namespace

struct CancelScopes {
  static bool any_says_stop(const CancelScope* scope) {
    const CheckUnderWay checking;
    while (scope != nullptr && !scope->should_stop_()) scope = scope->outer_;
    return scope != nullptr;
  }
};

bool is_cancellable() { return innermost != nullptr; }
bool is_in_cancel_check() { return checks_under_way != 0; }

void check_cancelled() {
  if (innermost != nullptr && CancelScopes::any_says_stop(innermost))
    throw Error("cancelled", ErrorKind::cancelled);
}

Uncancellable::Uncancellable() : hidden_(std::exchange(innermost, nullptr)) {}
Uncancellable::~Uncancellable() { innermost = hidden_; }

void sleep_while(std::atomic<std::uint32_t>& wakeups, std::uint32_t ticket,
                 std::chrono::duration<double> longest) {
  using Seconds = std::chrono::duration<double>;
  check_cancelled();
  const Seconds nap = std::clamp(longest, Seconds(0), Seconds(is_cancellable() ? 0.01 : 1e6));
  const std::int64_t nanoseconds = std::chrono::ceil<std::chrono::nanoseconds>(nap).count();
  const timespec timeout = {nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  syscall(SYS_futex, &wakeups, FUTEX_WAIT_PRIVATE, ticket, &timeout);
}

void wake_all(std::atomic<std::uint32_t>& wakeups) noexcept {
  ++wakeups;
  syscall(SYS_futex, &wakeups, FUTEX_WAKE_PRIVATE, INT_MAX);
}

}  // namespace detail

CancelScope::CancelScope(std::function<bool()> should_stop) : should_stop_(std::move(should_stop)) {
  if (!should_stop_) detail::fail("CancelScope: the function is empty");
  outer_ = std::exchange(detail::innermost, this);
}

CancelScope::~CancelScope() {
  // Coroutines end their scopes in any order.
  CancelScope** link = &detail::innermost;
  while (*link != nullptr && *link != this) link = &(*link)->outer_;
  if (*link == this) *link = outer_;
}

}  // namespace plait
