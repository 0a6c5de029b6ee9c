#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// The part of Vulkan 1.2's binary interface that Plait uses, declared here so that it builds without the
// headers. The tests run under Khronos's validation layers, which would notice a mistake.
namespace plait::detail::vulkan::vk {

using Handle = void*;
using Flags = std::uint32_t;
using Count = std::uint32_t;
using Size = std::uint64_t;

/// How every structure that can be extended starts.
template <std::uint32_t kind>
struct Header {
  std::uint32_t type = kind;
  const void* next = nullptr;
};

constexpr Count version_1_2 = 1 << 22 | 2 << 12;
constexpr int not_ready = 1, out_of_host_memory = -1, out_of_device_memory = -2, device_lost = -4,
              too_many_objects = -10;
constexpr Flags compute_queue = 2, compute_shader = 0x20, compute_pipeline = 1, enumerates_portability = 1;
constexpr Flags device_local = 1, host_visible = 2, host_coherent = 4, host_cached = 8;
constexpr Flags dynamic_uniform_buffer = 8, uniform_reads = 8;
constexpr Flags every_usage = 0x20033, has_device_address = 2;
constexpr Flags compute_stage = 0x800, transfer_stage = 0x1000, host_stage = 0x4000, full_subgroups = 2;
constexpr Flags shader_reads = 0x20, shader_writes = 0x40, transfer_reads = 0x800, transfer_writes = 0x1000,
                host_reads = 0x2000;
enum class DeviceType : std::uint32_t { other, integrated, discrete, virtualized, software };

struct ApplicationInfo {
  Header<0> header = {};
  const char* application = nullptr;
  Count application_version = 0;
  const char* engine = "Plait";
  Count engine_version = 0, api_version = version_1_2;
};
struct InstanceInfo {
  Header<1> header = {};
  Flags flags = 0;
  const ApplicationInfo* application = nullptr;
  Count layer_count = 0;
  const char* const* layers = nullptr;
  Count extension_count = 0;
  const char* const* extensions = nullptr;
};
struct Extension {
  std::array<char, 256> name;
  Count version;
};
struct Properties {
  Header<1000059001> header = {};
  Count api_version = 0, driver_version = 0, vendor = 0, model = 0;
  DeviceType type = {};
  std::array<char, 256> name = {};
  std::array<std::byte, 236> earlier_limits = {};
  Count shared_bytes = 0;
  std::array<Count, 3> most_groups = {};
  Count most_threads = 0, most_threads_along_x = 0;
  std::array<std::byte, 288> later_limits = {};
};
struct FloatProperties {
  Header<1000197000> header = {};
  static constexpr Flags each_width_alone = 1;
  Flags subnormal_independence = 0, rounding_independence = 0;
  /// For 16, 32 and 64 bits.
  std::array<Flags, 3> keeps_nan = {}, keeps_subnormals = {}, flushes = {}, rounds_to_even = {},
                       truncates = {};
};
struct SubgroupProperties {
  Header<1000094000> header = {};
  Count threads = 0;
  std::array<Flags, 3> others = {};
};
struct MatrixProperties {
  static constexpr Flags float16 = 0, float32 = 1, bfloat16 = 1000141000, subgroup = 3;
  Header<1000506001> header = {};
  Count rows = 0, columns = 0, depth = 0;
  /// Of the two factors, the addend and the result.
  std::array<Flags, 4> types = {};
  Flags saturates = 0, scope = 0;
};
struct AllocationLimits {
  Header<1000168000> header = {};
  Count most_descriptors = 0;
  Size most_bytes = 0;
};
/// Long rows of flags, of which these name the few that matter.
struct Features {
  static constexpr int f64 = 39, i64 = 40;
  Header<1000059000> header = {};
  std::array<Flags, 55> has = {};
};
struct Features11 {
  static constexpr int stored_16_bits = 0;
  Header<49> header = {};
  std::array<Flags, 12> has = {};
};
struct Features12 {
  static constexpr int stored_8_bits = 2, f16 = 7, addresses = 38, memory_model = 41, device_scope = 42;
  Header<51> header = {};
  std::array<Flags, 47> has = {};
};
struct MatrixFeatures {
  static constexpr const char* extension = "VK_KHR_cooperative_matrix";
  Header<1000506000> header = {};
  Flags has_matrices = 0, checks_bounds = 0;
};
struct SubgroupFeatures {
  static constexpr const char* extension = "VK_EXT_subgroup_size_control";
  Header<1000225002> header = {};
  Flags controls_size = 0, fills_subgroups = 0;
};
struct Bfloat16Features {
  static constexpr const char* extension = "VK_KHR_shader_bfloat16";
  Header<1000141000> header = {};
  Flags has_type = 0, has_dot = 0, has_matrices = 0;
};
struct QueueFamily {
  Flags flags;
  std::array<Count, 5> others;
};
struct MemoryProperties {
  struct Type {
    Flags flags;
    Count heap;
  };
  struct Heap {
    Size bytes;
    Flags flags;
  };
  Count type_count;
  std::array<Type, 32> types;
  Count heap_count;
  std::array<Heap, 16> heaps;
};
struct QueueInfo {
  Header<2> header = {};
  Flags flags = 0;
  Count family = 0, count = 1;
  const float* priorities = nullptr;
};
struct DeviceInfo {
  Header<3> header = {};
  Flags flags = 0;
  Count queue_count = 1;
  const QueueInfo* queues = nullptr;
  Count layer_count = 0;
  const char* const* layers = nullptr;
  Count extension_count = 0;
  const char* const* extensions = nullptr;
  const void* features = nullptr;
};
struct SubmitInfo {
  Header<4> header = {};
  Count wait_count = 0;
  const void *waits = nullptr, *wait_stages = nullptr;
  Count buffer_count = 1;
  const Handle* buffers = nullptr;
  Count signal_count = 0;
  const void* signals = nullptr;
};
struct AllocationInfo {
  Header<5> header = {};
  Size bytes = 0;
  Count type = 0;
};
struct AllocationFlags {
  Header<1000060000> header = {};
  Flags flags = has_device_address, devices = 0;
};
struct FenceInfo {
  Header<8> header = {};
  Flags flags = 0;
};
struct BufferInfo {
  Header<12> header = {};
  Flags flags = 0;
  Size bytes = 0;
  Flags usage = every_usage, sharing = 0;
  Count family_count = 0;
  const void* families = nullptr;
};
struct MemoryNeeds {
  Size bytes, alignment;
  Flags types;
};
struct AddressInfo {
  Header<1000244001> header = {};
  Handle buffer = nullptr;
};
struct ShaderInfo {
  Header<16> header = {};
  Flags flags = 0;
  std::size_t bytes = 0;
  const std::uint32_t* code = nullptr;
};
struct PipelineInfo {
  Header<29> header = {};
  Flags flags = 0;
  Header<18> stage_header = {};
  Flags stage_flags = 0, stage = compute_shader;
  Handle shader = nullptr;
  const char* entry = "main";
  const void* specialization = nullptr;
  Handle layout = nullptr, base = nullptr;
  std::int32_t base_index = -1;
};
struct PushedRange {
  Flags stages;
  Count offset, bytes;
};
struct LayoutInfo {
  Header<30> header = {};
  Flags flags = 0;
  Count set_count = 1;
  const Handle* sets = nullptr;
  Count range_count = 1;
  const PushedRange* ranges = nullptr;
};
// Plait's one kind of descriptor set has one dynamic uniform buffer.
struct SetBinding {
  Count number = 0, type = dynamic_uniform_buffer, count = 1, stages = compute_shader;
  const void* samplers = nullptr;
};
struct SetLayoutInfo {
  Header<32> header = {};
  Flags flags = 0;
  Count binding_count = 1;
  const SetBinding* bindings = nullptr;
};
struct SetPoolSize {
  Count type = dynamic_uniform_buffer, count = 1;
};
struct SetPoolInfo {
  Header<33> header = {};
  Flags flags = 0;
  Count most_sets = 1, size_count = 1;
  const SetPoolSize* sizes = nullptr;
};
struct SetInfo {
  Header<34> header = {};
  Handle pool = nullptr;
  Count count = 1;
  const Handle* layouts = nullptr;
};
struct BufferRange {
  Handle buffer;
  Size offset, bytes;
};
struct SetWrite {
  Header<35> header = {};
  Handle set = nullptr;
  Count binding = 0, element = 0, count = 1, type = dynamic_uniform_buffer;
  const void* images = nullptr;
  const BufferRange* buffers = nullptr;
  const void* views = nullptr;
};
struct PoolInfo {
  Header<39> header = {};
  Flags flags = 0;
  Count family = 0;
};
struct CommandsInfo {
  Header<40> header = {};
  Handle pool = nullptr;
  Count level = 0, count = 1;
};
struct BeginInfo {
  Header<42> header = {};
  Flags flags = 0;
  const void* inheritance = nullptr;
};
struct MemoryBarrier {
  Header<46> header = {};
  Flags before = 0, after = 0;
};
struct BufferCopy {
  Size from, to, bytes;
};

// X(result, name without "vk", parameter types...)
#define PLAIT_VULKAN_FUNCTIONS(X)                                                                            \
  X(int, EnumerateInstanceExtensionProperties, const char*, Count*, Extension*)                              \
  X(int, CreateInstance, const InstanceInfo*, void*, Handle*)                                                \
  X(void*, GetInstanceProcAddr, Handle, const char*)                                                         \
  X(int, EnumeratePhysicalDevices, Handle, Count*, Handle*)                                                  \
  X(int, EnumerateDeviceExtensionProperties, Handle, const char*, Count*, Extension*)                        \
  X(void, GetPhysicalDeviceProperties2, Handle, Properties*)                                                 \
  X(void, GetPhysicalDeviceFeatures2, Handle, Features*)                                                     \
  X(void, GetPhysicalDeviceQueueFamilyProperties, Handle, Count*, QueueFamily*)                              \
  X(void, GetPhysicalDeviceMemoryProperties, Handle, MemoryProperties*)                                      \
  X(int, CreateDevice, Handle, const DeviceInfo*, void*, Handle*)                                            \
  X(void, GetDeviceQueue, Handle, Count, Count, Handle*)                                                     \
  X(int, CreateBuffer, Handle, const BufferInfo*, void*, Handle*)                                            \
  X(void, DestroyBuffer, Handle, Handle, void*)                                                              \
  X(void, GetBufferMemoryRequirements, Handle, Handle, MemoryNeeds*)                                         \
  X(int, AllocateMemory, Handle, const AllocationInfo*, void*, Handle*)                                      \
  X(void, FreeMemory, Handle, Handle, void*)                                                                 \
  X(int, BindBufferMemory, Handle, Handle, Handle, Size)                                                     \
  X(int, MapMemory, Handle, Handle, Size, Size, Flags, void**)                                               \
  X(Size, GetBufferDeviceAddress, Handle, const AddressInfo*)                                                \
  X(int, CreateShaderModule, Handle, const ShaderInfo*, void*, Handle*)                                      \
  X(void, DestroyShaderModule, Handle, Handle, void*)                                                        \
  X(int, CreatePipelineLayout, Handle, const LayoutInfo*, void*, Handle*)                                    \
  X(int, CreateComputePipelines, Handle, Handle, Count, const PipelineInfo*, void*, Handle*)                 \
  X(void, DestroyPipeline, Handle, Handle, void*)                                                            \
  X(int, CreateDescriptorSetLayout, Handle, const SetLayoutInfo*, void*, Handle*)                            \
  X(int, CreateDescriptorPool, Handle, const SetPoolInfo*, void*, Handle*)                                   \
  X(void, DestroyDescriptorPool, Handle, Handle, void*)                                                      \
  X(int, AllocateDescriptorSets, Handle, const SetInfo*, Handle*)                                            \
  X(void, UpdateDescriptorSets, Handle, Count, const SetWrite*, Count, void*)                                \
  X(void, CmdBindDescriptorSets, Handle, Flags, Handle, Count, Count, const Handle*, Count, const Count*)    \
  X(int, CreateCommandPool, Handle, const PoolInfo*, void*, Handle*)                                         \
  X(void, DestroyCommandPool, Handle, Handle, void*)                                                         \
  X(int, ResetCommandPool, Handle, Handle, Flags)                                                            \
  X(int, AllocateCommandBuffers, Handle, const CommandsInfo*, Handle*)                                       \
  X(int, BeginCommandBuffer, Handle, const BeginInfo*)                                                       \
  X(int, EndCommandBuffer, Handle)                                                                           \
  X(void, CmdBindPipeline, Handle, Flags, Handle)                                                            \
  X(void, CmdPushConstants, Handle, Handle, Flags, Count, Count, const void*)                                \
  X(void, CmdDispatch, Handle, Count, Count, Count)                                                          \
  X(void, CmdCopyBuffer, Handle, Handle, Handle, Count, const BufferCopy*)                                   \
  X(void, CmdPipelineBarrier, Handle, Flags, Flags, Flags, Count, const MemoryBarrier*, Count, void*, Count, \
    void*)                                                                                                   \
  X(int, CreateFence, Handle, const FenceInfo*, void*, Handle*)                                              \
  X(void, DestroyFence, Handle, Handle, void*)                                                               \
  X(int, ResetFences, Handle, Count, const Handle*)                                                          \
  X(int, GetFenceStatus, Handle, Handle)                                                                     \
  X(int, WaitForFences, Handle, Count, const Handle*, Flags, Size)                                           \
  X(int, QueueSubmit, Handle, Count, const SubmitInfo*, Handle)

struct Api {
#define PLAIT_DECLARE_VULKAN_FUNCTION(Result, name, ...) Result (*name)(__VA_ARGS__) = nullptr;
  PLAIT_VULKAN_FUNCTIONS(PLAIT_DECLARE_VULKAN_FUNCTION)
};

/// Loads the library on first use. Throws if it cannot, or in a child that was forked since.
const Api& api();
bool is_forked();
/// Throws "Vulkan could not <action>" unless `status` is a success.
void check(int status, const char* action);

}  // namespace plait::detail::vulkan::vk
