// Decides which kernel runs a product, and brings its operands into that form.
#include "backends/vulkan/products/products.hpp"

#include <algorithm>

#include "backends/gpu/convolution.hpp"
#include "backends/shared/operands.hpp"
#include "backends/vulkan/products/factors.hpp"

namespace plait::detail::vulkan {
namespace {

/// With fewer weights, a launch is all that a product costs.
constexpr int64_t least_thin_weights = 1 << 14;

std::optional<Tensors> as_own_convolution(const Call& call) {
  const DType dtype = call.dtype(0);
  if (!is_floating(dtype) || call.count(0) == 0 || call.count(1) == 0) return std::nullopt;
  ConvolutionBuilder problem(call[0], call[1], call.node().attributes);
  const auto& geometry = problem.geometry;
  if (problem.is_matrix_product() || element_count(part(geometry.filter, 1)) > deepest_contraction)
    return std::nullopt;
  const bool is_flat = geometry.image.size() == 4;
  if (problem.is_depthwise() && geometry.groups() == geometry.filter[0] && is_flat &&
      geometry.filter[1] * geometry.filter[2] <= 1 << 14)
    return problem.convolve(Method::depthwise, call[2]);
  if (geometry.groups() > 1) return std::nullopt;
  if (is_half(dtype) && is_flat) problem.pad_channels();
  return problem.convolve(Method::product, call[2]);
}

std::optional<Tensors> with_packed_levels(const Call& call, const Abilities& abilities) {
  if (call.dtype(0) == f64 || call.count(0) == 0 || call.sizes(1)[0] > deepest_contraction)
    return std::nullopt;
  const bool rounds =
      call.dtype(0) == f32 && call->flag("rounds_activations") && abilities.has_matrices(bf16);
  const std::optional<PackedLevels> levels = PackedLevels::of(call, rounds ? bf16 : call.dtype(0));
  return levels ? std::optional<Tensors>(levels->product(call)) : std::nullopt;
}

bool is_thin(const ContractionStep& step, const Abilities& abilities) {
  const DType dtype = factor_type(step);
  const auto has_vectors = [&](const ContractionStep::Factor& factor) {
    return factor.depth.shape.size() == 1 && runs_along_depth(factor, lanes_of(dtype));
  };
  return !step.form && dtype != f64 && step.batches() == 1 &&
         step.rows() <= (abilities.has_matrices(dtype) ? 4 : 8) && has_vectors(step.a) &&
         (step.packing || has_vectors(step.b)) && step.columns() * step.depth() >= least_thin_weights;
}

}  // namespace

std::optional<Tensors> rewrite_product(const Call& call, const Abilities& abilities,
                                       const std::function<bool(const Tensor&)>& is_weight) {
  if (call.node().is(Op::convolution)) return as_own_convolution(call);
  if (call.node().is(Op::quantized_matmul))
    return is_weight(call[1]) ? with_packed_levels(call, abilities) : std::nullopt;
  return is_floating(call.dtype(0)) ? with_depth_major_weights(call, is_weight) : std::nullopt;
}

bool claims_contraction(const Call& call) {
  if (!is_floating(call.dtype(0)) || call.count(0) == 0 || call.count(1) == 0) return false;
  if (!call.node().is(Op::contract) || call->has("packed_width")) return true;
  const Lengths a = call.lengths(0);
  const int64_t batch_rank = call->integer("batch_rank"),
                rows_end = std::ssize(a) - call->integer("depth_rank");
  if (part(a, rows_end).product() > deepest_contraction ||
      call.result_type().count() == part(a, 0, rows_end).product())
    return false;
  // A product of one row or column fills no tile. As sums of products it reads its matrix once all the same.
  return part(a, batch_rank, rows_end).product() != 1 ||
         (batch_rank == 0 && call.type(1).rank() == 2 && window_in_memory(call[1]).strides[0] == 1 &&
          call.count(1) >= least_thin_weights && call.lengths(1)[0].fixed_factor() % half_lanes == 0);
}

bool joins_neighbours(const OpenContraction& step, const Abilities& abilities) {
  const std::optional<ContractionStep> fixed = as_fixed(step);
  // A prologue's row lies in shared memory as padded `f32`, beside the sums. Results pass through there in 32
  // bits.
  return fixed && is_thin(*fixed, abilities) && bytes_in(step.epilogue.instructions.back().dtype) <= 4 &&
         5 * fixed->depth() + (12 << 10) <= abilities.shared_bytes;
}

int64_t contraction_parts(int64_t results, int64_t depth) {
  constexpr int64_t results_to_fill = 1 << 18, shallowest_part = 1024;
  return std::max<int64_t>(std::min(results_to_fill / results, depth / shallowest_part), 1);
}

Launch contraction_launch(const ContractionStep& step, const StepContext& context) {
  if (runs_by(step, Method::depthwise)) return depthwise_launch(step, context);
  if (is_thin(step, context.abilities)) return thin_product_launch(step, context);
  return (context.abilities.has_matrices(factor_type(step)) ? matrix_product_launch : tiled_product_launch)(
      step, context);
}

}  // namespace plait::detail::vulkan
