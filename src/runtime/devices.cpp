#include "runtime/devices.hpp"

#include <charconv>

#include "backends/cpu/backend.hpp"
#include "backends/cuda/backend.hpp"
#include "backends/reference/backend.hpp"
#include "backends/vulkan/backend.hpp"
#include "core/process/exit_guard.hpp"

namespace plait {

using namespace detail;

namespace {

constexpr std::string_view architecture_prefix = "cuda:sm_";

std::optional<int> number_after(std::string_view prefix, std::string_view name) {
  if (!name.starts_with(prefix)) return std::nullopt;
  const char* last = name.data() + name.size();
  int number = 0;
  const auto [end, error] = std::from_chars(name.data() + prefix.size(), last, number);
  return error == std::errc() && end == last && number >= 0 ? std::optional(number) : std::nullopt;
}

/// The first `most` of CUDA's, or of Vulkan's if CUDA has none. A card then counts once.
std::vector<DeviceDriver*> usable_gpus(std::size_t most) {
  std::vector<DeviceDriver*> found = cuda::usable_drivers(most);
  return found.empty() && !cuda::is_forked() ? vulkan::usable_drivers(most) : found;
}

DeviceDriver& find_driver(std::string_view name) {
  if (name == "cpu") return host_driver();
  if (name == "reference") return reference::driver();
  if (name == "auto" || name.starts_with("cuda") || name.starts_with("vulkan")) ExitGuard::prepare();
  if (name == "vulkan") return vulkan::driver(0);
  if (const auto ordinal = number_after("vulkan:", name)) return vulkan::driver(*ordinal);
  if (name == "auto" || name == "cuda") {
    const std::vector<DeviceDriver*> first = name == "auto" ? usable_gpus(1) : cuda::usable_drivers(1);
    if (!first.empty()) return *first[0];
    return name == "auto" ? host_driver() : cuda::driver(0);  // The latter throws the reason.
  }
  if (const auto ordinal = number_after("cuda:", name)) return cuda::driver(*ordinal);
  if (const auto architecture = number_after(architecture_prefix, name)) {
    return cuda::compile_only_driver(*architecture);
  }
  fail(R"(unknown device {}: use "cpu", "cuda", "cuda:<number>", "vulkan", "auto" or "reference")",
       quote(name));
}

}  // namespace

Device::Device(const std::string& name) : driver_(&find_driver(name)) {}

std::vector<Device> devices() {
  ExitGuard::prepare();
  std::vector<Device> found = {Device()};
  for (DeviceDriver* driver : usable_gpus(SIZE_MAX)) found.push_back(Access::device(*driver));
  return found;
}

namespace detail {

std::unique_ptr<Backend> make_backend(const Device& device, const BackendOptions& options) {
  DeviceDriver& driver = Access::driver(device);
  if (&driver == &host_driver()) return cpu::make_backend(options);
  if (&driver == &reference::driver()) return reference::make_backend();
  ExitGuard::prepare();
  return vulkan::is_vulkan(driver) ? vulkan::make_backend(driver) : cuda::make_backend(driver, options);
}

bool can_run(const Device& device) { return !device.name().starts_with(architecture_prefix); }

void require_usable(const Device& device) {
  if (device.name().starts_with("cuda") && can_run(device)) cuda::require_unforked();
}

}  // namespace detail
}  // namespace plait
