#include "backends/cpu/backend.hpp"

#include "backends/cpu/call_kernels.hpp"
#include "backends/cpu/convolution.hpp"
#include "backends/cpu/gemm.hpp"
#include "backends/cpu/lstm.hpp"
#include "backends/cpu/machine.hpp"
#include "backends/cpu/ordering.hpp"
#include "backends/cpu/quantized.hpp"
#include "backends/cpu/task.hpp"
#include "backends/cpu/tile.hpp"
#include "ops/build.hpp"
#include "ops/cumulative.hpp"
#include "ops/kernel_ops.hpp"
#include "ops/lstm_cell.hpp"

namespace plait::detail::cpu {
namespace {

std::unique_ptr<Task> make_task(const Step& step, int threads) {
  if (const auto* fused = std::get_if<FusedStep>(&step.work)) return make_fused_task(*fused, threads);
  if (const auto* contraction = std::get_if<ContractionStep>(&step.work)) {
    if (contraction->dtype == f64) return make_wide_product_task(*contraction, threads);
    if (!contraction->form) return make_contraction_task(*contraction, threads);
    return make_stencil_task(Stencil::of(*contraction->form), *contraction, threads);
  }
  const auto& call = std::get<CallStep>(step.work);
  const std::string_view name = call.op->name;

  if (name.starts_with("gru_loop")) return make_gru_task(call, threads);
  if (Cumulation::is_one(name)) return make_cumulative_task(call, threads);
  if (name == "top_k_rows" && is_nearly_a_sort(call)) return make_sort_task(call, threads);
  if (const CallKernel* kernel = find_call_kernel(name)) return kernel->make(call, threads);
  if (is_lstm_or_rnn_loop(name)) return make_lstm_task(call, threads);
  if (auto plain = name == "max_pool" ? make_plain_pool_task(call, threads) : nullptr) return plain;
  if (name.starts_with("max_pool")) return make_max_pool_task(call, threads);
  return name == "top_k_rows" ? make_top_k_task(call, threads) : make_scatter_task(call, threads);
}

class CpuProgram final : public LoadedProgram {
 public:
  CpuProgram(const Program& program, int threads) : program_(program) {
    for (const Step& step : program.steps)
      reserve_threads(tasks_.emplace_back(make_task(step, threads))->threads());
    next_with_weights_.resize(tasks_.size());
    for (auto i = tasks_.size(); i-- > 1;)
      next_with_weights_[i - 1] = tasks_[i]->reads_weights() ? tasks_[i].get() : next_with_weights_[i];
  }

  std::unique_ptr<Runner> make_runner() const override { return std::make_unique<CpuRunner>(*this); }

 private:
  class CpuRunner final : public Runner {
   public:
    explicit CpuRunner(const CpuProgram& loaded) : loaded_(loaded) {}
    void run(std::span<std::byte* const> addresses) override { loaded_.run(addresses); }

   private:
    const CpuProgram& loaded_;
  };

  void run(std::span<std::byte* const> addresses) const {
    Fault fault;
    for (std::size_t i = 0; i < tasks_.size(); ++i) {
      const int scratch = program_.steps[i].scratch;
      tasks_[i]->run({addresses, program_.checks, scratch < 0 ? nullptr : addresses[scratch], &fault,
                      next_with_weights_[i]});
      if (fault.check >= 0) throw program_.checks[fault.check].error(fault.index);
    }
  }

