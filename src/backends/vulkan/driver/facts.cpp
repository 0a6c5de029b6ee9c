#include "backends/vulkan/driver/facts.hpp"

#include <algorithm>

#include "backends/vulkan/kernels/shader.hpp"
#include "core/text.hpp"

namespace plait::detail::vulkan {
namespace {

constexpr const char* portability_subset = "VK_KHR_portability_subset";

/// From a call that first counts the items, and then gives them.
template <class Item, class Enumerate>
std::vector<Item> listed(const Enumerate& enumerate) {
  vk::Count count = 0;
  enumerate(&count, nullptr);
  std::vector<Item> items(count);
  enumerate(&count, items.data());
  items.resize(count);
  return items;
}

bool has_extension(const std::vector<vk::Extension>& extensions, std::string_view name) {
  return std::ranges::any_of(extensions, [&](const vk::Extension& each) { return each.name.data() == name; });
}

/// All zero if the device lacks their extension.
template <class Features>
Features features_of(vk::Handle physical, const std::vector<vk::Extension>& extensions) {
  Features own;
  vk::Features all = {{.next = &own}};
  if (has_extension(extensions, Features::extension)) vk::api().GetPhysicalDeviceFeatures2(physical, &all);
  return own;
}

/// Takes the largest shape that the kernels can tile.
void find_matrices(vk::Handle instance, const std::vector<vk::Extension>& extensions, Facts& facts) {
  using Offer = vk::MatrixProperties;
  if (features_of<vk::MatrixFeatures>(facts.physical, extensions).has_matrices == 0 ||
      features_of<vk::SubgroupFeatures>(facts.physical, extensions).fills_subgroups == 0)
    return;
  const auto enumerate = reinterpret_cast<int (*)(vk::Handle, vk::Count*, Offer*)>(
      vk::api().GetInstanceProcAddr(instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  const auto offers = listed<Offer>([&](auto... out) { enumerate(facts.physical, out...); });
  const auto is_offered = [&](vk::Flags factor, vk::Count rows, vk::Count columns, vk::Count depth) {
    return std::ranges::any_of(offers, [&](const Offer& offer) {
      return offer.rows == rows && offer.columns == columns && offer.depth == depth &&
             offer.scope == Offer::subgroup &&
             offer.types == std::array{factor, factor, Offer::float32, Offer::float32};
    });
  };
  const auto bfloat16 = features_of<vk::Bfloat16Features>(facts.physical, extensions);
  for (const auto [rows, columns, depth] :
       {Abilities::Matrix{16, 16, 16}, {16, 8, 16}, {8, 16, 16}, {8, 8, 16}, {8, 8, 8}}) {
    if (!is_offered(Offer::float16, rows, columns, depth)) continue;
    facts.abilities.matrix = {rows, columns, depth};
    facts.abilities.has_bf16_matrices = bfloat16.has_type != 0 && bfloat16.has_matrices != 0 &&
                                        is_offered(Offer::bfloat16, rows, columns, depth);
    return;
  }
}

Facts facts_of(vk::Handle instance, vk::Handle physical) {
  const vk::Api& api = vk::api();
  vk::Properties properties;
  api.GetPhysicalDeviceProperties2(physical, &properties);
  Facts facts = {physical, properties.name.data(), properties.type, properties.vendor, "Vulkan 1.2"};
  if (properties.api_version < vk::version_1_2) return facts;

  vk::SubgroupProperties subgroups;
  vk::AllocationLimits limits = {{.next = &subgroups}};
  vk::FloatProperties floats = {{.next = &limits}};
  properties.header.next = &floats;
  api.GetPhysicalDeviceProperties2(physical, &properties);
  vk::Features12 features_1_2;
  vk::Features11 features_1_1 = {{.next = &features_1_2}};
  vk::Features features = {{.next = &features_1_1}};
  api.GetPhysicalDeviceFeatures2(physical, &features);
  api.GetPhysicalDeviceMemoryProperties(physical, &facts.memory);
  const auto families = listed<vk::QueueFamily>(
      [&](auto... out) { api.GetPhysicalDeviceQueueFamilyProperties(physical, out...); });
  const auto family = std::ranges::find_if(
      families, [](const vk::QueueFamily& each) { return (each.flags & vk::compute_queue) != 0; });
  facts.queue_family = family - families.begin();
  facts.largest_block = limits.most_bytes;
  facts.has_f64 = features.has[vk::Features::f64] != 0 && floats.keeps_nan[2] != 0;
  const auto extensions = listed<vk::Extension>(
      [&](auto... out) { api.EnumerateDeviceExtensionProperties(physical, nullptr, out...); });
  facts.is_portability_subset = has_extension(extensions, portability_subset);

  const auto has = [&](int feature) { return features_1_2.has[feature] != 0; };
  facts.abilities.shared_bytes = properties.shared_bytes;
  facts.abilities.subgroup_threads = static_cast<int>(subgroups.threads);
  facts.abilities.rounds_f16 = has(vk::Features12::f16) && floats.keeps_nan[0] != 0 &&
                               floats.keeps_subnormals[0] != 0 && floats.rounds_to_even[0] != 0 &&
                               floats.subnormal_independence == vk::FloatProperties::each_width_alone &&
                               floats.rounding_independence == vk::FloatProperties::each_width_alone;
  if (has(vk::Features12::f16) && has(vk::Features12::memory_model) && has(vk::Features12::device_scope) &&
      properties.shared_bytes >= 32 << 10)
    find_matrices(instance, extensions, facts);

  std::vector<std::string> lacks;
  const auto need = [&](bool is_there, const char* what) {
    if (!is_there) lacks.emplace_back(what);
  };
  need(family != families.end(), "a queue for computing");
  need(std::min(properties.most_threads, properties.most_threads_along_x) >= group_threads,
       "groups of 256 threads");
  need(features.has[vk::Features::i64] != 0, "shaderInt64");
  need(features_1_1.has[vk::Features11::stored_16_bits] != 0, "storageBuffer16BitAccess");
  need(features_1_2.has[vk::Features12::stored_8_bits] != 0, "storageBuffer8BitAccess");
  need(features_1_2.has[vk::Features12::addresses] != 0, "bufferDeviceAddress");
  need(floats.keeps_nan[1] != 0, "shaderSignedZeroInfNanPreserveFloat32");
  facts.lack = join(lacks);
  return facts;
}

}  // namespace

std::vector<Facts> find_devices() {
  const vk::Api& api = vk::api();
  // The loader hides MoltenVK from those who do not ask.
  const char* const portability = "VK_KHR_portability_enumeration";
  const bool asks = has_extension(
      listed<vk::Extension>([&](auto... out) { api.EnumerateInstanceExtensionProperties(nullptr, out...); }),
      portability);
  const vk::ApplicationInfo application;
  const vk::InstanceInfo info = {.flags = asks ? vk::enumerates_portability : 0,
                                 .application = &application,
                                 .extension_count = asks,
                                 .extensions = &portability};
  vk::Handle instance = nullptr;
  vk::check(api.CreateInstance(&info, nullptr, &instance), "find a driver");
  std::vector<Facts> found;
  for (const vk::Handle physical :
       listed<vk::Handle>([&](auto... out) { api.EnumeratePhysicalDevices(instance, out...); }))
    found.push_back(facts_of(instance, physical));
  std::ranges::stable_sort(found, {}, [](const Facts& facts) {
    return std::tuple(!facts.lack.empty(), facts.type == vk::DeviceType::software,
                      facts.type != vk::DeviceType::discrete);
  });
  return found;
}

vk::Handle create_device(const Facts& facts) {
  const Abilities& abilities = facts.abilities;
  std::vector<const char*> extensions;
  const void* chain = nullptr;
  const auto enable = [&](auto& features) {
    features.header.next = std::exchange(chain, &features);
    extensions.push_back(features.extension);
  };
  vk::MatrixFeatures matrices = {.has_matrices = 1};
  vk::SubgroupFeatures subgroups = {.fills_subgroups = 1};
  vk::Bfloat16Features bfloat16 = {.has_type = 1, .has_matrices = 1};
  if (abilities.has_matrices(f16)) {
    enable(matrices);
    enable(subgroups);
  }
  if (abilities.has_matrices(bf16)) enable(bfloat16);
  if (facts.is_portability_subset) extensions.push_back(portability_subset);

  vk::Features12 features_1_2 = {{.next = chain}};
  vk::Features11 features_1_1 = {{.next = &features_1_2}};
  vk::Features features = {{.next = &features_1_1}};
  features.has[vk::Features::f64] = facts.has_f64;
  features.has[vk::Features::i64] = features_1_1.has[vk::Features11::stored_16_bits] = 1;
  features_1_2.has[vk::Features12::stored_8_bits] = features_1_2.has[vk::Features12::addresses] = 1;
  features_1_2.has[vk::Features12::f16] = abilities.rounds_f16 || abilities.has_matrices(f16);
  features_1_2.has[vk::Features12::memory_model] = abilities.has_matrices(f16);
  // Plait's one atomic operation has the device's scope in shaders of the older model.
  features_1_2.has[vk::Features12::device_scope] = abilities.has_matrices(f16);
  const float priority = 1;
  const vk::QueueInfo queue = {.family = facts.queue_family, .priorities = &priority};
  const vk::DeviceInfo info = {.header = {.next = &features},
                               .queues = &queue,
                               .extension_count = static_cast<vk::Count>(extensions.size()),
                               .extensions = extensions.data()};
  vk::Handle device = nullptr;
  vk::check(vk::api().CreateDevice(facts.physical, &info, nullptr, &device), "open the device");
  return device;
}

}  // namespace plait::detail::vulkan
