#pragma once

#include <optional>

#include "core/text.hpp"

namespace plait::detail {

/// For where nothing may be thrown, even if there is no memory for the message.
inline Error error_saying(const char* message) noexcept try {
  return Error(message);
} catch (const std::bad_alloc& error) {
  return as_error(error);
}

/// Calls `work` and gives what it throws as a value, for handing to another thread.
template <class Work>
std::optional<Error> attempt(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const std::exception& error) {
    return as_error(error);
  } catch (...) {
    // What is no C++ exception is a thread being ended, as Python does at exit, and must pass.
    if (!std::current_exception()) throw;
    return error_saying("a callback threw something that is not a std::exception");
  }
}

/// For the public entry points: what the standard library throws, `std::bad_alloc` above all, leaves as an
/// `Error`.
template <class Work>
decltype(auto) only_errors(const Work& work) {
  try {
    return work();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw as_error(error);
  }
}

}  // namespace plait::detail
