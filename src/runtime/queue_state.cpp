#include "runtime/queue_state.hpp"

#include <utility>

#include "core/access.hpp"
#include "core/text.hpp"
#include "runtime/attempt.hpp"
#include "runtime/event_state.hpp"

namespace plait::detail {
namespace {
thread_local const QueueState* served_queue = nullptr;
}

void QueueState::submit(std::shared_ptr<CommandBufferState> buffer) {
  {
    const std::scoped_lock lock(mutex_);
    if (closing_.stop_requested()) fail("commit: the buffer's queue has been destroyed");
    if (!thread_.joinable()) {
      const auto error = attempt([&] { thread_ = std::thread(&QueueState::serve, shared_from_this()); });
      if (error) fail("commit: could not start the queue's thread: {}", error->what());
    }
    pending_.push_back(std::move(buffer));
  }
  changed_.notify_one();
}

void QueueState::close() {
  {
    const std::scoped_lock lock(mutex_);
    closing_.request_stop();
  }
  changed_.notify_one();
  if (!thread_.joinable()) return;
  // A handler may hold the last handle.
  is_current() ? thread_.detach() : thread_.join();
}

bool QueueState::is_current() const { return served_queue == this; }

void QueueState::serve() {
  served_queue = this;
  bool is_cancelled = false;
  while (const std::shared_ptr<CommandBufferState> buffer = next()) {
    buffer->execute(closing_.get_token(), is_cancelled);
  }
}

std::shared_ptr<CommandBufferState> QueueState::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !pending_.empty() || closing_.stop_requested(); });
  if (pending_.empty()) return nullptr;
  std::shared_ptr<CommandBufferState> buffer = std::move(pending_.front());
  pending_.pop_front();
  return buffer;
}

std::unique_lock<std::mutex> CommandBufferState::lock_for_recording() {
  std::unique_lock lock(mutex_);
  if (status_ != CommandStatus::recording) fail("this command buffer was already committed; it is used once");
  return lock;
}

void CommandBufferState::add(Command command) {
  const auto lock = lock_for_recording();
  recording_.commands.push_back(std::move(command));
}

void CommandBufferState::add_scheduled_handler(Work handler) {
  if (!handler) fail("on_scheduled: the handler is empty");
  const auto lock = lock_for_recording();
  recording_.on_scheduled.push_back(std::move(handler));
}

void CommandBufferState::add_completion_handler(CompletionHandler handler) {
  if (!handler) fail("on_completed: the handler is empty");
  const auto lock = lock_for_recording();
  recording_.on_completed.push_back(std::move(handler));
}

void CommandBufferState::commit() {
  const auto lock = lock_for_recording();
  queue_->submit(shared_from_this());
  // Unless the queue has reached it already.
  CommandStatus expected = CommandStatus::recording;
  status_.compare_exchange_strong(expected, CommandStatus::committed);
}

bool CommandBufferState::wait(std::optional<Seconds> timeout) const {
  const CommandStatus status = status_;
  if (status == CommandStatus::recording) fail("wait: this command buffer was never committed");
  if (queue_->is_current()) {
    if (status < CommandStatus::completed)
      fail("wait: a handler cannot wait for later work on its own queue");
  } else if (!timeout) {
    done_.wait(1);
  } else if (!done_.wait(1, *timeout)) {
    return false;
  }
  if (error_) throw Error(*error_);
  return true;
}

void CommandBufferState::note(const std::optional<Error>& error) {
  if (!error_) error_ = error;
}

void CommandBufferState::execute(const std::stop_token& closing, bool& is_cancelled) {
  constexpr const char* cancelled = "cancelled: the queue was destroyed while it waited for an event";
  status_ = CommandStatus::scheduled;
  Recording recording = std::exchange(recording_, {});
  if (is_cancelled) note(Error(cancelled));
  for (const Work& handler : recording.on_scheduled) note(attempt(handler));
  for (const Command& command : recording.commands) {
    if (const auto* signal = std::get_if<EventSignal>(&command)) {
      note(attempt([&] { signal->event.signal(signal->value); }));
    } else if (const auto* wait = std::get_if<EventWait>(&command)) {
      is_cancelled = is_cancelled || !Access::state(wait->event)->wait(wait->value, closing);
      if (is_cancelled) note(Error(cancelled));
    } else if (!error_) {
      note(attempt(std::get<Work>(command)));
    }
  }
  const std::optional<Error> outcome = error_;
  status_ = outcome ? CommandStatus::failed : CommandStatus::completed;
  for (const CompletionHandler& handler : recording.on_completed) note(attempt([&] { handler(outcome); }));
  if (error_) status_ = CommandStatus::failed;
  recording =
      {};  // A waiter may free wrapped memory, or whatever the handlers refer to, as soon as it wakes.
  done_.signal(1);
}

}  // namespace plait::detail
