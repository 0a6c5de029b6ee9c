#include "backends/cuda/gpu.hpp"

#include "core/text.hpp"

namespace plait::detail::cuda {

void synchronize() { check(driver_api().cuStreamSynchronize(thread_stream()), "finish its work"); }

Gpu::Scope::Scope(const Gpu& gpu) {
  if (!gpu.can_run()) fail("{} only compiles kernels: it cannot hold arrays or run", gpu.name());
  check(driver_api().cuCtxPushCurrent_v2(gpu.context_), "select the GPU");
}

Gpu::Scope::~Scope() {
  Handle context = nullptr;
  driver_api().cuCtxPopCurrent_v2(&context);
}

Gpu::Gpu(std::string name, std::string description, Hardware hardware, Handle context,
         std::size_t memory_bytes)
    : DeviceDriver(std::move(name), false, memory_bytes / 8),
      description_(std::move(description)),
      hardware_(hardware),
      context_(context) {}

void Gpu::clear(std::byte* block, std::size_t bytes) {
  const Scope scope(*this);
  check(driver_api().cuMemsetD8Async(block, 0, bytes, thread_stream()), "clear memory");
  synchronize();
}

void Gpu::copy_bytes(std::byte* destination, const std::byte* source, std::size_t bytes) {
  const Scope scope(*this);
  check(driver_api().cuMemcpyAsync(destination, source, bytes, thread_stream()), "copy memory");
  synchronize();
}

void Gpu::copy_strided(const StridedCopy& /*copy*/) { fail("{} cannot copy strided arrays yet", name()); }

std::byte* Gpu::allocate_block(std::size_t bytes) {
  const Scope scope(*this);
  std::byte* block = nullptr;
  const int status = driver_api().cuMemAlloc_v2(&block, bytes);
  if (status == code::out_of_memory) return nullptr;
  check(status, "allocate memory");
  return block;
}

// The driver finds the context from the address. It fails only when the process is ending.
void Gpu::free_block(std::byte* block) noexcept { driver_api().cuMemFree_v2(block); }

}  // namespace plait::detail::cuda
