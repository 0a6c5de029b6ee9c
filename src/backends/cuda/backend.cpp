#include "backends/cuda/backend.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "backends/cuda/attention/attention.hpp"
#include "backends/cuda/convolution/convolution.hpp"
#include "backends/cuda/convolution/pooling.hpp"
#include "backends/cuda/driver/kernel_cache.hpp"
#include "backends/cuda/driver/runner.hpp"
#include "backends/cuda/kernel_table.hpp"
#include "backends/cuda/matmul/quantized.hpp"
#include "backends/cuda/matmul/tensor_product.hpp"
#include "backends/cuda/matmul/thin_product.hpp"
#include "backends/cuda/vendor/library_product.hpp"
#include "backends/shared/operands.hpp"
#include "ops/kernel_ops.hpp"

namespace plait::detail::cuda {
namespace {

Launches call_launches(const CallStep& call, const StepContext& context) {
  const HandKernel* kernel = find_kernel(call.op->id);
  if (kernel == nullptr || kernel->launches == nullptr)
    fail("the CUDA back end has no kernel for {}", call.op->id);
  return kernel->launches(call, context);
}

KernelLaunch product_launch(const ContractionStep& step, const StepContext& context) {
  if (runs_by(step, Method::depthwise)) return depthwise_launch(step, Convolution::of(*step.form), context);
  if (runs_by(step, Method::grouped)) return grouped_launch(step, context);
  if (is_thin_product(step))
    return (is_row_product(step, context) ? row_product_launch : thin_product_launch)(step, context);
  if (is_large_product(step, context)) return large_product_launch(step, context);
  return is_tensor_product(step) ? tensor_product_launch(step, context) : contraction_launch(step, context);
}

Launches launches_of(const Step& step, const StepContext& context) {
  if (const auto* call = std::get_if<CallStep>(&step.work)) return call_launches(*call, context);
  if (const auto* product = std::get_if<ContractionStep>(&step.work))
    return {{product_launch(*product, context)}};
  const std::vector<Kernel>& kernels = std::get<FusedStep>(step.work).kernels;
  if (kernels.front().reduced_rank > 0) return {{reduction_launch(kernels.front(), context)}};
  return {elementwise_launches(kernels, context)};
}

/// Has the slices of weights that a kernel wants dense copied once, rather than on every run.
std::optional<Tensors> with_dense_weights(const Call& call,
                                          const std::function<bool(const Tensor&)>& is_weight) {
  std::vector<Tensor> operands = call.operands();
  bool is_changed = false;
  for (Tensor& x : operands) {
    if (!x.is_defined() || !is_weight(x) || count_in(x) < 2 || densely(x).is(x)) continue;
    x = x.contiguous();
    is_changed = true;
  }
  if (!is_changed) return std::nullopt;
  return apply_all(call.op(), operands, call.node().attributes);
}

/// Nothing for a step that Plait's own kernels run.
std::optional<LibraryWork> library_work(const Step& step, const StepContext& context,
                                        const LibraryContext& library) {
  if (!library.gpu.can_run() || std::holds_alternative<FusedStep>(step.work)) return std::nullopt;
  const Gpu::Scope scope(library.gpu);
  if (const auto* product = std::get_if<ContractionStep>(&step.work)) {
    if (runs_by(*product, Method::library)) return library_convolution(*product, context, library);
    return !is_large_product(*product, context) && suits_library(*product, context.hardware)
               ? library_product(*product, context, library)
               : std::nullopt;
  }
  const auto& call = std::get<CallStep>(step.work);
  const HandKernel* kernel = find_kernel(call.op->id);
  return kernel != nullptr && kernel->library != nullptr ? kernel->library(call, context, library)
                                                         : std::nullopt;
}

/// A step as a library's call, kernels, or the one and then the others.
struct LaunchDraft final : Draft {
  LaunchDraft(const Program& program, const Step& step, const LibraryContext& library) {
    StepContext context = {.hardware = library.gpu.hardware(),
                           .checks = program.checks,
                           .guarded_buffers = guarded_buffers(program, step),
                           .scratch = step.scratch,
                           .buffers = program.buffers,
                           .is_open = step.is_open};
    if (std::optional<LibraryWork> work = library_work(step, context, library)) {
      call = std::move(work->call);
      launches.scratch_bytes = work->scratch_bytes;
      if (work->epilogue) launches.kernels = elementwise_launches({&*work->epilogue, 1}, context);
    } else {
      launches = launches_of(step, context);
    }
    if (launches.scratch_bytes != 0 || step.scratch < 0) return;
    // It will not get the buffer that it was offered.
    const auto is_scratch = [&](const Word& word) { return word.buffer == step.scratch; };
    if (call) std::ranges::replace_if(call->operands, is_scratch, Word());
    for (KernelLaunch& launch : launches.kernels) std::ranges::replace_if(launch.words, is_scratch, Word());
  }
  ~LaunchDraft() override {
    if (is_forked()) std::construct_at(&call);  // Overwritten, and so never destroyed.
  }

