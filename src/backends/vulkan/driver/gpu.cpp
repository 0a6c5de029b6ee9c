#include "backends/vulkan/driver/gpu.hpp"

#include <chrono>
#include <cstring>
#include <utility>

#include "backends/vulkan/driver/runner.hpp"
#include "backends/vulkan/kernels/steps.hpp"
#include "core/process/exit_guard.hpp"
#include "core/text.hpp"

namespace plait::detail::vulkan {

Gpu::Gpu(std::string name, const Facts& facts)
    : DeviceDriver(std::move(name), false, std::size_t{256} << 20),
      facts_(facts),
      device_(create_device(facts)),
      memory_(device_, facts.memory, facts.largest_block, false),
      mapped_memory_(device_, facts.memory, facts.largest_block, true) {
  vk::api().GetDeviceQueue(device_, facts.queue_family, 0, &queue_);
  const vk::PushedRange range = {vk::compute_shader, 0, sizeof(std::uint32_t)};
  const vk::SetBinding binding;
  const vk::SetLayoutInfo set = {.bindings = &binding};
  vk::check(vk::api().CreateDescriptorSetLayout(device_, &set, nullptr, &set_layout_), "create a layout");
  const vk::LayoutInfo layout = {.sets = &set_layout_, .ranges = &range};
  vk::check(vk::api().CreatePipelineLayout(device_, &layout, nullptr, &layout_), "create a layout");
}

vk::Handle Gpu::pipeline(const Launch& launch) {
  const vk::Api& api = vk::api();
  if (launch.uses_f64 && !facts_.has_f64) fail("{} ({}) cannot compute in f64", name(), facts_.name);
  if (const std::scoped_lock lock(pipelines_mutex_); pipelines_.contains(launch.code))
    return pipelines_.at(launch.code);
  const ExitGuard in_driver;
  const vk::ShaderInfo shader = {.bytes = sizeof(launch.code[0]) * launch.code.size(),
                                 .code = launch.code.data()};
  vk::PipelineInfo info = {.stage_flags = launch.uses_matrices ? vk::full_subgroups : 0, .layout = layout_};
  vk::check(api.CreateShaderModule(device_, &shader, nullptr, &info.shader), "read a shader");
  vk::Handle made = nullptr;
  const int status = api.CreateComputePipelines(device_, nullptr, 1, &info, nullptr, &made);
  api.DestroyShaderModule(device_, info.shader, nullptr);
  vk::check(status, "compile a shader");
  const std::scoped_lock lock(pipelines_mutex_);
  const auto [kept, is_first] = pipelines_.emplace(launch.code, made);
  if (!is_first) api.DestroyPipeline(device_, made, nullptr);
  return kept->second;
}

std::byte* Gpu::allocate_block(std::size_t bytes) try {
  return memory_.allocate(bytes).release();
} catch (const Error& error) {
  if (error.kind() != ErrorKind::out_of_memory) throw;
  return nullptr;
}

void Gpu::run_once(const Kernel& kernel, const std::vector<std::byte*>& addresses) {
  const std::vector<Task> tasks = {Task::of(*this, fused_launch(kernel, {}))};
  make_runner(*this, tasks, {})->run(addresses);
}

void Gpu::clear(std::byte* block, std::size_t bytes) {
  if (bytes != 0) run_once(clear_kernel(0, 0, static_cast<int64_t>(bytes)), {block});
}

void Gpu::copy_strided(const StridedCopy& copy) {
  const DType bits = copy.element_size == 1   ? u8
                     : copy.element_size == 2 ? u16
                     : copy.element_size == 4 ? u32
                                              : u64;
  const auto view = [&](int buffer, std::span<const int64_t> strides) {
    return BufferView{
        buffer, bits, {Shape(copy.shape.begin(), copy.shape.end()), Strides(strides.begin(), strides.end())}};
  };
  run_once(copy_kernel(view(0, copy.source_strides), view(1, copy.destination_strides)),
           {const_cast<std::byte*>(copy.source), copy.destination});
}

void Gpu::copy_bytes(std::byte* destination, const std::byte* source, std::size_t bytes) {
  const bool from_host = !Heap::is_block(source), to_host = !Heap::is_block(destination);
  const std::size_t most = std::size_t{from_host || to_host ? 2U : 256U} << 20;
  if (bytes == 0) return;
  if (from_host && to_host)
    memory_.locate(source);  // Throws, since one of them was said to be on the device.
  const Heap::Block block = mapped_memory_.allocate(from_host || to_host ? std::min(bytes, most) : 1);
  const Heap::Place between = mapped_memory_.locate(block.get());
  const std::scoped_lock lock(copies_mutex_);
  for (std::size_t done = 0; done < bytes; done += most) {
    const std::size_t count = std::min(most, bytes - done);
    if (from_host) std::memcpy(between.on_host, source + done, count);
    copies_.begin_again();
    copies_.copy(from_host ? between : memory_.locate(source + done),
                 to_host ? between : memory_.locate(destination + done), count);
    copies_.end_batch();
    copies_.run(0);
    if (to_host) std::memcpy(destination + done, between.on_host, count);
  }
}

Commands::Commands(Gpu& gpu) : gpu_(gpu) {
  const vk::PoolInfo pool = {.family = gpu.facts_.queue_family};
  vk::check(api_.CreateCommandPool(gpu.device_, &pool, nullptr, &pool_), "create a pool of commands");
}

Commands::~Commands() {
  if (vk::is_forked()) return;
  api_.DestroyDescriptorPool(gpu_.device_, set_pool_, nullptr);
  api_.DestroyFence(gpu_.device_, fence_, nullptr);
  api_.DestroyCommandPool(gpu_.device_, pool_, nullptr);
}

void Commands::await_earlier_work(bool is_dispatch) {
  using namespace vk;
  const Flags others = std::exchange(follows_dispatch_, is_dispatch) && is_dispatch ? 0 : ~Flags{0};
  const MemoryBarrier barrier = {
      .before = shader_writes | (others & transfer_writes),
      .after = shader_reads | shader_writes |
               (others & (uniform_reads | transfer_reads | transfer_writes | host_reads))};
  const Flags stages = compute_stage | (others & transfer_stage);
  api_.CmdPipelineBarrier(batches_.back(), stages, stages | (others & host_stage), 0, 1, &barrier, 0, nullptr,
                          0, nullptr);
}

void Commands::begin_batch() {
  const vk::CommandsInfo info = {.pool = pool_};
  vk::Handle batch = nullptr;
  vk::check(api_.AllocateCommandBuffers(gpu_.device_, &info, &batch), "record commands");
  batches_.push_back(batch);
  const vk::BeginInfo begin;
  vk::check(api_.BeginCommandBuffer(batches_.back(), &begin), "record commands");
}

void Commands::begin_again() {
  if (batches_.empty()) return begin_batch();
  vk::check(api_.ResetCommandPool(gpu_.device_, pool_, 0), "record commands");
  const vk::BeginInfo begin;
  vk::check(api_.BeginCommandBuffer(batches_.back(), &begin), "record commands");
}

void Commands::copy(const Heap::Place& from, const Heap::Place& to, std::size_t bytes) {
  await_earlier_work(false);
  const vk::BufferCopy region = {from.offset, to.offset, bytes};
  api_.CmdCopyBuffer(batches_.back(), from.buffer, to.buffer, 1, &region);
}

void Commands::set_parameters(const Heap::Place& table, std::size_t bytes) {
  const vk::SetPoolSize size;
  const vk::SetPoolInfo pool = {.sizes = &size};
  vk::check(api_.CreateDescriptorPool(gpu_.device_, &pool, nullptr, &set_pool_),
            "create a pool of descriptors");
  const vk::SetInfo set = {.pool = set_pool_, .layouts = &gpu_.set_layout_};
  vk::check(api_.AllocateDescriptorSets(gpu_.device_, &set, &set_), "create a descriptor");
  const vk::BufferRange range = {table.buffer, table.offset, bytes};
  const vk::SetWrite write = {.set = set_, .buffers = &range};
  api_.UpdateDescriptorSets(gpu_.device_, 1, &write, 0, nullptr);
}

void Commands::dispatch(vk::Handle pipeline, std::uint32_t offset, std::uint32_t first_group,
                        std::uint32_t groups, bool is_beside_last) {
  if (!is_beside_last || !follows_dispatch_) await_earlier_work(true);
  api_.CmdBindPipeline(batches_.back(), vk::compute_pipeline, pipeline);
  api_.CmdBindDescriptorSets(batches_.back(), vk::compute_pipeline, gpu_.layout_, 0, 1, &set_, 1, &offset);
  api_.CmdPushConstants(batches_.back(), gpu_.layout_, vk::compute_shader, 0, sizeof first_group,
                        &first_group);
  api_.CmdDispatch(batches_.back(), groups, 1, 1);
}

void Commands::end_batch() {
  await_earlier_work(false);
  vk::check(api_.EndCommandBuffer(batches_.back()), "record commands");
}

void Commands::run(std::size_t first, std::size_t count) {
  const vk::Api& api = vk::api();
  const ExitGuard in_driver;
  const vk::FenceInfo fence;
  vk::check(fence_ == nullptr ? api.CreateFence(gpu_.device_, &fence, nullptr, &fence_)
                              : api.ResetFences(gpu_.device_, 1, &fence_),
            "prepare a fence");
  {
    const vk::SubmitInfo submission = {.buffer_count = static_cast<vk::Count>(count),
                                       .buffers = &batches_[first]};
    const std::scoped_lock lock(gpu_.queue_mutex_);
    vk::check(api.QueueSubmit(gpu_.queue_, 1, &submission, fence_), "start work");
  }
  // Waking up takes as long as a small model runs. A software driver needs the processor itself.
  const auto patience = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
  while (gpu_.facts_.type != vk::DeviceType::software &&
         api.GetFenceStatus(gpu_.device_, fence_) == vk::not_ready &&
         std::chrono::steady_clock::now() < patience) {
  }
  vk::check(api.WaitForFences(gpu_.device_, 1, &fence_, 1, ~vk::Size{0}), "finish work");
}

}  // namespace plait::detail::vulkan
