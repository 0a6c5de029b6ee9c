#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <stop_token>
#include <thread>
#include <variant>

#include "plait/queue.hpp"

namespace plait::detail {

/// What a queue shares with its thread and its buffers, either of which may outlive the handle.
class QueueState : public std::enable_shared_from_this<QueueState> {
 public:
  void submit(std::shared_ptr<CommandBufferState> buffer);
  /// Refuses new buffers, cancels waits that are not met, and lets the thread finish.
  void close();
  /// Whether the caller is this queue's thread, as a handler is.
  bool is_current() const;

 private:
  void serve();
  /// Null when the queue is closed and empty.
  std::shared_ptr<CommandBufferState> next();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<CommandBufferState>> pending_;
  std::stop_source closing_;
  std::thread thread_;
};

/// Closes the queue when its last handle goes.
class QueueOwner {
 public:
  QueueOwner() = default;
  ~QueueOwner() { queue->close(); }
  QueueOwner(const QueueOwner&) = delete;
  QueueOwner& operator=(const QueueOwner&) = delete;

  const std::shared_ptr<QueueState> queue = std::make_shared<QueueState>();
};

/// A recording, and later the outcome of running it. No command or handler is called or destroyed under a
/// lock.
class CommandBufferState : public std::enable_shared_from_this<CommandBufferState> {
 public:
  using Work = std::function<void()>;
  using Command = std::variant<Work, EventWait, EventSignal>;
  using CompletionHandler = std::function<void(const std::optional<Error>&)>;

  explicit CommandBufferState(std::shared_ptr<QueueState> queue) : queue_(std::move(queue)) {}

  void add(Command command);
  void add_scheduled_handler(Work handler);
  void add_completion_handler(CompletionHandler handler);
  void commit();
  CommandStatus status() const { return status_; }
  /// False on a time-out. Throws the buffer's error.
  bool wait(std::optional<Seconds> timeout) const;

  /// For the queue's thread. `is_cancelled` carries over from one buffer to the next.
  void execute(const std::stop_token& closing, bool& is_cancelled);

 private:
  struct Recording {
    std::vector<Work> on_scheduled;
    std::vector<Command> commands;
    std::vector<CompletionHandler> on_completed;
  };

  std::unique_lock<std::mutex> lock_for_recording();
  /// Keeps the first error.
  void note(const std::optional<Error>& error);

  std::shared_ptr<QueueState> queue_;
  std::mutex mutex_;
  std::atomic<CommandStatus> status_ = CommandStatus::recording;
  /// Once committed, these two belong to the queue's thread until `done_`.
  Recording recording_;
  std::optional<Error> error_;
  Event done_;
};

}  // namespace plait::detail
