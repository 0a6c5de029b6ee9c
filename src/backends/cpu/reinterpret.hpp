#pragma once

#include "backends/cpu/task.hpp"

namespace plait::detail::cpu {

std::unique_ptr<Task> make_reinterpret_task(const CallStep& step);

}  // namespace plait::detail::cpu
