#pragma once

#include <vector>

#include "backends/cuda/codegen/launch.hpp"
#include "backends/cuda/driver/gpu.hpp"
#include "ir/operation.hpp"

// Each kind of step as kernel launches. These functions are pure: nothing here compiles or runs.
namespace plait::detail::cuda {

/// What a step's kernels depend on, besides the step.
struct StepContext {
  Hardware hardware;
  std::span<const Check> checks = {};
  /// The variables that must not be written once a check has failed.
  std::vector<int> guarded_buffers = {};
  /// The step's working memory.
  int scratch = -1;
  /// The program's, if they are known.
  std::span<const Buffer> buffers = {};
  /// Whether the step will meet other lengths. Each variant of a kernel then costs some run half a second of
  /// compiling, so there should be few.
  bool is_open = false;

  /// Whether no step writes it.
  bool is_settled(int buffer) const {
    return buffer >= 0 && buffer < std::ssize(buffers) && !buffers[buffer].is_written;
  }
};

/// Launches that run one after another, and the working memory that they share.
struct Launches {
  std::vector<KernelLaunch> kernels = {};
  int64_t scratch_bytes = 0;
};

/// For the kernels of a `FusedStep` that reduce nothing.
std::vector<KernelLaunch> elementwise_launches(std::span<const Kernel> kernels, const StepContext& context);
/// Copies between windows of one shape, converting the type.
KernelLaunch copy_launch(const BufferView& from, const BufferView& to, const Hardware& hardware);
KernelLaunch clear_launch(int buffer, int64_t first, int64_t bytes, const Hardware& hardware);

KernelLaunch reduction_launch(const Kernel& kernel, const StepContext& context);
/// Has each block, of `threads`, await the earlier kernels and run a product's prologue. What that stores to
/// `buffer` goes to `array` instead.
void write_prologue(Kernel kernel, int buffer, const std::string& array, int64_t threads,
                    const StepContext& context, KernelWriter& out);
int64_t reduction_parts(int64_t rows, int64_t extent, bool columns_are_contiguous, const Hardware& hardware);

KernelLaunch contraction_launch(const ContractionStep& step, const StepContext& context);
int64_t contraction_parts(int64_t results, int64_t depth);

// The operations of `ops/kernel_ops.hpp`.
Launches scatter_add_launches(const CallStep& step, const StepContext& context);
Launches scatter_rows_launches(const CallStep& step, const StepContext& context);
Launches cumulative_launches(const CallStep& step, const StepContext& context);
Launches eliminate_launches(const CallStep& step, const StepContext& context);
Launches suppression_launches(const CallStep& step, const StepContext& context);
/// Whether an `Op::top_k_rows` keeps so much of each row that sorting all of it is faster.
bool is_nearly_a_sort(const CallStep& step);
Launches sort_launches(const CallStep& step, const StepContext& context);
Launches top_k_rows_launches(const CallStep& step, const StepContext& context);
Launches hamming_launches(const CallStep& step, const StepContext& context);
Launches hamming_top_k_launches(const CallStep& step, const StepContext& context);
Launches max_pool_launches(const CallStep& step, const StepContext& context);
Launches max_pool_gradient_launches(const CallStep& step, const StepContext& context);

/// The time loop of a GRU, an LSTM or an RNN, or its gradient.
Launches recurrent_launches(const CallStep& step, const StepContext& context);
/// Whether those kernels handle its type and the size of its recurrent weight.
bool has_recurrent_kernel(const Call& call, const Gpu& gpu);

/// Whether a "scatter_rows" has checked indices and gives one result in any order, which atomics need.
bool is_order_free_scatter(const Call& call);

}  // namespace plait::detail::cuda
