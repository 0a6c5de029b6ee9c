#pragma once

#include <map>

#include "backends/vulkan/driver/facts.hpp"
#include "backends/vulkan/driver/heap.hpp"
#include "backends/vulkan/kernels/shader.hpp"
#include "core/memory/device_driver.hpp"

namespace plait::detail::vulkan {

class Gpu;

/// Batches of work that are recorded once and may run many times. Each piece waits for those before it.
class Commands {
 public:
  explicit Commands(Gpu& gpu);
  ~Commands();
  Commands(const Commands&) = delete;
  Commands& operator=(const Commands&) = delete;

  void begin_batch();
  /// Records the only batch anew.
  void begin_again();
  void copy(const Heap::Place& from, const Heap::Place& to, std::size_t bytes);
  /// A dispatch's parameters are at most `bytes`, at some offset from `table`. Call it at most once.
  void set_parameters(const Heap::Place& table, std::size_t bytes);
  void dispatch(vk::Handle pipeline, std::uint32_t offset, std::uint32_t first_group, std::uint32_t groups,
                bool is_beside_last);
  void end_batch();

  std::size_t batch_count() const { return batches_.size(); }
  /// Runs `count` of them in one submission, and waits.
  void run(std::size_t first, std::size_t count = 1);

 private:
  void await_earlier_work(bool is_dispatch);

  Gpu& gpu_;
  const vk::Api& api_ = vk::api();
  vk::Handle pool_ = nullptr, fence_ = nullptr, set_pool_ = nullptr, set_ = nullptr;
  std::vector<vk::Handle> batches_;
  bool follows_dispatch_ = false;
};

class Gpu final : public DeviceDriver {
 public:
  Gpu(std::string name, const Facts& facts);

  std::string description() const override { return facts_.name; }
  void clear(std::byte* block, std::size_t bytes) override;
  void copy_bytes(std::byte* destination, const std::byte* source, std::size_t bytes) override;
  void copy_strided(const StridedCopy& copy) override;

  const Facts& facts() const { return facts_; }
  Heap& memory() { return memory_; }
  Heap& mapped_memory() { return mapped_memory_; }
  /// Compiled once, and kept until the process ends.
  vk::Handle pipeline(const Launch& launch);

 private:
  friend class Commands;

  std::byte* allocate_block(std::size_t bytes) override;
  void free_block(std::byte* block) noexcept override { memory_.release(block); }
  void run_once(const Kernel& kernel, const std::vector<std::byte*>& addresses);

  Facts facts_;
  vk::Handle device_, queue_ = nullptr, set_layout_ = nullptr, layout_ = nullptr;
  Heap memory_, mapped_memory_;
  std::mutex queue_mutex_, pipelines_mutex_, copies_mutex_;
  Commands copies_{*this};
  std::map<Spirv, vk::Handle> pipelines_;
};

}  // namespace plait::detail::vulkan
