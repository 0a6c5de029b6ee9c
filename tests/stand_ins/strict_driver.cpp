// Stands in for NVIDIA's driver. It runs nothing, but refuses what a real card would, and says why.
//
// $STAND_IN_CARDS lists the cards, each as its architecture and its processors: "86:84 120:170". One with no
// processors cannot be opened. Memory holds nothing, and reads as zeros.
#include <elf.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <vector>

#include "cards.hpp"

namespace {

using namespace stand_in;
using std::int64_t;

constexpr int invalid_value = 1, out_of_memory = 2;
constexpr std::size_t memory_bytes = std::size_t{64} << 30;
/// No address from here on can be mapped, so the host crashes if it touches the card's memory.
constexpr std::uintptr_t first_address = std::uintptr_t{1} << 60;

std::vector<Card>& cards = *new std::vector<Card>;
thread_local std::vector<const Card*> contexts;
thread_local std::array<char, 256> last_problem;

int refuse(const char* what, int64_t wanted, int64_t most) {
  std::snprintf(last_problem.data(), last_problem.size(), "%s: %ld, where the limit is %ld", what, wanted,
                most);
  return invalid_value;
}

/// A module and its one function.
struct Kernel {
  const Card* card;
  int64_t static_bytes = 0;
  int64_t dynamic_bytes = 0;
  int64_t threads = most_block_threads;
  int64_t promised_blocks = 1;
  int64_t cluster = 1;
};

/// Only real machine code tells the static shared memory.
void read_machine_code(const char* image, Kernel& kernel) {
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header->e_shoff);
  const char* names = image + sections[header->e_shstrndx].sh_offset;
  for (int index = 0; index < header->e_shnum; ++index) {
    if (!std::string_view(names + sections[index].sh_name).starts_with(".nv.shared.plait_")) continue;
    // From Hopper on, the section starts with the part that the driver reserves.
    const int64_t reserved = kernel.card->architecture >= 90 ? reserved_shared_bytes : 0;
    kernel.static_bytes = static_cast<int64_t>(sections[index].sh_size) - reserved;
  }
}

/// What `echoing_nvrtc.cpp` gives.
void read_source(const char* source, Kernel& kernel) {
  if (const char* bounds = std::strstr(source, "__launch_bounds__"))
    std::sscanf(bounds, "__launch_bounds__(%ld, %ld)", &kernel.threads, &kernel.promised_blocks);
  if (const char* cluster = std::strstr(source, "__cluster_dims__"))
    std::sscanf(cluster, "__cluster_dims__(%ld)", &kernel.cluster);
}

/// `CUDA_KERNEL_NODE_PARAMS`, as far as it is checked.
struct Launch {
  const Kernel* kernel;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;

  int64_t blocks() const { return int64_t{grid[0]} * grid[1] * grid[2]; }
  int64_t threads() const { return int64_t{block[0]} * block[1] * block[2]; }

  int check() const {
    if (contexts.empty() || kernel->card != contexts.back()) return refuse("kernels of another card", 1, 0);
    if (blocks() < 1 || grid[0] > most_grid_blocks) return refuse("blocks", blocks(), most_grid_blocks);
    if (std::max(grid[1], grid[2]) > 65535)
      return refuse("rows of blocks", std::max(grid[1], grid[2]), 65535);
    const int64_t most_threads = std::min(kernel->threads, most_block_threads);
    if (threads() < 1 || threads() > most_threads)
      return refuse("threads in a block", threads(), most_threads);
    if (shared_bytes > kernel->dynamic_bytes)
      return refuse("dynamic shared memory", shared_bytes, kernel->dynamic_bytes);
    if (grid[0] % kernel->cluster != 0) return refuse("blocks in no cluster", grid[0] % kernel->cluster, 0);
    return 0;
  }

  int check_cooperative() const {
    const int64_t most = kernel->card->resident_blocks(threads(), kernel->static_bytes + shared_bytes,
                                                       kernel->promised_blocks);
    return blocks() > most ? refuse("blocks that wait for each other", blocks(), most) : 0;
  }
};

/// Each node is its launch.
using Graph = std::vector<Launch*>;

bool is_on_card(const void* address) { return reinterpret_cast<std::uintptr_t>(address) >= first_address; }

/// As the real one does in a child that was forked after a card had been used.
void crash_at_a_childs_exit() {
  static const pid_t parent = getpid();
  [[maybe_unused]] static const int once = std::atexit([] {
    if (getpid() != parent) std::abort();
  });
}

}  // namespace