  const Program& program_;
  std::vector<std::unique_ptr<Task>> tasks_;
  std::vector<const Task*> next_with_weights_;
};

/// The number of elements in the rows, and in the columns, of a contraction's result.
std::pair<int64_t, int64_t> rows_and_columns(const Call& call) {
  const Shape a = call.sizes(0);
  const int64_t batch_rank = call->integer("batch_rank");
  const int64_t rows_end = std::ssize(a) - call->integer("depth_rank");
  return {element_count(part(a, batch_rank, rows_end)),
          call.result_type().size() / element_count(part(a, 0, rows_end))};
}

/// Whether the depth of a contraction's operand runs along memory. `axis` is the depth's last.
bool has_contiguous_depth(const Tensor& x, int64_t axis) {
  return (node_of(x).is("view") ? window_of(node_of(x)) : Window::dense(sizes_of(x))).strides[axis] == 1;
}

/// A product of one vector with rows that lie along memory is a row of dot products, and needs no packing.
bool is_dot_products(const Call& call) {
  const int64_t depth_rank = call->integer("depth_rank");
  if (call->has("packed_width") || depth_rank == 0) return false;
  const auto [rows, columns] = rows_and_columns(call);
  return columns == 1 ||
         (rows == 1 && has_contiguous_depth(call[1], call->integer("batch_rank") + depth_rank - 1));
}

bool is_pooling(const Node& node) { return node.is("max_pool") || node.is("max_pool_gradient"); }
bool is_recurrent(const Node& node) {
  return node.op->name.starts_with("gru_loop") || is_lstm_or_rnn_loop(node.op->name);
}

/// Whether the pooling kernels' 32-bit coordinates hold every position and every padded coordinate.
bool fits_32_bits(const PoolGeometry& pool) {
  return element_count(pool.input) < (1 << 30) &&
         (pool.output[3] + 16) * pool.strides[3] + pool.kernel[3] * pool.dilations[3] < (1 << 30);
}

/// The same operation on `f32` or 32-bit integers, for the kernels that have no narrow form.
Tensors in_wider_type(const Call& call) {
  const DType narrow = call.dtype(0);
  std::vector<Tensor> operands = call.operands();
  for (Tensor& operand : operands) {
    if (operand.is_defined() && operand.dtype() == narrow) operand = operand.to(held_type(narrow));
  }
  Tensors results = apply_all(call.node().op->name, operands, call.node().attributes);
  for (int i = 0; Tensor & result : results) result = result.to(call.result_type(i++).dtype);
  return results;
}

bool is_worth_packing(const Call& call) {
  const int64_t columns = rows_and_columns(call).second;
  return call.dtype(0) == f32 && call->integer("batch_rank") == 0 && !call->has("packed_width") &&
         call.type(1).size() >= 1024 && columns > 1 && 3 * columns >= gemm().panel_width;
}

/// Whether `(b' @ a')'` would transpose much less as it packs, as with a small batch and weights in training.
bool is_worth_swapping(const Call& call) {
  if (call.dtype(0) != f32 || call->has("packed_width") || call.type(0).rank() != 2 ||
      call.type(1).rank() != 2 || call->integer("batch_rank") != 0 || call->integer("depth_rank") != 1)
    return false;
  const auto [rows, columns] = rows_and_columns(call);
  return has_contiguous_depth(call[1], 0) && columns >= 3 * rows && call.sizes(1)[0] >= 2 * rows &&
         rows >= 32 && 8 * rows >= 7 * round_up(rows, gemm().lanes);
}

/// A short reduction over a middle axis as elementwise work on its slices, so that tiles can span many rows.
std::optional<Tensors> unroll_reduction(const Call& call) {
  const Ints axes = reduced_axes(call);
  if (axes.size() != 1 || call.dtype(0) != f32 || call->flag("is_split")) return std::nullopt;
  const Shape shape = call.sizes(0);
  const int64_t extent = shape[axes[0]], inner = element_count(part(shape, axes[0] + 1));
  if (extent > 16 || inner < 4 || extent * inner > 512 || call.type(0).size() < 8192) return std::nullopt;
  const ScalarOp op = call.node().op->scalar;
  Tensor total = call[0].slice(axes[0], {0, 1});
  for (int64_t i = 1; i < extent; ++i)
    total = apply(to_string(op), {total, call[0].slice(axes[0], {i, i + 1})});
  return total.reshape(call.result_type().shape);
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options) : threads_(std::min(options.threads, most_threads)) {
    instruction_set();  // Reports a bad PLAIT_CPU_TARGET at once.
  }

  bool claims(const Call& call) const override {
    const Node& node = call.node();
    if (const CallKernel* kernel = find_call_kernel(node.op->name)) return kernel->accepts(call);
    if (Cumulation::is_claimable(call)) return true;
    if (node.is("contract") && call.dtype(0) == f64) return !is_dot_products(call);
    if (call.size() == 0 || call.dtype(0) != f32) return false;
    if (is_pooling(node)) return fits_32_bits(PoolGeometry::of(node.attributes));
    // A few steps are faster unrolled: their weights are then packed once, not on every run.
    if (is_recurrent(node)) return call.result_type().sizes()[0] >= 4;
    return node.is("depthwise_stencil") || (node.is("contract") && !is_dot_products(call));
  }

  std::optional<Tensors> rewrite(const Call& call,
                                 const std::function<bool(const Tensor&)>& is_weight) const override {
    const Node& node = call.node();
    if (std::optional<Tensors> fused = fuse_hamming_top_k(call)) return fused;
    if (std::optional<Tensors> sliding = rewrite_sliding(call, is_weight)) return sliding;
    if (node.op->kind == OpKind::reduce) return unroll_reduction(call);
    if (node.is("quantized_matmul") && !call->has("packed_width") && call.dtype(0) != f64)
      return pack_quantized(call);
    if (node.is("top_k_rows") && size_of(call.dtype(0)) < 4) return in_wider_type(call);
    const bool has_f32_kernel = node.is("contract") || node.is("attention") || node.is("scatter_add") ||
                                is_pooling(node) || is_recurrent(node);
    if (has_f32_kernel && is_half(call.dtype(0))) return in_wider_type(call);
    if (node.is("contract") && is_worth_packing(call) && is_weight(call[1]))
      return contract_packed(call, gemm().panel_width);
    if (node.is("contract") && is_worth_swapping(call))
      return contract(call[1].transpose(), call[0].transpose(), 0, 1).transpose();
    return std::nullopt;
  }

  bool fuses_epilogue(const ContractionStep& step) const override { return step.dtype == f32; }

  // Both aim at a few dozen pieces of work, enough for the cores of a large machine.
  int64_t reduction_parts(int64_t rows, int64_t extent, bool columns_are_contiguous) const override {
    const int64_t pieces = columns_are_contiguous ? ceil_div(rows, 512) : rows;
    return pieces >= 16 ? 1 : std::min({rows * extent / pieces / 32768, extent / 32, 64 / pieces});
  }
  int64_t contraction_parts(int64_t results, int64_t depth) const override {
    return results <= 32768 && depth >= 8192 ? std::min<int64_t>(depth / 1024, 16) : 1;
  }

  std::size_t scratch_bytes(const Step& step) const override {
    return make_task(step, threads_)->scratch_bytes();
  }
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
