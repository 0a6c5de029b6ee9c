#include "backends/vulkan/driver/heap.hpp"

#include <algorithm>
#include <bit>

#include "core/text.hpp"

namespace plait::detail::vulkan {
namespace {

/// A block's number is this mark, its chunk, and its offset.
constexpr std::uintptr_t mark = std::uintptr_t{1} << 55;
constexpr int offset_bits = 38;
constexpr std::size_t largest_shared_chunk = std::size_t{16} << 20,
                      largest_shared_block = largest_shared_chunk / 8;

std::size_t chunk_of(const std::byte* block) {
  return (std::bit_cast<std::uintptr_t>(block) ^ mark) >> offset_bits;
}
std::size_t offset_of(const std::byte* block) {
  return std::bit_cast<std::uintptr_t>(block) % (std::size_t{1} << offset_bits);
}

}  // namespace

bool Heap::is_block(const std::byte* address) { return std::bit_cast<std::uintptr_t>(address) / mark == 1; }

void Heap::create(Chunk& chunk, std::size_t bytes) const {
  const vk::Api& api = vk::api();
  vk::check(bytes > std::min(largest_, std::size_t{1} << offset_bits) ? vk::out_of_device_memory : 0,
            "allocate a block");
  const vk::BufferInfo buffer = {.bytes = bytes};
  vk::check(api.CreateBuffer(device_, &buffer, nullptr, &chunk.buffer), "create a buffer");
  vk::MemoryNeeds needs = {};
  api.GetBufferMemoryRequirements(device_, chunk.buffer, &needs);
  const auto first_with = [&](vk::Flags flags) {
    vk::Count type = 0;
    while (type < memory_.type_count &&
           ((needs.types >> type & 1) == 0 || (memory_.types[type].flags & flags) != flags))
      ++type;
    return type;
  };
  // Vulkan promises the first and the last of these. The host reads uncached memory very slowly.
  constexpr vk::Flags mapped = vk::host_visible | vk::host_coherent;
  vk::Count type = first_with(is_mapped_ ? mapped | vk::host_cached : vk::device_local);
  if (type == memory_.type_count) type = first_with(mapped);
  const vk::AllocationFlags flags;
  const vk::AllocationInfo allocation = {{.next = &flags}, needs.bytes, type};
  vk::check(allocation.bytes > memory_.heaps[memory_.types[type].heap].bytes
                ? vk::out_of_device_memory
                : api.AllocateMemory(device_, &allocation, nullptr, &chunk.memory),
            "allocate a block");
  vk::check(api.BindBufferMemory(device_, chunk.buffer, chunk.memory, 0), "bind memory");
  const vk::AddressInfo address = {.buffer = chunk.buffer};
  chunk.on_device = std::bit_cast<std::byte*>(api.GetBufferDeviceAddress(device_, &address));
  if (is_mapped_)
    vk::check(api.MapMemory(device_, chunk.memory, 0, bytes, 0, reinterpret_cast<void**>(&chunk.on_host)),
              "map memory");
}

void Heap::destroy(Chunk& chunk) const noexcept {
  vk::api().DestroyBuffer(device_, chunk.buffer, nullptr);
  vk::api().FreeMemory(device_, chunk.memory, nullptr);
  chunk = {};
}

Heap::Block Heap::allocate(std::size_t bytes) {
  vk::api();  // In a forked child the mutex may be held for good.
  const bool is_shared = bytes <= largest_shared_block;
  if (is_shared) bytes = std::bit_ceil(std::max<std::size_t>(bytes, 256));
  const std::scoped_lock lock(mutex_);
  auto chunk = std::ranges::find_if(
      chunks_, [&](const Chunk& each) { return each.block_bytes == bytes && each.taken != each.all; });
  if (chunk == chunks_.end()) {
    chunk = std::ranges::find(chunks_, nullptr, &Chunk::buffer);
    if (chunk == chunks_.end()) chunk = chunks_.emplace(chunk);
    const std::size_t count = is_shared ? std::min<std::size_t>(largest_shared_chunk / bytes, 64) : 1;
    try {
      create(*chunk, count * bytes);
    } catch (...) {
      destroy(*chunk);
      throw;
    }
    ++generation_;
    chunk->block_bytes = bytes;
    chunk->all = ~std::uint64_t{0} >> (64 - count);
  }
  const int slot = std::countr_one(chunk->taken);
  chunk->taken |= std::uint64_t{1} << slot;
  return {std::bit_cast<std::byte*>(
              mark + (static_cast<std::uintptr_t>(chunk - chunks_.begin()) << offset_bits) + slot * bytes),
          {this}};
}

void Heap::release(std::byte* block) noexcept {
  if (vk::is_forked()) return;
  const std::scoped_lock lock(mutex_);
  Chunk& chunk = chunks_[chunk_of(block)];
  chunk.taken &= ~(std::uint64_t{1} << offset_of(block) / chunk.block_bytes);
  if (chunk.taken != 0) return;
  // The last chunk of a small size stays, since the next run will want it.
  if (chunk.all == 1 || std::ranges::count(chunks_, chunk.block_bytes, &Chunk::block_bytes) > 1)
    destroy(chunk);
}

Heap::Place Heap::locate(const std::byte* block) const {
  vk::api();
  const std::scoped_lock lock(mutex_);
  if (!is_block(block) || chunk_of(block) >= chunks_.size() || chunks_[chunk_of(block)].buffer == nullptr)
    fail("an array on a Vulkan device must be one that Plait has allocated");
  const Chunk& chunk = chunks_[chunk_of(block)];
  const std::size_t offset = offset_of(block);
  return {chunk.buffer, offset, chunk.on_device + offset, is_mapped_ ? chunk.on_host + offset : nullptr};
}

}  // namespace plait::detail::vulkan
