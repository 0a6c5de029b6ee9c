#pragma once

#include "backends/cuda/steps.hpp"
#include "ir/operation.hpp"

// Quantised weights for the tensor cores. One buffer of words holds them, for a few rows and for many.
//
// First come the unsigned levels, a line for each column, padded to whole spans. Word `p` of each 16 bytes
// has levels `2p` and `2p + 1` of every 8, in its low and its high half. Then come the parameters, by span
// and by column: the scales of the span's groups, and any zero points.
//
// "expand_levels"  (that buffer, scales? [N], x) {the format, columns, depth} -> the weights [N,K]
//     `x` is there so that each run makes them anew, just before its product, and none are kept.
namespace plait::detail::cuda {

inline constexpr int64_t span_bytes = 128;

struct LevelFormat {
  /// Of the numbers that are multiplied.
  DType dtype = f16;
  /// 16 for plain weights.
  int64_t bits = 16;
  /// In a span. None if each column has one scale, which is applied afterwards.
  int64_t groups = 0;
  DType parameter = f32;
  bool has_zeros = false;
  int64_t common_zero = 0;

  static LevelFormat of(const Attributes& attributes);
  Attributes attributes() const;
  /// As the members of a struct in a kernel.
  std::string settings() const;

  int64_t span_depth() const { return 8 * span_bytes / bits; }
  int64_t line_bytes(int64_t depth) const { return ceil_div(depth, span_depth()) * span_bytes; }
  int64_t parameter_bytes() const { return groups * (has_zeros ? 2 : 1) * bytes_in(parameter); }
};

/// A "quantized_matmul" on the tensor cores, if its types and blocks suit them.
std::optional<Tensors> with_tensor_core_levels(const Call& call);
Launches expand_levels_launches(const CallStep& step, const StepContext& context);

}  // namespace plait::detail::cuda
