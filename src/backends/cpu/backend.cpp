#include "backends/cpu/backend.hpp"

#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "backends/cpu/rewrites.hpp"
#include "backends/cpu/support/machine.hpp"
#include "backends/cpu/support/task.hpp"
#include "core/process/cancellation.hpp"
#include "ir/limits.hpp"

namespace plait::detail::cpu {
namespace {

std::unique_ptr<Task> make_task(const Step& step, int threads) {
  if (const auto* fused = std::get_if<FusedStep>(&step.work)) return make_fused_task(*fused, threads);
  if (const auto* contraction = std::get_if<ContractionStep>(&step.work)) {
    if (contraction->dtype == f64) return make_wide_product_task(*contraction, threads);
    if (contraction->packing) return make_narrow_product_task(*contraction, threads);
    if (!contraction->form) return make_contraction_task(*contraction, threads);
    if (contraction->dtype == i32) return make_integer_winograd_task(*contraction, threads);
    return make_stencil_task(Stencil::of(*contraction->form), *contraction, threads);
  }
  const auto& call = std::get<CallStep>(step.work);
  const HandKernel* kernel = find_kernel(call.op->id);
  if (kernel == nullptr) fail("the CPU back end has no kernel for {}", call.op->id);
  return kernel->make(call, threads);
}

/// Tasks keep tables as long as their operands' axes. A file that is being loaded pays for them. A plan does
/// not, since its caller chose the shapes.
void pay_for_tables(const Step& step) {
  const auto pay = [](int64_t entries) {
    const std::size_t bytes = std::min(entries, int64_t{1} << 37) * sizeof(int64_t);
    Allowance::extend(bytes);
    Allowance::spend(bytes);
  };
  if (const auto* product = std::get_if<ContractionStep>(&step.work)) {
    pay(product->rows() + 2 * product->depth() + product->columns() +
        product->rows() / 512 * product->columns());
  } else if (const auto* call = std::get_if<CallStep>(&step.work)) {
    for (const std::vector<BufferView>* views : {&call->inputs, &call->outputs}) {
      for (const BufferView& view : *views) std::ranges::for_each(view.window.shape, pay);
    }
  }
}

struct TaskDraft final : Draft {
  explicit TaskDraft(std::unique_ptr<Task> made) : task(std::move(made)) {}
  std::size_t scratch_bytes() const override { return task->scratch_bytes(); }

  std::unique_ptr<Task> task;
};

/// A shorter step ends soon enough even if the guess is far off, and should not pay for polling.
constexpr double shortest_polled_seconds = 0.025;

class CpuProgram final : public LoadedProgram {
 public:
  CpuProgram(const Program& program, int threads)
      : program_(program), cancellable_steps_(cancellable_steps(program)), entries_(program.steps.size()) {
    for (std::size_t i = 0; const Step& step : program.steps) {
      Entry& entry = entries_[i];
      if (step.like >= 0) {
        entry.task = entries_[step.like].task;
      } else {
        check_cancelled();
        entry.task = program.drafts.empty() ? tasks_.emplace_back(make_task(step, threads)).get()
                                            : static_cast<const TaskDraft&>(*program.drafts[i]).task.get();
        reserve_threads(entry.task->threads());
      }
      ++i;
      entry.is_polled = i < cancellable_steps_ && entry.task->seconds() > shortest_polled_seconds;
    }
    for (auto i = entries_.size(); i-- > 1;) {
      const Step &step = program.steps[i], &first = step.like < 0 ? step : program.steps[step.like];
      const auto* product = std::get_if<ContractionStep>(&first.work);
      const bool has_weights = product != nullptr && product->packed_width != 0 && !product->packing;
      entries_[i - 1].next_with_weights = has_weights ? entries_[i].task : entries_[i].next_with_weights;
      entries_[i - 1].next_weights =
          has_weights ? counterpart(first, step, product->b.buffer) : entries_[i].next_weights;
    }
  }

  std::unique_ptr<Runner> make_runner() const override { return std::make_unique<CpuRunner>(*this); }

 private:
  struct Entry {
    const Task* task = nullptr;
    /// Whether it can be abandoned halfway. The first step that writes a variable cannot.
    bool is_polled = false;
    const Task* next_with_weights = nullptr;
    int next_weights = -1;
  };

