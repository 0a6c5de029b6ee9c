#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "plait/event.hpp"
#include "plait/executable.hpp"

namespace plait {
namespace detail {
class CommandBufferState;
class QueueOwner;
struct RunState;
}  // namespace detail

/// A run that was handed to a queue. Dropping it does not stop the run.
class Run {
 public:
  /// Waits as `CommandBuffer::wait_until_completed` does, then gives the results.
  Outputs wait() const;
  /// The same, but nothing if `timeout` passes first.
  std::optional<Outputs> wait(Seconds timeout) const;
  /// Whether it has completed or failed.
  bool is_done() const;
  /// Cancels its command buffer: see `CommandBuffer::cancel`.
  void cancel() const;

 private:
  friend struct detail::Access;
  explicit Run(std::shared_ptr<detail::RunState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::RunState> state_;
};

/// A buffer is `scheduled` from when its queue reaches it, even while it waits for an event.
enum class CommandStatus : std::uint8_t { recording, committed, scheduled, completed, failed };

/// Commands that run in order once committed. It is used once, and keeps its arrays alive until it has run.
/// Arguments are checked as a command is added, but no array is read or written before that command's turn.
/// After a failure the remaining runs and copies are skipped; waits, signals and handlers still happen.
class CommandBuffer {
 public:
  /// Holds back the later commands, and the queue, until `event` is at least `value`.
  void wait(const Event& event, std::uint64_t value) const;
  /// Signals once the results of the earlier commands are visible.
  void signal(const Event& event, std::uint64_t value) const;
  /// Adds `executable.run(feeds, outputs)`. To chain runs, give `outputs` and feed those arrays to the next.
  Run run(const Executable& executable, const NamedArrays& feeds = {},
          const OutputArrays& outputs = {}) const;
  /// Adds `binding.run()`. Nothing else may run that binding meanwhile.
  void run(const Binding& binding) const;
  /// Adds a copy between arrays of one type and shape, on any devices.
  void copy(const Array& source, const Array& destination) const;
  /// Adds `plait::reshape_into`.
  void reshape_into(const Array& source, const Shape& shape, const Array& destination) const;
  /// `source` in another shape, valid once this buffer has run: a view where there is one, else a copy.
  Array reshape(const Array& source, const Shape& shape) const;

  /// Handlers are added before `commit` and called on the queue's thread. What one throws fails the buffer.
  void on_scheduled(std::function<void()> handler) const;
  /// Called after the last command, with the buffer's error if it failed.
  void on_completed(std::function<void(const std::optional<Error>& error)> handler) const;

  /// Hands the buffer to its queue and returns at once. Buffers run in the order they were committed.
  void commit() const;
  /// Returns at once. In its turn the buffer gives up its waits, stops the run that is under way and skips
  /// the rest, and so fails as `ErrorKind::cancelled`. Signals and handlers still happen. It may be too late.
  void cancel() const;
  CommandStatus status() const;
  /// Blocks until the commands and the handlers are done, and throws the buffer's error if it failed.
  void wait_until_completed() const;
  /// The same, but false if `timeout` passes first.
  bool wait_until_completed(Seconds timeout) const;

 private:
  friend struct detail::Access;
  explicit CommandBuffer(std::shared_ptr<detail::CommandBufferState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::CommandBufferState> state_;
};

/// Runs command buffers one after another, on a thread of its own, for any devices. Only events order
/// separate queues. Copies of the handle share the queue. Destroying the last one waits for the work that can
/// finish; a buffer that still waits for an event fails as cancelled, and so do those behind it.
class Queue {
 public:
  Queue();

  CommandBuffer command_buffer() const;

  bool operator==(const Queue&) const = default;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::QueueOwner> state_;
};

struct RunOptions {
  /// They hold back the run, not the caller.
  std::vector<EventWait> wait = {};
  /// Sent once the results are visible, and also if the run fails.
  std::vector<EventSignal> signal = {};
  /// Arrays to write the results to, as in `Executable::run`.
  OutputArrays outputs = {};
  /// By default the executable's own, which lasts as long as the executable or any `Run` on it.
  std::optional<Queue> queue = {};
  /// Called on the queue's thread after the signals. `outputs` is empty if the run failed.
  std::function<void(const Outputs& outputs, const std::optional<Error>& error)> on_completed = {};
};

}  // namespace plait
