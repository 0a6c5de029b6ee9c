#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/vulkan/driver/api.hpp"

namespace plait::detail::vulkan {

/// One kind of a device's memory. A driver may allow only 4,096 allocations, so small blocks share one.
///
/// A device's addresses may equal the host's. So a block is known by a number that no host address equals, to
/// which offsets can be added.
class Heap {
 public:
  struct Place {
    vk::Handle buffer;
    std::size_t offset;
    std::byte* on_device;
    /// Null unless the heap is mapped.
    std::byte* on_host;
  };
  struct Release {
    Heap* heap;
    void operator()(std::byte* block) const noexcept { heap->release(block); }
  };
  using Block = std::unique_ptr<std::byte, Release>;

  Heap(vk::Handle device, const vk::MemoryProperties& memory, std::size_t largest, bool is_mapped)
      : device_(device), memory_(memory), largest_(largest), is_mapped_(is_mapped) {}

  /// Throws if there is no room.
  Block allocate(std::size_t bytes);
  void release(std::byte* block) noexcept;
  Place locate(const std::byte* block) const;
  /// While it stays the same, so does the place of every block.
  std::uint64_t generation() const { return generation_; }
  static bool is_block(const std::byte* address);

 private:
  struct Chunk {
    vk::Handle buffer = nullptr, memory = nullptr;
    std::byte *on_device = nullptr, *on_host = nullptr;
    std::size_t block_bytes = 0;
    /// A bit for each block, and for each that is taken.
    std::uint64_t all = 0, taken = 0;
  };

  void create(Chunk& chunk, std::size_t bytes) const;
  void destroy(Chunk& chunk) const noexcept;

  vk::Handle device_;
  vk::MemoryProperties memory_;
  std::size_t largest_;
  bool is_mapped_;
  mutable std::mutex mutex_;
  std::vector<Chunk> chunks_;
  std::atomic<std::uint64_t> generation_ = 0;
};

}  // namespace plait::detail::vulkan
