#pragma once

#include "plait/queue.hpp"
#include "runtime/engine.hpp"

namespace plait::detail {

class ExecutableState {
 public:
  std::shared_ptr<Engine> engine;
  /// For `run_async`. It starts no thread until it has work.
  Queue queue;
};

}  // namespace plait::detail
