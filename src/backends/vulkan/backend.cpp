#include "backends/vulkan/backend.hpp"

#include <algorithm>

#include "backends/shared/operands.hpp"
#include "backends/vulkan/attention/attention.hpp"
#include "backends/vulkan/driver/runner.hpp"
#include "backends/vulkan/kernels/steps.hpp"
#include "backends/vulkan/products/products.hpp"
#include "core/process/cancellation.hpp"
#include "core/text.hpp"
#include "ops/build.hpp"
#include "ops/kernel_ops.hpp"

namespace plait::detail::vulkan {
namespace {

Launches reinterpret_launches(const CallStep& step, const StepContext& context) {
  const BufferView& result = step.outputs[0];
  const DType bits = unsigned_type(result.dtype);
  return {{fused_launch(
      copy_kernel({step.inputs[0].buffer, bits, result.window}, {result.buffer, bits, result.window}),
      context)}};
}

struct HandKernel {
  Op op;
  Launches (*launches)(const CallStep&, const StepContext&);
};
constexpr auto kernels = std::to_array<HandKernel>({
    {Op::attend, attention_launches},
    {Op::gru_loop, time_loop_launches},
    {Op::gru_loop_gradient, time_loop_launches},
    {Op::hamming_rows, hamming_launches},
    {Op::hamming_top_k, top_k_rows_launches},
    {Op::lstm_loop, time_loop_launches},
    {Op::lstm_loop_gradient, time_loop_launches},
    {Op::max_pool, max_pool_launches},
    {Op::rnn_loop, time_loop_launches},
    {Op::rnn_loop_gradient, time_loop_launches},
    {Op::reinterpret, reinterpret_launches},
    {Op::scatter_add, scatter_add_launches},
    {Op::top_k_rows, top_k_rows_launches},
});

Launches launches_of(const Gpu& gpu, const Program& program, const Step& step) {
  const StepContext context = {gpu.facts().abilities,          true,         program.checks,
                               guarded_buffers(program, step), step.scratch, step.is_open};
  if (const auto* product = std::get_if<ContractionStep>(&step.work))
    return {{contraction_launch(*product, context)}};
  if (const auto* call = std::get_if<CallStep>(&step.work)) {
    const auto* kernel = std::ranges::find(kernels, call->op->id, &HandKernel::op);
    if (kernel == kernels.end()) fail("the Vulkan back end has no kernel for {}", call->op->id);
    return kernel->launches(*call, context);
  }
  Launches launches;
  for (const Kernel& kernel : std::get<FusedStep>(step.work).kernels) {
    launches.all.push_back(fused_launch(kernel, context));
    launches.all.back().is_beside_last = launches.all.size() > 1;
  }
  return launches;
}

struct LaunchDraft final : Draft {
  explicit LaunchDraft(Launches given) : launches(std::move(given)) {}
  std::size_t scratch_bytes() const override { return launches.scratch_bytes; }

  Launches launches;
};

class VulkanProgram final : public LoadedProgram {
 public:
  VulkanProgram(Gpu& gpu, const Program& program) : gpu_(gpu), program_(program) {
    const std::size_t cancellable = cancellable_steps(program);
    std::vector<std::size_t> first_tasks = {0};
    // The steps before this one are known to have ended.
    int first_running = 0;
    for (std::size_t index = 0; const Step& step : program.steps) {
      if (step.like >= 0) {
        for (std::size_t earlier = first_tasks[step.like]; earlier < first_tasks[step.like + 1]; ++earlier) {
          for (Word& word : tasks_.emplace_back(Task(tasks_[earlier])).words)
            word.buffer = counterpart(program.steps[step.like], step, word.buffer);
        }
      } else {
        add_tasks(step, program.drafts.empty()
                            ? launches_of(gpu, program, step)
                            : static_cast<const LaunchDraft&>(*program.drafts[index]).launches);
      }
      for (std::size_t position = first_tasks.back(); position < tasks_.size(); ++position) {
        Task& task = tasks_[position];
        if (position == first_tasks.back())
          task.is_beside_last = step.after.empty() || std::ranges::max(step.after) < first_running;
        if (!task.is_beside_last) first_running = static_cast<int>(index);
        task.may_be_cancelled = index + 1 < cancellable;
      }
      ++index;
      first_tasks.push_back(tasks_.size());
    }
  }

  std::unique_ptr<Runner> make_runner() const override {
    return vulkan::make_runner(gpu_, tasks_, program_.checks);
  }

 private:
  void add_tasks(const Step& step, const Launches& launches) {
    check_cancelled();
    try {
      for (const Launch& launch : launches.all) tasks_.push_back(Task::of(gpu_, launch));
    } catch (const Error& error) {
      throw step.origin->error(error);
    }
  }

  Gpu& gpu_;
  const Program& program_;
  std::vector<Task> tasks_;
};

class VulkanBackend final : public Backend {
 public:
  explicit VulkanBackend(Gpu& gpu) : gpu_(gpu) {}

  bool claims(const Call& call) const override {
    if (is_time_loop(call.op()) || is_time_loop_gradient(call.op()))
      return claims_time_loop(call, abilities_);
    if (call.node().is_one_of({Op::hamming_rows, Op::hamming_top_k})) return claims_hamming(call);
    if (call.node().is(Op::max_pool)) return claims_max_pool(call);
    return call.node().op->kind == OpKind::contract && claims_contraction(call);
  }

  std::optional<Tensors> rewrite(const Call& call,
                                 const std::function<bool(const Tensor&)>& is_weight) const override {
    const Node& node = call.node();
    if (node.is_one_of({Op::contract, Op::quantized_matmul, Op::convolution}))
      return rewrite_product(call, abilities_, is_weight);
    if (node.is(Op::attention)) return rewrite_attention(call, abilities_);
    if (node.is(Op::top_k_rows)) return fuse_hamming_top_k(call);
    if (node.is(Op::concat)) return concat_in_memory_order(call);
    if (!node.is(Op::scatter_add) || !is_half(call.dtype(0))) return std::nullopt;
    return apply(Op::scatter_add, {widened(call[0]), call[1], widened(call[2])}, node.attributes).to(call[0]);
  }

  bool joins_neighbours(const OpenContraction& product) const override {
    return vulkan::joins_neighbours(product, abilities_);
  }
  bool merges_all_projections() const override { return true; }
  bool widens_as_it_reads() const override { return true; }
  bool overlaps_steps() const override { return true; }
  std::size_t smallest_reused_bytes() const override { return std::size_t{64} << 10; }
  std::size_t alignment() const override { return vector_bytes; }

  int64_t reduction_parts(int64_t rows, int64_t extent, bool columns_are_contiguous) const override {
    return vulkan::reduction_parts(rows, extent, columns_are_contiguous);
  }
  int64_t contraction_parts(int64_t results, int64_t depth) const override {
    return vulkan::contraction_parts(results, depth);
  }

  std::unique_ptr<const Draft> draft(const Program& program, const Step& step) const override {
    return std::make_unique<LaunchDraft>(launches_of(gpu_, program, step));
  }
  std::unique_ptr<LoadedProgram> load(const Program& program) const override {
    return std::make_unique<VulkanProgram>(gpu_, program);
  }

 private:
  Gpu& gpu_;
  const Abilities& abilities_ = gpu_.facts().abilities;
};

}  // namespace

bool is_vulkan(const DeviceDriver& device) { return device.name().starts_with("vulkan"); }
std::unique_ptr<Backend> make_backend(DeviceDriver& device) {
  return std::make_unique<VulkanBackend>(static_cast<Gpu&>(device));
}

}  // namespace plait::detail::vulkan
