#pragma once

#include <optional>

#include "interpreter.hpp"
#include "plait/cancel_scope.hpp"

// Ctrl-C, and Python's `CancelScope`.
namespace plait::python {

/// `Unlocked` for a call that may be long. It is cancelled when a signal's handler raises, as Ctrl-C's does,
/// or when one of the thread's `plait.CancelScope`s says so.
class Interruptible {
 public:
  Interruptible();
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

 private:
  struct Thread;
  friend class ScopeHandle;
  friend bool restore_interruption();

  Thread& thread_;
  std::int64_t signals_due_ = -1;
  Unlocked unlocked_;
  std::optional<CancelScope> scope_;
};

/// If a Python exception has cancelled this thread's call, makes that the current one.
bool restore_interruption();

/// Destroys a handle that may wait for a queue. At the interpreter's exit, that queue's work is cancelled.
void destroy_patiently(const std::function<void()>& destroy) noexcept;

void bind_interrupts(nb::module_& scope);

}  // namespace plait::python
