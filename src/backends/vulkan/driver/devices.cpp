// Opens each device on first use.
#include <cstdlib>

#include "backends/vulkan/backend.hpp"
#include "backends/vulkan/driver/gpu.hpp"
#include "core/process/exit_guard.hpp"
#include "core/process/made_once.hpp"
#include "core/text.hpp"

namespace plait::detail::vulkan {
namespace {

struct Devices {
  std::mutex mutex;
  std::optional<std::vector<Facts>> found;
  std::map<int, Gpu> opened;
};

Devices& found_devices() {
  vk::api();
  const ExitGuard in_driver;
  Devices& devices = made_once([] { return Devices(); });
  const std::scoped_lock lock(devices.mutex);
  if (!devices.found) devices.found = find_devices();
  return devices;
}

bool is_worth_choosing(const Facts& facts) {
  constexpr vk::Count nvidia = 0x10de;
  // Whoever hides NVIDIA's cards from CUDA wants them left alone.
  const bool is_hidden = facts.vendor == nvidia && std::getenv("CUDA_VISIBLE_DEVICES") != nullptr;
  return facts.lack.empty() && facts.type != vk::DeviceType::software && !is_hidden;
}

}  // namespace

DeviceDriver& driver(int ordinal) {
  Devices& devices = found_devices();
  const std::string name = format("vulkan:{}", ordinal);
  if (ordinal >= std::ssize(*devices.found))
    fail("there is no {}: Vulkan has {} devices here", name, devices.found->size());
  const Facts& facts = (*devices.found)[ordinal];
  if (!facts.lack.empty()) fail("{} ({}) lacks {}", name, facts.name, facts.lack);
  const ExitGuard in_driver;
  const std::scoped_lock lock(devices.mutex);
  return devices.opened.try_emplace(ordinal, name, facts).first->second;
}

std::vector<DeviceDriver*> usable_drivers(std::size_t most) {
  std::vector<DeviceDriver*> usable;
  try {
    for (int ordinal = 0; const Facts& facts : *found_devices().found) {
      if (usable.size() < most && is_worth_choosing(facts)) usable.push_back(&driver(ordinal));
      ++ordinal;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): naming the device gives the reason.
  }
  return usable;
}

}  // namespace plait::detail::vulkan
