#include "backends/cuda/driver/kernel_cache.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>

#include "backends/cuda/codegen/launch.hpp"
#include "backends/cuda/driver/cache_folder.hpp"
#include "backends/cuda/driver/gpu.hpp"
#include "backends/cuda/driver/nvrtc.hpp"
#include "backends/cuda/driver/parallel.hpp"
#include "core/process/cancellation.hpp"
#include "core/process/exit_guard.hpp"

namespace plait::detail::cuda {
namespace {

std::string machine_code(const KernelSource& source, int architecture) {
  const std::string key = compilation_key(source, architecture);
  if (std::optional<std::string> code = read_cached_code(source.name, key)) return *std::move(code);
  std::string code = compile_kernel(source, architecture);
  write_cached_code(source.name, key, code);
  return code;
}

Handle load_function(const Gpu& gpu, const KernelSource& source, const std::string& code) {
  if (source.shared_bytes > gpu.hardware().block_shared_bytes) {
    fail("the kernel {} needs {} bytes of shared memory, and {} has {}", source.name, source.shared_bytes,
         gpu.name(), gpu.hardware().block_shared_bytes);
  }
  if (!gpu.can_run()) return nullptr;
  const DriverApi& api = driver_api();
  const Gpu::Scope scope(gpu);
  Handle module = nullptr;
  Handle function = nullptr;
  check(api.cuModuleLoadData(&module, code.data()), "load a kernel");
  check(api.cuModuleGetFunction(&function, module, source.name.c_str()), "load a kernel");
  check(
      api.cuFuncSetAttribute(function, code::max_dynamic_shared_bytes, static_cast<int>(source.shared_bytes)),
      "reserve shared memory");
  if (source.leaves_room)
    check(api.cuFuncSetAttribute(function, code::shared_memory_share, 100), "reserve shared memory");
  return function;
}

/// Every kernel loaded so far, by device and source. They stay until the process ends.
class LoadedKernels {
 public:
  std::optional<Handle> find(const Gpu& gpu, const KernelSource& source) {
    const std::scoped_lock lock(mutex_);
    const auto& functions = functions_[&gpu];
    const auto found = functions.find(source.text);
    return found == functions.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const Gpu& gpu, const KernelSource& source, const std::string& code) {
    const std::scoped_lock lock(mutex_);
    auto& functions = functions_[&gpu];
    if (!functions.contains(source.text)) functions[source.text] = load_function(gpu, source, code);
  }

 private:
  std::mutex mutex_;
  std::map<const Gpu*, std::unordered_map<std::string, Handle>> functions_;
};

}  // namespace

std::vector<Handle> load_kernels(const Gpu& gpu, std::span<const KernelSource* const> sources, int threads) {
  static auto* const loaded = new LoadedKernels;
  std::vector<Handle> functions;
  std::vector<const KernelSource*> missing;
  for (const KernelSource* source : sources) {
    const std::optional<Handle> function = loaded->find(gpu, *source);
    functions.push_back(function.value_or(nullptr));
    const auto is_same = [&](const KernelSource* other) { return other->text == source->text; };
    if (!function && std::ranges::none_of(missing, is_same)) missing.push_back(source);
  }
  if (missing.empty()) return functions;
  in_parallel(missing.size(), threads, [&](std::size_t index) {
    check_cancelled();
    const ExitGuard in_nvrtc;
    loaded->add(gpu, *missing[index], machine_code(*missing[index], gpu.hardware().architecture));
  });
  std::ranges::transform(sources, functions.begin(), [&](const KernelSource* source) {
    return loaded->find(gpu, *source).value_or(nullptr);
  });
  return functions;
}

}  // namespace plait::detail::cuda
