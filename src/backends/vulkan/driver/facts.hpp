#pragma once

#include <string>
#include <vector>

#include "backends/vulkan/driver/api.hpp"
#include "backends/vulkan/spirv/abilities.hpp"

namespace plait::detail::vulkan {

/// What a physical device says of itself.
struct Facts {
  vk::Handle physical = nullptr;
  std::string name;
  vk::DeviceType type = {};
  vk::Count vendor = 0;
  /// What it lacks, or empty if Plait can use it.
  std::string lack;
  bool has_f64 = false, is_portability_subset = false;
  Abilities abilities = {};
  vk::Count queue_family = 0;
  std::size_t largest_block = 0;
  vk::MemoryProperties memory = {};
};

/// The best first.
std::vector<Facts> find_devices();
/// With all that the facts promise turned on.
vk::Handle create_device(const Facts& facts);

}  // namespace plait::detail::vulkan
