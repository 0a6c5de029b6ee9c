#pragma once

#include <memory>
#include <string>

#include "backends/cuda/driver/hardware.hpp"
#include "backends/cuda/driver/libraries.hpp"
#include "core/memory/device_driver.hpp"

namespace plait::detail::cuda {

/// A handle that is destroyed with its owner.
using Owned = std::unique_ptr<void, int (*)(Handle)>;

/// `CU_STREAM_PER_THREAD`. Work on it follows whatever other libraries have put on the legacy default stream.
inline Handle thread_stream() { return reinterpret_cast<Handle>(2); }  // NOLINT(performance-no-int-to-ptr)
/// Waits for this thread's work.
void synchronize();

/// One GPU, through its primary context, which other libraries in the process share.
class Gpu final : public DeviceDriver {
 public:
  /// Makes the GPU current on this thread, and puts back what was current before.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    bool is_pushed_;
  };

  /// A null `context` makes a device that only compiles.
  Gpu(std::string name, std::string description, Hardware hardware, Handle context, std::size_t memory_bytes);

  const Hardware& hardware() const { return hardware_; }
  bool can_run() const { return context_ != nullptr; }

  std::string description() const override { return description_; }
  void clear(std::byte* block, std::size_t bytes) override;
  bool reaches(const DeviceDriver& other) const override {
    return other.is_host() || other.name().starts_with("cuda");
  }
  void copy_bytes(std::byte* destination, const std::byte* source, std::size_t bytes) override;
  void copy_strided(const StridedCopy& copy) override;

 private:
  std::byte* allocate_block(std::size_t bytes) override;
  void free_block(std::byte* block) noexcept override;

  std::string description_;
  Hardware hardware_;
  Handle context_;
};

}  // namespace plait::detail::cuda