  std::size_t scratch_bytes() const override { return launches.scratch_bytes; }

  std::optional<LibraryCall> call;
  Launches launches;
};

class GpuProgram final : public LoadedProgram {
 public:
  GpuProgram(const Program& program, const LibraryContext& library, SpareGraphs& spares)
      : gpu_(library.gpu), program_(program), spares_(spares) {
    std::deque<LaunchDraft> made;
    std::vector<const LaunchDraft*> drafts(program.steps.size());
    std::vector<const KernelSource*> sources;
    for (std::size_t i = 0; i < drafts.size(); ++i) {
      if (program.steps[i].like >= 0) continue;
      drafts[i] = program.drafts.empty() ? &made.emplace_back(program, program.steps[i], library)
                                         : static_cast<const LaunchDraft*>(program.drafts[i].get());
      for (const KernelLaunch& launch : drafts[i]->launches.kernels) sources.push_back(&launch.source);
    }
    const std::vector<Handle> functions = load_kernels(gpu_, sources, library.options.threads);

    std::vector<std::vector<int>> last_tasks;
    std::vector<int> first_tasks = {0};
    auto function = functions.begin();
    for (auto draft = drafts.begin(); const Step& step : program.steps) {
      if (step.like >= 0) {
        for (int task = first_tasks[step.like]; task < first_tasks[step.like + 1]; ++task)
          repeat_task(task, step);
      } else {
        if (const std::optional<LibraryCall>& call = (*draft)->call) tasks_->push_back({*call});
        for (const KernelLaunch& launch : (*draft)->launches.kernels)
          tasks_->push_back({launch.compiled(*function++)});
      }
      std::vector<int> before;
      for (const int earlier : step.after) std::ranges::copy(last_tasks[earlier], std::back_inserter(before));
      last_tasks.push_back(chain_tasks(first_tasks.back(), std::move(before)));
      first_tasks.push_back(static_cast<int>(tasks_->size()));
      ++draft;
    }
    drop_implied_edges(*tasks_);
  }

  ~GpuProgram() override {
    if (is_forked()) std::construct_at(&tasks_);  // Overwritten, and so never destroyed.
  }

  std::unique_ptr<Runner> make_runner() const override {
    return cuda::make_runner(gpu_, tasks_, program_.checks, spares_);
  }

 private:
  /// Adds a task of the step that `step` is like, on its own buffers.
  void repeat_task(int earlier, const Step& step) {
    Task task = {(*tasks_)[earlier].work};
    auto* launch = std::get_if<KernelLaunch>(&task.work);
    for (Word& word : launch != nullptr ? launch->words : std::get<LibraryCall>(task.work).operands)
      word.buffer = counterpart(program_.steps[step.like], step, word.buffer);
    tasks_->push_back(std::move(task));
  }

