#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <stop_token>

#include "plait/event.hpp"

namespace plait::detail {

class EventState {
 public:
  std::uint64_t value() const { return value_.load(std::memory_order_acquire); }
  void signal(std::uint64_t value);
  /// False if a stop is requested, or the time passes, before the counter reaches `value`.
  bool wait(std::uint64_t value, const std::stop_token& stop);
  bool wait(std::uint64_t value, Seconds timeout);
  void on_reached(std::uint64_t value, std::function<void()> callback);

 private:
  std::atomic<std::uint64_t> value_ = 0;
  std::mutex mutex_;
  std::condition_variable_any raised_;
  std::multimap<std::uint64_t, std::function<void()>> callbacks_;
};

}  // namespace plait::detail
