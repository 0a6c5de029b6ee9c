#pragma once

#include <functional>

namespace plait::detail {

/// Gives `work` a thread to itself: one that earlier work is done with, or else a new one. Threads are reused
/// because NVIDIA's Vulkan driver keeps memory for each that has ever called it.
void start_on_spare_thread(const char* purpose, std::function<void()> work);

}  // namespace plait::detail
