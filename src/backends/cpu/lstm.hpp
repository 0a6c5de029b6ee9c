#pragma once

#include "backends/cpu/task.hpp"

namespace plait::detail::cpu {

/// For the operations of `ops/lstm_cell.hpp`.
std::unique_ptr<Task> make_lstm_task(const CallStep& step, int threads);

}  // namespace plait::detail::cpu
