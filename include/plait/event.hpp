#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

namespace plait {
namespace detail {
struct Access;
class EventState;
}  // namespace detail

/// A time-out. Any `std::chrono` duration converts to it.
using Seconds = std::chrono::duration<double>;

/// A counter that starts at 0 and only rises. It orders work across queues, devices and the host.
/// Copies of the handle share the counter, and any thread may use one.
class Event {
 public:
  Event();

  std::uint64_t value() const;
  /// Raises the counter to `value`, unless it is there already, and calls the callbacks that this meets.
  /// If one throws, the others are still called and its error is thrown from here.
  void signal(std::uint64_t value) const;
  /// Blocks until the counter is at least `value`. It consumes nothing.
  void wait(std::uint64_t value) const;
  /// The same, but false if `timeout` passes first.
  bool wait(std::uint64_t value, Seconds timeout) const;
  /// Calls `callback` once the counter is at least `value`: now if it is, else on the thread that signals.
  void on_reached(std::uint64_t value, std::function<void()> callback) const;

  bool operator==(const Event&) const = default;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::EventState> state_;
};

/// The point in a run at which it signals.
enum class ExecutionStage : std::uint8_t { completed };

struct EventWait {
  Event event;
  std::uint64_t value = 1;
};

struct EventSignal {
  Event event;
  std::uint64_t value = 1;
  ExecutionStage stage = ExecutionStage::completed;
};

}  // namespace plait