  class CpuRunner final : public Runner {
   public:
    explicit CpuRunner(const CpuProgram& loaded)
        : loaded_(loaded), aliases_(loaded.program_.buffers.size()) {}
    void run(std::span<std::byte* const> addresses) override { loaded_.run(addresses, aliases_); }

   private:
    const CpuProgram& loaded_;
    std::vector<std::byte*> aliases_;
  };

  /// A step that is like an earlier one runs that one's task, which finds the step's buffers in `aliases`
  /// under the numbers that it knows.
  void run(std::span<std::byte* const> addresses, std::span<std::byte*> aliases) const {
    Fault fault;
    const std::size_t watched = entries_.size() > 1 && is_cancellable() ? cancellable_steps_ : 0;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (i < watched && i != 0) check_cancelled();
      const Step& step = program_.steps[i];
      const Entry& entry = entries_[i];
      if (step.like >= 0) {
        const Step& first = program_.steps[step.like];
        for (std::size_t k = 0; k < step.reads.size(); ++k)
          aliases[first.reads[k]] = addresses[step.reads[k]];
        for (std::size_t k = 0; k < step.writes.size(); ++k)
          aliases[first.writes[k]] = addresses[step.writes[k]];
      }
      Frame frame = {step.like < 0 ? addresses : aliases,
                     program_.checks,
                     step.scratch < 0 ? nullptr : addresses[step.scratch],
                     &fault,
                     entry.next_with_weights,
                     entry.next_weights < 0 ? nullptr : addresses[entry.next_weights]};
      std::optional<CancelPoll> poll;
      if (entry.is_polled && is_cancellable()) frame.poll = &poll.emplace();
      entry.task->run(frame);
      if (fault.check >= 0) throw program_.checks[fault.check].error(fault.index);
    }
  }

  const Program& program_;
  std::size_t cancellable_steps_;
  /// Unless the program has its drafts.
  std::vector<std::unique_ptr<Task>> tasks_;
  /// By step.
  std::vector<Entry> entries_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options) : threads_(std::min(options.threads, most_threads)) {
    instruction_set();  // Reports a bad PLAIT_CPU_TARGET at once.
  }

  bool claims(const Call& call) const override {
    if (call.node().op->kind == OpKind::contract) return suits_matrix_kernel(call);
    const HandKernel* kernel = find_kernel(call.op());
    return kernel != nullptr && kernel->accepts(call);
  }
  std::optional<Tensors> rewrite(const Call& call,
                                 const std::function<bool(const Tensor&)>& is_weight) const override {
    return suit_to_kernels(call, is_weight);
  }
  bool fuses_epilogue(DType dtype) const override { return dtype == f32 || dtype == i32; }
  bool multiplies_integers() const override { return true; }
  bool has_cheap_epilogues() const override { return true; }
  bool splits_wide_losses() const override { return true; }

  // Both aim at a few dozen pieces of work, enough for the cores of a large machine.
  int64_t reduction_parts(int64_t rows, int64_t extent, bool columns_are_contiguous) const override {
    const int64_t pieces = columns_are_contiguous ? ceil_div(rows, 512) : rows;
    return pieces >= 16 ? 1 : std::min({rows * extent / pieces / 32768, extent / 32, 64 / pieces});
  }
  int64_t contraction_parts(int64_t results, int64_t depth) const override {
    return results <= 32768 && depth >= 8192 ? std::min<int64_t>(depth / 1024, 16) : 1;
  }

  double seconds(const Step& step) const override { return make_task(step, threads_)->seconds(); }
  std::unique_ptr<const Draft> draft(const Program& /*program*/, const Step& step) const override {
    pay_for_tables(step);
    return std::make_unique<TaskDraft>(make_task(step, threads_));
  }
  bool drafts_from_step_alone() const override { return true; }
  std::unique_ptr<LoadedProgram> load(const Program& program) const override {
    return std::make_unique<CpuProgram>(program, threads_);
  }

 private:
  int threads_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  return std::make_unique<CpuBackend>(options);
}

}  // namespace plait::detail::cpu
