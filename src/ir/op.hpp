#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Every operation, by the folder that defines it. Files hold the names, never the numbers.
// clang-format off
#define PLAIT_OPERATIONS(X) \
  /* The graph itself */ \
  X(constant) X(custom_gradient) X(empty) X(gradients) X(identity) X(input) X(lengths) X(none) X(prepared) \
  X(marked_product) X(recomputed) X(stop_gradient) X(variable) X(write) \
  /* ops/math */ \
  X(abs) X(acos) X(acosh) X(add) X(all) X(any) X(argmax) X(argmin) X(asin) X(asinh) X(atan) X(atan2) \
  X(atanh) X(bitwise_and) X(bitwise_not) X(bitwise_or) X(bitwise_xor) X(cast) X(ceil) X(checked_index) \
  X(clamp) X(clamp_max) X(clamp_min) X(complex) X(contiguous) X(copy) X(cos) X(cosh) X(cumulative_max) \
  X(cumulative_min) X(cumulative_product) X(cumulative_sum) X(dequantize) X(dequantize_by_table) X(divide) \
  X(divide_no_nan) X(equal) X(erf) X(exp) X(exp10) X(exp2) X(fft) X(fft_columns) X(fft_rows) X(floor) \
  X(floor_divide) X(floor_modulo) X(fmax) X(fmin) X(greater) X(greater_equal) X(ifft) X(imag) \
  X(integer_divide) X(irfft) X(irfft_rows) X(is_finite) X(is_inf) X(is_nan) X(keep_if_positive) \
  X(left_shift) X(less) X(less_equal) X(log) X(log10) X(log2) X(logical_and) X(logical_not) X(logical_or) \
  X(logical_xor) X(logsumexp) X(max) X(maximum) X(mean) X(min) X(minimum) X(multiply) X(negate) X(norm2) X(not_equal) \
  X(pack_4bit) X(pairs) X(philox) X(popcount) X(power) X(prod) X(quantize) X(quantize_by_table) \
  X(quantized_matmul) X(quantized_matmul_gradient) \
  X(random_bits) X(random_normal) X(random_truncated_normal) X(random_uniform) X(range_with_zero) X(real) \
  X(reciprocal) X(reinterpret) X(rfft) X(rfft_rows) X(right_shift) X(rint) X(round) X(rsqrt) X(scaled_fft) \
  X(sign) X(signbit) X(sin) X(sinh) X(softplus) X(sqrt) X(square) X(subtract) X(sum) X(tan) X(tanh) \
  X(truncate) X(truncate_divide) X(truncate_modulo) X(unpack_4bit) X(unsigned_popcount) X(variance) \
  X(where) \
  /* ops/shape */ \
  X(batch_to_space) X(broadcast_to) X(chunk) X(concat) X(depth_to_space) X(dynamic_slice) X(expand_dims) \
  X(flatten) X(full_like) X(index) X(iota) X(pad) X(permute) X(positions) X(reshape) X(shape_of) X(slice) \
  X(slice_update) X(space_to_batch) X(space_to_depth) X(split) X(squeeze) X(strided_reshape) X(tile) \
  X(update) X(view) \
  /* ops/index */ \
  X(gather) X(gather_along_axis) X(gather_in_range) X(gather_nd) X(gather_rows) X(hamming_distance) \
  X(hamming_rows) X(hamming_top_k) X(one_hot) X(scatter) X(scatter_add) X(scatter_along_axis) \
  X(scatter_nd) X(scatter_rows) X(sort) X(suppress_boxes) X(top_k) X(top_k_rows) X(unique_positions) \
  /* ops/linalg */ \
  X(band_part) X(contract) X(determinant) X(einsum) X(eliminate) \
  X(integer_convolution) X(integer_matmul) X(inverse) X(matmul) X(sparse_matmul) \
  /* ops/windows */ \
  X(average_pool_2d) X(average_pool_4d) X(col2im) X(convolution) X(convolution_gradient) \
  X(convolution_transpose) X(im2col) X(l2_pool_2d) X(l2_pool_4d) X(max_pool) X(max_pool_2d) \
  X(max_pool_2d_gradient) X(max_pool_4d) X(max_pool_4d_gradient) X(max_pool_gradient) X(resample) \
  X(resize) X(resize_gradient) X(resize_table) X(sample_grid) X(stencil) \
  /* ops/nn */ \
  X(adam) X(adam_with_current_rate) X(attention) X(attention_gradient) X(batch_norm) \
  X(binary_cross_entropy) X(ctc) X(ctc_loss) \
  X(dropout) X(gelu) X(gelu_tanh) X(group_norm) X(layer_norm) X(leaky_relu) \
  X(log_softmax) X(mean_squared_error) X(relu) X(rms_norm) X(rotary_embedding) \
  X(scaled_dot_product_attention) X(sigmoid) X(sigmoid_cross_entropy) X(smooth_l1) X(softmax) \
  X(softmax_cross_entropy) X(standardize) X(standardize_channels) X(swish) \
  /* ops/recurrent */ \
  X(gru) X(gru_gradients) X(gru_loop) X(gru_loop_gradient) X(lstm) X(lstm_loop) X(lstm_loop_gradient) \
  X(rnn) X(rnn_loop) X(rnn_loop_gradient) \
  /* ops/control */ \
  X(all_gather) X(all_reduce) X(branch) X(broadcast_from) X(choice) X(collective) \
  X(custom) X(host_call) X(if_) X(loop) \
  X(placeholder) X(reduce_scatter) X(repeat) X(sharded_top_k) \
  /* The CPU back end's own */ \
  X(attention_backward) X(depthwise_stencil) X(filter_gradient) X(integer_winograd) X(pack_weights) \
  /* The GPU back ends' own */ \
  X(attend) X(attend_backward) X(convolve) X(convolve_to_filter) X(convolve_to_image) \
  X(expand_levels) X(winograd_gather) X(winograd_spread)
// clang-format on

namespace plait::detail {

enum class Op : std::uint16_t {
#define PLAIT_ENUMERATOR(name) name,
  PLAIT_OPERATIONS(PLAIT_ENUMERATOR)
#undef PLAIT_ENUMERATOR
      count
};

/// As files and messages spell it: the enumerator, less the underscore that keeps it from being a keyword.
std::string_view name_of(Op op);
inline std::string to_string(Op op) { return std::string(name_of(op)); }

}  // namespace plait::detail
