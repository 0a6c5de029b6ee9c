#pragma once

#include <atomic>
#include <cstddef>
#include <limits>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "core/shapes.hpp"

namespace plait::detail {

/// A copy between two layouts of one shape, which do not overlap. Strides count elements.
struct StridedCopy {
  std::byte* destination;
  const std::byte* source;
  std::size_t element_size;
  std::span<const int64_t> shape;
  std::span<const int64_t> destination_strides;
  std::span<const int64_t> source_strides;
};

/// The memory of one device. Drivers live until the process ends, and every call blocks until it is done.
class DeviceDriver {
 public:
  DeviceDriver(std::string name, bool is_host, std::size_t cache_limit)
      : name_(std::move(name)), is_host_(is_host), cache_limit_(cache_limit) {}
  virtual ~DeviceDriver() = default;

  const std::string& name() const { return name_; }
  bool is_host() const { return is_host_; }
  bool shares_memory_with(const DeviceDriver& other) const {
    return this == &other || (is_host_ && other.is_host_);
  }
  virtual std::string description() const = 0;

  /// Large blocks are kept after `release`: fresh pages, or a GPU allocation, can cost more than a whole run.
  std::byte* allocate(std::size_t bytes);
  void release(std::byte* block, std::size_t bytes) noexcept;

  static constexpr std::size_t no_limit = std::numeric_limits<std::size_t>::max();
  /// The bytes that are allocated and not released. These and the kept blocks stay within the limit.
  std::size_t used() const { return used_; }
  std::size_t limit() const { return limit_; }
  void set_limit(std::size_t bytes);
  /// Takes back what every `Reclaimable` can spare, and frees the kept blocks.
  void trim();
  void free_kept_blocks() { trim_to(0); }

  virtual void clear(std::byte* block, std::size_t bytes) = 0;
  /// Whether `copy_bytes` takes the memory of `other`.
  virtual bool reaches(const DeviceDriver& other) const { return other.is_host() || &other == this; }
  /// One side is on this device, and the other on one that it `reaches`.
  virtual void copy_bytes(std::byte* destination, const std::byte* source, std::size_t bytes) = 0;
  /// Both sides are on this device.
  virtual void copy_strided(const StridedCopy& copy) = 0;

 private:
  /// Null when the device is full.
  virtual std::byte* allocate_block(std::size_t bytes) = 0;
  virtual void free_block(std::byte* block) noexcept = 0;
  std::byte* try_allocate(std::size_t size);
  bool is_worth_keeping(std::size_t bytes) const;
  void trim_to(std::size_t bytes) noexcept;

  std::string name_;
  bool is_host_;
  std::size_t cache_limit_;
  std::atomic<std::size_t> used_ = 0;
  std::atomic<std::size_t> limit_ = no_limit;
  /// Under a `BriefLock`.
  std::multimap<std::size_t, std::byte*> cached_;
  std::size_t cached_bytes_ = 0;
};

/// Ordinary memory, which the CPU and reference back ends share.
class HostDriver final : public DeviceDriver {
 public:
  explicit HostDriver(std::string name);

  std::string description() const override;
  void clear(std::byte* block, std::size_t bytes) override;
  void copy_bytes(std::byte* destination, const std::byte* source, std::size_t bytes) override;
  void copy_strided(const StridedCopy& copy) override;

 private:
  std::byte* allocate_block(std::size_t bytes) override;
  void free_block(std::byte* block) noexcept override;
};

/// The driver of the device "cpu".
HostDriver& host_driver();

}  // namespace plait::detail
