#include "backends/vulkan/driver/runner.hpp"

#include <algorithm>
#include <utility>

#include "core/process/cancellation.hpp"

namespace plait::detail::vulkan {
namespace {

/// A desktop resets a GPU that spends two seconds on one batch. This is a fifth of a second for a card of 350
/// GFLOP/s, or another device of 40, or software of 10.
int64_t most_work_in_batch(vk::DeviceType type) {
  return int64_t{1} << (type == vk::DeviceType::discrete ? 36 : type == vk::DeviceType::software ? 31 : 33);
}

/// What every device allows.
constexpr int64_t most_groups = 65535, parameter_alignment = 256;

std::size_t parameter_bytes(const Task& task) {
  return round_up(bytes_in(i64) * std::ssize(task.words), parameter_alignment);
}

/// Records the tasks once. Their parameters lie in a table, so other addresses need no other commands. The
/// first batch uploads it.
class TaskRunner final : public Runner {
 public:
  TaskRunner(Gpu& gpu, const std::vector<Task>& tasks, std::span<const Check> checks)
      : gpu_(gpu), tasks_(tasks), checks_(checks), commands_(gpu) {
    std::size_t bytes = parameter_alignment, widest = parameter_alignment, buffers = 0;
    for (const Task& task : tasks) {
      bytes += parameter_bytes(task);
      widest = std::max(widest, parameter_bytes(task));
      for (const Word& word : task.words) buffers = std::max<int64_t>(buffers, word.buffer + 1);
    }
    resolved_.resize(buffers);
    uploaded_.resize(buffers);
    blocks_ = {gpu.memory().allocate(bytes + widest), gpu.mapped_memory().allocate(bytes)};
    table_ = gpu.memory().locate(blocks_[0].get());
    staged_ = gpu.mapped_memory().locate(blocks_[1].get());
    commands_.set_parameters(table_, widest);
    commands_.begin_batch();
    commands_.copy(staged_, table_, bytes);
    commands_.end_batch();
    commands_.begin_batch();
    record();
    if (!checks.empty()) commands_.copy(table_, staged_, sizeof(Status));
    commands_.end_batch();
  }

  void run(std::span<std::byte* const> addresses) override {
    const std::uint64_t generation = gpu_.memory().generation();
    addresses = addresses.first(resolved_.size());
    // Until the run has succeeded, the table counts as spoilt.
    const bool is_current =
        std::exchange(uploaded_in_, std::nullopt) == generation && std::ranges::equal(addresses, uploaded_);
    if (!is_current) write_table(addresses);
    commands_.run(is_current ? 1 : 0, is_current ? 1 : 2);
    for (std::size_t batch = 2; batch < commands_.batch_count(); ++batch) {
      if (batch <= cancellable_batches_) check_cancelled();
      commands_.run(batch);
    }
    const Status status = *reinterpret_cast<const Status*>(staged_.on_host);
    if (status.has_failed != 0) throw checks_[status.check].error(status.index);
    uploaded_in_ = generation;
  }

 private:
  void write_table(std::span<std::byte* const> addresses) {
    std::ranges::copy(addresses, uploaded_.begin());
    std::ranges::fill(resolved_, nullptr);
    std::construct_at(reinterpret_cast<Status*>(staged_.on_host));
    for (std::byte* parameters = staged_.on_host + parameter_alignment; const Task& task : tasks_) {
      auto* next = reinterpret_cast<int64_t*>(std::exchange(parameters, parameters + parameter_bytes(task)));
      for (const Word& word : task.words) {
        if (word.buffer >= 0 && resolved_[word.buffer] == nullptr && addresses[word.buffer] != nullptr)
          resolved_[word.buffer] = gpu_.memory().locate(addresses[word.buffer]).on_device;
        *next++ = word.resolve({resolved_, table_.on_device});
      }
    }
  }

  void record() {
    std::uint32_t offset = parameter_alignment;
    const int64_t most_work = most_work_in_batch(gpu_.facts().type);
    int64_t room = most_work;
    bool must_wait = false;
    for (const Task& task : tasks_) {
      must_wait |= !task.is_beside_last;
      for (int64_t first = 0; first < task.groups;) {
        if (room < task.group_work && room < most_work) {
          commands_.end_batch();
          commands_.begin_batch();
          room = most_work;
          if (task.may_be_cancelled) cancellable_batches_ = commands_.batch_count() - 1;
        }
        const int64_t groups =
            std::min({task.groups - first, most_groups, std::max<int64_t>(room / task.group_work, 1)});
        commands_.dispatch(task.pipeline, offset, static_cast<std::uint32_t>(first), groups,
                           !std::exchange(must_wait, false));
        first += groups;
        room -= groups * task.group_work;
      }
      offset += parameter_bytes(task);
    }
  }

  Gpu& gpu_;
  const std::vector<Task>& tasks_;
  std::span<const Check> checks_;
  /// A `Status` and then every task's words: on the device, and where the host writes them.
  std::array<Heap::Block, 2> blocks_;
  Heap::Place table_ = {}, staged_ = {};
  Commands commands_;
  /// The last batch that the run may be abandoned in front of.
  std::size_t cancellable_batches_ = 0;
  /// The addresses that the table has: as they were given, and on the device.
  std::vector<std::byte*> uploaded_, resolved_;
  std::optional<std::uint64_t> uploaded_in_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(Gpu& gpu, const std::vector<Task>& tasks, std::span<const Check> checks) {
  return std::make_unique<TaskRunner>(gpu, tasks, checks);
}

}  // namespace plait::detail::vulkan