extern "C" {

int cuInit(unsigned) {
  if (!cards.empty()) return 0;
  const char* list = std::getenv("STAND_IN_CARDS");
  int architecture = 0, processors = 0, length = 0;
  for (; std::sscanf(list, "%d:%d%n", &architecture, &processors, &length) == 2; list += length) {
    for (const Limits& each : limits) {
      if (each.architecture == architecture) cards.push_back({each, processors});
    }
  }
  return 0;
}

int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuGetErrorString(int, const char** text) { return *text = last_problem.data(), 0; }
int cuDeviceGetCount(int* count) { return *count = static_cast<int>(cards.size()), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceTotalMem_v2(std::size_t* bytes, int) { return *bytes = memory_bytes, 0; }

int cuDeviceGetName(char* name, int length, int device) {
  std::snprintf(name, length, "sm_%d with %d processors", cards[device].architecture,
                cards[device].processors);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const Card& card = cards[device];
  switch (attribute) {
    case 16: return *value = card.processors, 0;
    case 75: return *value = card.architecture / 10, 0;
    case 76: return *value = card.architecture % 10, 0;
    case 97: return *value = static_cast<int>(card.block_shared_bytes()), 0;
    default: return refuse("an attribute that the stand-in lacks", attribute, 0);
  }
}

int cuDevicePrimaryCtxRetain(const Card** context, int device) {
  *context = &cards[device];
  return cards[device].processors == 0 ? refuse("processes on a card that is taken", 2, 1) : 0;
}

int cuCtxPushCurrent_v2(const Card* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(const Card**) { return contexts.pop_back(), 0; }

int cuMemAlloc_v2(std::uintptr_t* address, std::size_t bytes) {
  static std::atomic<std::uintptr_t> next = first_address;
  if (bytes > memory_bytes) return out_of_memory;
  *address = next.fetch_add((bytes / 256 + 1) * 256);
  return 0;
}

int cuMemHostAlloc(void** address, std::size_t bytes, unsigned) { return *address = std::malloc(bytes), 0; }
int cuMemFreeHost(void* address) { return std::free(address), 0; }

/// All memory counts as pinned, so that no copy is staged.
int cuPointerGetAttributes(unsigned, int*, unsigned** type, const void* address) {
  return **type = is_on_card(address) ? 2 : 1, 0;
}

int cuMemcpyAsync(void* destination, const void*, std::size_t bytes, void*) {
  if (!is_on_card(destination)) std::memset(destination, 0, bytes);
  return 0;
}

int cuModuleLoadData(Kernel** module, const char* image) {
  Kernel& kernel = *(*module = new Kernel{contexts.back()});
  (std::strncmp(image, ELFMAG, SELFMAG) == 0 ? read_machine_code : read_source)(image, kernel);
  const int64_t largest_cluster = kernel.card->has_clusters() ? most_cluster_blocks : 1;
  if (kernel.cluster > largest_cluster) return refuse("blocks in a cluster", kernel.cluster, largest_cluster);
  if (kernel.static_bytes > most_static_shared_bytes)
    return refuse("static shared memory", kernel.static_bytes, most_static_shared_bytes);
  return 0;
}

int cuModuleGetFunction(Kernel** function, Kernel* module, const char*) { return *function = module, 0; }

int cuFuncSetAttribute(Kernel* kernel, int attribute, int dynamic_bytes) {
  constexpr int most_dynamic_bytes = 8;
  if (attribute != most_dynamic_bytes) return 0;
  const int64_t bytes = kernel->static_bytes + dynamic_bytes, most = kernel->card->block_shared_bytes();
  kernel->dynamic_bytes = dynamic_bytes;
  return bytes > most ? refuse("shared memory", bytes, most) : 0;
}

int cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned rows, unsigned layers, unsigned width,
                   unsigned height, unsigned depth, unsigned shared_bytes, void*, void**, void**) {
  return Launch{kernel, {blocks, rows, layers}, {width, height, depth}, shared_bytes}.check();
}

int cuTensorMapEncodeTiled(void*, int, unsigned, std::uintptr_t address, const int64_t*, const int64_t* pitch,
                           const unsigned* tile) {
  if (contexts.back()->architecture < 90) return refuse("tensor maps", 1, 0);
  if ((address | *pitch) % 16 != 0) return invalid_value;
  return tile[1] > 256 ? refuse("lines in a tile", tile[1], 256) : 0;
}

int cuGraphCreate(Graph** graph, unsigned) { return *graph = new Graph, 0; }

int cuGraphDestroy(Graph* graph) {
  for (const Launch* node : *graph) delete node;
  delete graph;
  return 0;
}

int cuGraphAddKernelNode_v2(Launch** node, Graph* graph, void*, std::size_t, const Launch* launch) {
  graph->push_back(*node = new Launch(*launch));
  return launch->check();
}

int cuGraphKernelNodeSetAttribute(const Launch* node, int, void*) { return node->check_cooperative(); }
int cuGraphExecKernelNodeSetParams_v2(void*, void*, const Launch* launch) { return launch->check(); }

/// The edge's third byte says whether the later kernel may start early.
int cuGraphAddDependencies_v2(Graph*, void*, void*, const unsigned char* edge, std::size_t) {
  return edge[2] != 0 && contexts.back()->architecture < 90 ? refuse("programmatic edges", 1, 0) : 0;
}

int cuGraphInstantiateWithFlags(Graph** instance, Graph* graph, unsigned long long) {
  return *instance = graph, 0;
}
int cuGraphLaunch() { return crash_at_a_childs_exit(), 0; }

int cuGraphExecDestroy() { return 0; }
int cuMemFree_v2() { return 0; }
int cuMemsetD8Async() { return 0; }
int cuMemsetD2D8Async() { return 0; }
int cuStreamSynchronize() { return 0; }
int cuStreamQuery() { return 0; }

/// The real NVRTC asks for the driver's cache.
int cuGetExportTable() { return invalid_value; }

// These record the calls of other libraries, whose stand-ins take no work.
int cuStreamCreate() { return invalid_value; }
int cuStreamDestroy_v2() { return invalid_value; }
int cuStreamBeginCapture_v2() { return invalid_value; }
int cuStreamEndCapture() { return invalid_value; }
int cuGraphAddChildGraphNode() { return invalid_value; }
int cuGraphExecChildGraphNodeSetParams() { return invalid_value; }
}
