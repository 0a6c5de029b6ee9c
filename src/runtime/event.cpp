#include <algorithm>
#include <cmath>

#include "core/text.hpp"
#include "runtime/attempt.hpp"
#include "runtime/event_state.hpp"

namespace plait {
namespace detail {

void EventState::signal(std::uint64_t value) {
  decltype(callbacks_) met;
  {
    const std::scoped_lock lock(mutex_);
    if (value <= this->value()) return;
    value_.store(value, std::memory_order_release);
    while (!callbacks_.empty() && callbacks_.begin()->first <= value) {
      met.insert(callbacks_.extract(callbacks_.begin()));
    }
  }
  raised_.notify_all();
  std::optional<Error> first_error;
  for (const auto& [wanted, callback] : met) {
    const std::optional<Error> error = attempt(callback);
    if (!first_error) first_error = error;
  }
  if (first_error) throw Error(*first_error);
}

bool EventState::wait(std::uint64_t value, const std::stop_token& stop) {
  if (this->value() >= value) return true;
  std::unique_lock lock(mutex_);
  return raised_.wait(lock, stop, [&] { return this->value() >= value; });
}

bool EventState::wait(std::uint64_t value, Seconds timeout) {
  if (std::isnan(timeout.count())) fail("wait: the time-out is not a number");
  constexpr Seconds longest = std::chrono::years(100);  // More would overflow the clock.
  std::unique_lock lock(mutex_);
  return raised_.wait_for(lock, std::clamp(timeout, Seconds(0), longest),
                          [&] { return this->value() >= value; });
}

void EventState::on_reached(std::uint64_t value, std::function<void()> callback) {
  if (!callback) fail("on_reached: the callback is empty");
  {
    const std::scoped_lock lock(mutex_);
    if (this->value() < value) {
      callbacks_.emplace(value, std::move(callback));
      return;
    }
  }
  callback();
}

}  // namespace detail

Event::Event() : state_(std::make_shared<detail::EventState>()) {}

std::uint64_t Event::value() const { return state_->value(); }

void Event::signal(std::uint64_t value) const {
  // A waiter that wakes may destroy this very handle.
  std::shared_ptr(state_)->signal(value);
}

void Event::wait(std::uint64_t value) const { state_->wait(value, std::stop_token()); }
bool Event::wait(std::uint64_t value, Seconds timeout) const { return state_->wait(value, timeout); }

void Event::on_reached(std::uint64_t value, std::function<void()> callback) const {
  state_->on_reached(value, std::move(callback));
}

}  // namespace plait
