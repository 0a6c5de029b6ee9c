#pragma once

#include <optional>

#include "core/text.hpp"

namespace plait::detail {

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
    return Error("a callback threw something that is not a std::exception");
  }
}

}  // namespace plait::detail