  /// Puts the tasks from `first` on after those `before` and in order, and gives the ones that end them.
  std::vector<int> chain_tasks(int first, std::vector<int> before) {
    std::vector<int> last;
    for (int index = first; index < std::ssize(*tasks_); ++index) {
      const auto* launch = std::get_if<KernelLaunch>(&(*tasks_)[index].work);
      if (index > first && (launch == nullptr || !launch->is_beside_last)) before = std::exchange(last, {});
      (*tasks_)[index].after = before;
      last.push_back(index);
    }
    return last;
  }

  const Gpu& gpu_;
  const Program& program_;
  SpareGraphs& spares_;
  std::shared_ptr<std::vector<Task>> tasks_ = std::make_shared<std::vector<Task>>();
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(const Gpu& gpu, const BackendOptions& options)
      : gpu_(gpu), library_{gpu, options}, spares_(make_spare_graphs(gpu)) {}

  bool claims(const Call& call) const override {
    for (int input = 0; input < call.size(); ++input) {
      if (call.has(input) && call.count(input) == 0) return false;
    }
    if (call.node().op->kind == OpKind::contract) return is_floating(call.dtype(0));
    const HandKernel* kernel = find_kernel(call.op());
    return kernel != nullptr && kernel->accepts(call, gpu_);
  }

  std::optional<Tensors> rewrite(const Call& call,
                                 const std::function<bool(const Tensor&)>& is_weight) const override {
    const Node& node = call.node();
    const LibraryContext* const library = gpu_.can_run() ? &library_ : nullptr;
    if (node.is_one_of({Op::convolution, Op::convolution_gradient, Op::convolution_transpose}))
      return rewrite_convolution(call, gpu_.hardware(), library);
    if (node.is(Op::attention) || node.is(Op::attention_gradient)) return rewrite_attention(call);
    if (node.is(Op::max_pool) || node.is(Op::max_pool_gradient)) return with_narrow_pool_indices(call);
    if (call.node().op->kind == OpKind::composite && !call.node().op->takes_strides && claims(call))
      return with_dense_weights(call, is_weight);
    if (node.is(Op::concat)) return concat_in_memory_order(call);
    if (node.is(Op::matmul)) return with_whole_depth(call);
    if (node.is(Op::contract) && is_half(call.dtype(0))) return with_depth_major_weights(call, is_weight);
    if (node.is(Op::quantized_matmul) && is_weight(call[1])) return with_packed_weights(call);
    return fuse_hamming_top_k(call);
  }

  bool joins_neighbours(const OpenContraction& product) const override { return is_always_thin(product); }
  bool merges_all_projections() const override { return true; }
  bool widens_as_it_reads() const override { return true; }

  int64_t reduction_parts(int64_t rows, int64_t extent, bool columns_are_contiguous) const override {
    return cuda::reduction_parts(rows, extent, columns_are_contiguous, gpu_.hardware());
  }

  int64_t contraction_parts(int64_t results, int64_t depth) const override {
    return cuda::contraction_parts(results, depth);
  }

  std::unique_ptr<const Draft> draft(const Program& program, const Step& step) const override {
    return std::make_unique<LaunchDraft>(program, step, library_);
  }

  bool overlaps_steps() const override { return true; }
  /// Steps this small leave most of a GPU idle, so they should be free to overlap.
  std::size_t smallest_reused_bytes() const override { return std::size_t{1} << 20; }
  std::size_t alignment() const override { return vector_bytes; }

  std::unique_ptr<LoadedProgram> load(const Program& program) const override {
    return std::make_unique<GpuProgram>(program, library_, *spares_);
  }

 private:
  const Gpu& gpu_;
  LibraryContext library_;
  std::shared_ptr<SpareGraphs> spares_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(DeviceDriver& device, const BackendOptions& options) {
  return std::make_unique<GpuBackend>(dynamic_cast<const Gpu&>(device), options);
}

}  // namespace plait::detail::cuda
