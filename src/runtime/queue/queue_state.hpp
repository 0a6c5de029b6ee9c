#pragma once

#include <atomic>
#include <deque>
#include <variant>

#include "plait/queue.hpp"
#include "runtime/queue/unwritten.hpp"

namespace plait::detail {

/// What a queue shares with its thread and its buffers, either of which may outlive the handle. In a forked
/// child it starts empty.
class QueueState : public std::enable_shared_from_this<QueueState> {
 public:
  void submit(std::shared_ptr<CommandBufferState> buffer);
  /// Refuses new buffers, cancels waits that are not met, and lets the thread finish. If the caller is
  /// cancelled meanwhile, so is all that is left.
  void close();
  /// Whether the caller is this queue's thread, as a handler is.
  bool is_current() const;
  /// Whether every buffer from now on is cancelled, because the queue was destroyed.
  bool is_abandoned() const { return is_abandoned_; }

  /// For the queue's thread. It ends early if `is_cancelled` is set or the queue closes, and then is false.
  bool await(const EventWait& wait, const std::atomic<bool>& is_cancelled);
  /// Has `await` look at those again.
  void interrupt();
  /// For the queue's thread: what failed buffers left unwritten, as far as it concerns the buffer in hand.
  Unwritten& unwritten() { return unwritten_; }
  /// At the end of a buffer: drops what concerns no later one.
  void forget_past_failures();
  std::uint64_t buffers_committed() const { return buffers_committed_; }

 private:
  void ensure_thread();
  void serve();
  /// Null when the queue is closed and empty.
  std::shared_ptr<CommandBufferState> next();
  void notice_fork() noexcept;

  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> is_abandoned_ = false;
  std::atomic<std::uint32_t> wakeups_ = 0;
  std::atomic<std::uint32_t> has_ended_ = 0;
  std::atomic<std::uint64_t> buffers_committed_ = 0;
  std::uint64_t buffers_taken_ = 0;
  Unwritten unwritten_;

  // Under a `BriefLock`.
  std::deque<std::shared_ptr<CommandBufferState>> pending_;
  std::shared_ptr<EventState> awaited_;
  bool is_asleep_ = false;
  bool has_thread_ = false, is_served_ = false;
  std::uint32_t generation_ = 0;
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
  /// A run or a copy, with the caller's arrays that it reads and writes.
  struct ArrayWork {
    Work work;
    std::vector<Array> reads = {};
    std::vector<Array> writes = {};
  };
  using Command = std::variant<ArrayWork, EventWait, EventSignal>;
  using CompletionHandler = std::function<void(const std::optional<Error>&)>;

  explicit CommandBufferState(std::shared_ptr<QueueState> queue) : queue_(std::move(queue)) {}

  void add(Command command);
  void add_scheduled_handler(Work handler);
  void add_completion_handler(CompletionHandler handler);
  void commit();
  void cancel();
  CommandStatus status() const;
  /// False on a time-out. Throws the buffer's error.
  bool wait(std::optional<Seconds> timeout) const;

  /// For the queue's thread.
  void execute();

 private:
  struct Recording {
    std::vector<Work> on_scheduled;
    std::vector<Command> commands;
    std::vector<CompletionHandler> on_completed;
  };

  /// Calls `edit` under the lock, unless the buffer has been committed.
  template <class Edit>
  void record(const Edit& edit);
  /// Whether it was committed before a fork, and had not finished.
  bool is_orphaned() const;
  void throw_if_cancelled() const;
  void perform(const Command& command);
  void perform(const ArrayWork& work);
  /// Keeps the first error.
  void note(const std::optional<Error>& error);

  std::shared_ptr<QueueState> queue_;
  std::atomic<CommandStatus> status_ = CommandStatus::recording;
  std::atomic<bool> is_cancelled_ = false;
  /// The fork generation at its commit.
  std::atomic<std::uint32_t> generation_ = 0;
  /// Once committed, these belong to the queue's thread until `done_`.
  Recording recording_;
  std::optional<Error> error_;
  /// What the work behind its waits, and its own, left unwritten.
  Unwritten unwritten_;
  Event done_;
};

}  // namespace plait::detail
