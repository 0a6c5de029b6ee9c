#include "backends/cuda/kernel_table.hpp"

#include <algorithm>

#include "backends/cuda/attention/attention.hpp"
#include "backends/cuda/convolution/winograd.hpp"
#include "backends/cuda/matmul/levels.hpp"
#include "backends/cuda/matmul/quantized.hpp"
#include "backends/cuda/vendor/library_fft.hpp"
#include "ops/math/cumulative.hpp"

namespace plait::detail::cuda {
namespace {

bool always(const Call& /*call*/, const Gpu& /*gpu*/) { return true; }
bool has_packed_weights(const Call& call, const Gpu& /*gpu*/) { return call->has("is_packed"); }

template <bool (*accepts)(const Call&)>
bool on_any_gpu(const Call& call, const Gpu& /*gpu*/) {
  return accepts(call);
}

Launches reinterpret_launches(const CallStep& step, const StepContext& context) {
  const BufferView& result = step.outputs[0];
  const DType bits = unsigned_type(result.dtype);
  return {{copy_launch({step.inputs[0].buffer, bits, result.window}, {result.buffer, bits, result.window},
                       context.hardware)}};
}

Launches selection_launches(const CallStep& step, const StepContext& context) {
  return (is_nearly_a_sort(step) ? sort_launches : top_k_rows_launches)(step, context);
}

constexpr auto kernels = std::to_array<HandKernel>({
    {Op::attend, always, attention_launches, library_attention},
    {Op::attend_backward, always, attention_gradient_launches, library_attention},
    {Op::convolve_to_filter, always, nullptr, library_convolution_gradient},
    {Op::convolve_to_image, always, nullptr, library_convolution_gradient},
    {Op::cumulative_max, on_any_gpu<Cumulation::is_claimable>, cumulative_launches},
    {Op::cumulative_min, on_any_gpu<Cumulation::is_claimable>, cumulative_launches},
    {Op::cumulative_product, on_any_gpu<Cumulation::is_claimable>, cumulative_launches},
    {Op::cumulative_sum, on_any_gpu<Cumulation::is_claimable>, cumulative_launches},
    {Op::eliminate, always, eliminate_launches},
    {Op::expand_levels, always, expand_levels_launches},
    {Op::fft_rows, has_library_fft, nullptr, library_fft},
    {Op::gru_loop, has_recurrent_kernel, recurrent_launches},
    {Op::gru_loop_gradient, has_recurrent_kernel, recurrent_launches},
    {Op::hamming_rows, always, hamming_launches},
    {Op::hamming_top_k, always, hamming_top_k_launches},
    {Op::irfft_rows, has_library_fft, nullptr, library_fft},
    {Op::lstm_loop, has_recurrent_kernel, recurrent_launches},
    {Op::lstm_loop_gradient, has_recurrent_kernel, recurrent_launches},
    {Op::max_pool, always, max_pool_launches},
    {Op::max_pool_gradient, always, max_pool_gradient_launches},
    {Op::quantized_matmul, has_packed_weights, quantized_matmul_launches},
    {Op::reinterpret, always, reinterpret_launches},
    {Op::rfft_rows, has_library_fft, nullptr, library_fft},
    {Op::rnn_loop, has_recurrent_kernel, recurrent_launches},
    {Op::rnn_loop_gradient, has_recurrent_kernel, recurrent_launches},
    {Op::scatter_add, always, scatter_add_launches},
    {Op::scatter_rows, on_any_gpu<is_order_free_scatter>, scatter_rows_launches},
    {Op::suppress_boxes, always, suppression_launches},
    {Op::top_k_rows, always, selection_launches},
    {Op::winograd_gather, always, winograd_launches},
    {Op::winograd_spread, always, winograd_launches},
});

}  // namespace

const HandKernel* find_kernel(Op op) {
  const auto* found = std::ranges::find(kernels, op, &HandKernel::op);
  return found == kernels.end() ? nullptr : found;
}

}  // namespace plait::detail::cuda
