#include "runtime/queue/queue_state.hpp"

#include <utility>

#include "core/access.hpp"
#include "core/process/cancellation.hpp"
#include "core/process/fork.hpp"
#include "core/process/spare_threads.hpp"
#include "core/shapes.hpp"
#include "plait/cancel_scope.hpp"
#include "runtime/attempt.hpp"
#include "runtime/queue/event_state.hpp"

namespace plait::detail {
namespace {
thread_local const QueueState* served_queue = nullptr;
}

void QueueState::submit(std::shared_ptr<CommandBufferState> buffer) {
  ensure_thread();
  bool was_asleep = false;
  {
    const BriefLock lock(this);
    if (is_closed_) fail("commit: the buffer's queue has been destroyed");
    has_thread_ = true;
    pending_.push_back(std::move(buffer));
    ++buffers_committed_;
    was_asleep = std::exchange(is_asleep_, false);
  }
  if (was_asleep) wake_all(wakeups_);
}

void QueueState::ensure_thread() {
  {
    const BriefLock lock(this);
    notice_fork();
    if (has_thread_ || is_closed_) return;
  }
  start_on_spare_thread("a queue", [self = shared_from_this()] { self->serve(); });
}

void QueueState::close() {
  {
    const BriefLock lock(this);
    notice_fork();
    is_closed_ = true;
  }
  wake_all(wakeups_);
  interrupt();
  // A handler may hold the last handle.
  if (!has_thread_ || is_current()) return;
  const auto await_end = [&] {
    while (has_ended_ == 0) sleep_while(has_ended_, 0);
  };
  if (!attempt(await_end)) return;
  is_abandoned_ = true;
  const Uncancellable briefly;
  await_end();
}

void QueueState::notice_fork() noexcept {
  if (std::exchange(generation_, fork_generation()) == fork_generation()) return;
  // The next thread drops the parent's buffers in their turn, outside the lock.
  has_thread_ = is_served_ = is_asleep_ = false;
}

bool QueueState::is_current() const { return served_queue == this; }

bool QueueState::await(const EventWait& wait, const std::atomic<bool>& is_cancelled) {
  const std::shared_ptr<EventState>& event = Access::state(wait.event);
  if (event->value() >= wait.value) return true;
  const auto publish = [&](std::shared_ptr<EventState> awaited) {
    const BriefLock lock(this);
    awaited_.swap(awaited);
  };
  publish(event);
  const bool is_met = event->wait(wait.value, std::nullopt, [&] { return is_cancelled || is_closed_; });
  publish(nullptr);
  if (!is_met && !is_cancelled) is_abandoned_ = true;
  return is_met;
}

void QueueState::interrupt() {
  std::shared_ptr<EventState> awaited;
  if (const BriefLock lock(this); awaited_ != nullptr) awaited = awaited_;
  if (awaited != nullptr) awaited->wake();
}

void QueueState::forget_past_failures() {
  std::erase_if(unwritten_, [&](const UnwrittenArray& entry) { return entry.last_buffer <= buffers_taken_; });
}

void QueueState::serve() {
  // First commits that race each ask for a thread.
  if (const BriefLock lock(this); std::exchange(is_served_, true)) return;
  served_queue = this;
  while (const std::shared_ptr<CommandBufferState> buffer = next()) {
    ++buffers_taken_;
    buffer->execute();
  }
  served_queue = nullptr;
  unwritten_.clear();
  wake_all(has_ended_);
}

std::shared_ptr<CommandBufferState> QueueState::next() {
  while (true) {
    const std::uint32_t ticket = wakeups_;
    {
      const BriefLock lock(this);
      if (!pending_.empty()) {
        std::shared_ptr<CommandBufferState> buffer = std::move(pending_.front());
        pending_.pop_front();
        return buffer;
      }
      if (is_closed_) return nullptr;
      is_asleep_ = true;
    }
    sleep_while(wakeups_, ticket);
  }
}

template <class Edit>
void CommandBufferState::record(const Edit& edit) {
  const BriefLock lock(this);
  if (status_ != CommandStatus::recording) fail("this command buffer was already committed; it is used once");
  only_errors(edit);
}

void CommandBufferState::add(Command command) {
  record([&] { recording_.commands.push_back(std::move(command)); });
}

void CommandBufferState::add_scheduled_handler(Work handler) {
  if (!handler) fail("on_scheduled: the handler is empty");
  record([&] { recording_.on_scheduled.push_back(std::move(handler)); });
}

void CommandBufferState::add_completion_handler(CompletionHandler handler) {
  if (!handler) fail("on_completed: the handler is empty");
  record([&] { recording_.on_completed.push_back(std::move(handler)); });
}

void CommandBufferState::commit() {
  record([&] {
    generation_ = fork_generation();
    status_ = CommandStatus::committed;
  });
  for (const Command& command : recording_.commands) {
    if (const auto* signal = std::get_if<EventSignal>(&command))
      Access::state(signal->event)->promise(signal->value);
  }
  if (const std::optional<Error> error = attempt([&] { queue_->submit(shared_from_this()); })) {
    status_ = CommandStatus::recording;
    throw Error(*error);
  }
}

void CommandBufferState::cancel() {
  is_cancelled_ = true;
  queue_->interrupt();
}

bool CommandBufferState::is_orphaned() const {
  return status_ != CommandStatus::recording && generation_ != fork_generation() && done_.value() == 0;
}

CommandStatus CommandBufferState::status() const {
  return is_orphaned() ? CommandStatus::failed : status_.load();
}

bool CommandBufferState::wait(std::optional<Seconds> timeout) const {
  const CommandStatus status = status_;
  if (status == CommandStatus::recording) fail("wait: this command buffer was never committed");
  if (is_orphaned())
    fail("wait: this work was queued before the process was forked, and runs only in the parent");
  if (queue_->is_current()) {
    if (status < CommandStatus::completed)
      fail("wait: a handler cannot wait for later work on its own queue");
  } else if (!Access::state(done_)->wait(1, timeout)) {
    return false;
  }
  if (error_) throw Error(*error_);
  return true;
}

void CommandBufferState::note(const std::optional<Error>& error) {
  if (!error_) error_ = error;
}

void CommandBufferState::throw_if_cancelled() const {
  if (is_cancelled_) throw Error("cancelled", ErrorKind::cancelled);
  if (queue_->is_abandoned())
    throw Error("cancelled: the queue was destroyed before this work could finish", ErrorKind::cancelled);
}

void CommandBufferState::perform(const Command& command) {
  if (const auto* signal = std::get_if<EventSignal>(&command)) {
    // The signal must come even if there is no memory for the note.
    if (error_ && !unwritten_.empty())
      note(attempt([&] { Access::state(signal->event)->note_unwritten(signal->value, unwritten_); }));
    signal->event.signal(signal->value);
  } else if (const auto* wait = std::get_if<EventWait>(&command)) {
    if (!queue_->await(*wait, is_cancelled_)) throw_if_cancelled();
    unwritten_ = joined(std::move(unwritten_), Access::state(wait->event)->unwritten_at(wait->value));
  } else {
    perform(std::get<ArrayWork>(command));
  }
}

void CommandBufferState::perform(const ArrayWork& work) {
  if (!error_) {
    note(attempt([&] {
      throw_if_cancelled();
      require_written(work.reads, unwritten_);
      require_written(work.reads, queue_->unwritten());
      const CancelScope scope([this] { return is_cancelled_ || queue_->is_abandoned(); });
      work.work();
    }));
  }
  for (Unwritten* list : {&unwritten_, &queue_->unwritten()}) {
    forget_written(work.writes, *list);
    if (!error_) continue;
    for (const Array& array : work.writes) list->push_back({array, *error_, queue_->buffers_committed()});
  }
}

void CommandBufferState::execute() {
  if (is_orphaned()) return;
  status_ = CommandStatus::scheduled;
  Recording recording = std::exchange(recording_, {});
  note(attempt([&] { throw_if_cancelled(); }));
  for (const Work& handler : recording.on_scheduled) note(attempt(handler));
  for (const Command& command : recording.commands) note(attempt([&] { perform(command); }));
  const std::optional<Error> outcome = error_;
  status_ = outcome ? CommandStatus::failed : CommandStatus::completed;
  for (const CompletionHandler& handler : recording.on_completed) note(attempt([&] { handler(outcome); }));
  if (error_) status_ = CommandStatus::failed;
  // A waiter may free wrapped memory, or whatever the handlers refer to, as soon as it wakes.
  recording = {};
  unwritten_ = {};
  queue_->forget_past_failures();
  done_.signal(1);
}

}  // namespace plait::detail
