#pragma once

#include "compiler/program/backend.hpp"

namespace plait::detail::vulkan {

/// Throws the reason if it is missing or cannot be used.
DeviceDriver& driver(int ordinal);
/// The first `most` that are real GPUs.
std::vector<DeviceDriver*> usable_drivers(std::size_t most);
bool is_vulkan(const DeviceDriver& device);
std::unique_ptr<Backend> make_backend(DeviceDriver& device);

}  // namespace plait::detail::vulkan
