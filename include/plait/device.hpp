#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace plait {
namespace detail {
class DeviceDriver;
struct Access;
}  // namespace detail

/// Where arrays live and executables run.
///
/// - "cpu", the default.
/// - "cuda" or "cuda:1": an NVIDIA GPU. Naming one that is not usable is an error that says why.
/// - "vulkan" or "vulkan:1": any GPU, through its graphics driver, on kernels that are not tuned.
/// - "auto": the first NVIDIA GPU if it is usable, else the CPU.
/// - "reference": slow scalar code with no rewrites, for checking the others.
/// - "cuda:sm_90": compiles for that architecture into the kernel cache, needs no GPU and cannot run.
class Device {
 public:
  Device();
  Device(const std::string& name);
  Device(const char* name) : Device(std::string(name)) {}

  /// The full name, such as "cuda:0". Never "auto".
  const std::string& name() const;
  /// The hardware, for people.
  std::string description() const;
  /// Whether the calling program can read this device's memory directly.
  bool is_host() const;

  /// The bytes that this process's arrays, variables, constants, prepared weights and working memory take on
  /// the device. Wrapped memory and mapped files do not count.
  std::size_t memory_used() const;
  std::optional<std::size_t> memory_limit() const;
  /// What would take `memory_used` past `bytes`, even after a trim, fails as `ErrorKind::out_of_memory`.
  void set_memory_limit(std::optional<std::size_t> bytes) const;
  /// Gives the system what is kept only for speed: idle working memory, each executable's plans but the one
  /// used last, and free blocks. Any thread may call it at any time.
  void trim_memory() const;

  bool operator==(const Device&) const = default;

 private:
  friend struct detail::Access;
  detail::DeviceDriver* driver_;
};

/// The CPU, then each usable CUDA device. If there is none, each GPU that Vulkan can use.
std::vector<Device> devices();

}  // namespace plait
