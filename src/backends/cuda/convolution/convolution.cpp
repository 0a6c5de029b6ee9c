// Decides who runs a convolution, and brings its operands into that form.
#include "backends/cuda/convolution/convolution.hpp"

#include <algorithm>

#include "backends/cuda/convolution/winograd.hpp"
#include "backends/cuda/matmul/tensor_product.hpp"
#include "backends/shared/operands.hpp"

namespace plait::detail::cuda {
namespace {

/// Below this many multiplications, loading cuDNN and giving up the fused epilogue do not pay.
constexpr double least_library_work = 0x1p27;

/// In multiplications of the generated kernel, whose tiles are wasted on narrow groups.
bool has_work(const ConvolutionBuilder& problem, double least) {
  return satisfies(problem.geometry, [least](const Convolution& geometry) {
    const int64_t taps = element_count(part(geometry.filter, 1)) / geometry.filter.back();
    const int64_t channels = std::max<int64_t>(geometry.filter.back(), geometry.groups() > 1 ? 64 : 1);
    return static_cast<double>(element_count(geometry.output)) * static_cast<double>(taps * channels) >=
           least;
  });
}

bool suits_tensor_product(const Convolution& geometry) {
  return geometry.image.size() == 4 && geometry.groups() == 1 && geometry.filter[0] % half_lanes == 0 &&
         std::ranges::max(geometry.padded_image()) < 1 << 30;
}

/// Sets the layout that cuDNN is best in, and tells whether it should compute all of `unknowns`.
bool offer_to_library(ConvolutionBuilder& problem, const std::vector<Unknown>& unknowns,
                      const LibraryContext* library) {
  const DType dtype = problem.images.dtype();
  // Decomposed, the gradient of a depthwise convolution takes a launch for each tap, so cuDNN pays sooner.
  constexpr int depthwise_gradient_discount = 32;
  const double least_work =
      least_library_work / (problem.is_depthwise() && unknowns.size() > 1 ? depthwise_gradient_discount : 1);
  if (library == nullptr || !is_floating(dtype) || !has_work(problem, least_work)) return false;
  // Only the tensor cores gain enough from having the channels last to pay for moving them.
  const bool uses_tensor_cores = is_half(dtype) || (dtype == f32 && library->options.allow_tf32);
  problem.geometry.is_planar =
      (!uses_tensor_cores || problem.is_depthwise()) && !problem.has_contiguous_channels();
  if (std::ranges::all_of(unknowns, [&](Unknown unknown) {
        return satisfies(problem.geometry, [=, library = *library](const Convolution& geometry) {
          return library_convolves(geometry, unknown, dtype, library);
        });
      }))
    return true;
  problem.geometry.is_planar = false;
  return false;
}

bool is_exact_f32(DType dtype, const LibraryContext* library) {
  return dtype == f32 && (library == nullptr || !library->options.allow_tf32);
}

Tensor image_gradient(ConvolutionBuilder& problem, const Tensor& gradient, const LibraryContext* library) {
  // With strides of one, it is a convolution with the filter turned around.
  OpenConvolution turned = problem.geometry;
  std::swap(turned.image, turned.output);
  std::swap(turned.filter.front(), turned.filter.back());
  for (Lengths* padding : {&turned.before, &turned.after}) {
    for (Length& pixels : *padding) pixels = 2 - pixels;
  }
  if (!is_exact_f32(gradient.dtype(), library) || problem.geometry.groups() > 1 ||
      !satisfies(turned, suits_winograd))
    return problem.solve(Unknown::image, problem.filter, gradient);
  const Tensor filter = problem.filter.transpose(0, 3).slice(1, {.step = -1}).slice(2, {.step = -1});
  return by_winograd(turned, gradient, filter, {});
}

Tensor filter_gradient(ConvolutionBuilder& problem, const Tensor& gradient, const LibraryContext* library) {
  const OpenConvolution& geometry = problem.geometry;
  // cuDNN's repeatable engines cannot fill the GPU with a small filter.
  constexpr int64_t least_library_channel_pairs = int64_t{128} * 128;
  const bool is_small = geometry.filter.front() * geometry.filter.back() < least_library_channel_pairs;
  return is_exact_f32(gradient.dtype(), library) && is_small && satisfies(geometry, suits_winograd)
             ? filter_gradient_by_winograd(geometry, problem.images, gradient)
             : problem.solve(Unknown::filter, problem.images, gradient);
}

/// A convolution with one tap, or its gradient, on a copy of just the pixels that it reads. With the channels
/// last, that is a plain matrix product.
Tensors on_copied_pixels(const Call& call, const ConvolutionBuilder& problem, bool moves_channels) {
  const OpenWindow read = problem.read_pixels();
  std::vector<Tensor> operands = call.operands();
  operands[0] = view(call[0], read);
  const auto with_channels_last = [&](const Tensor& x) {
    return problem.to_caller(densely(problem.from_caller(x)));
  };
  const bool is_gradient = call.node().is(Op::convolution_gradient);
  if (moves_channels) operands[0] = with_channels_last(operands[0]);
  if (moves_channels && is_gradient) operands[2] = with_channels_last(operands[2]);
  Tensors results =
      apply_all(call.op(), operands, call.node().attributes.with("strides", Ints{1}).with("is_copied", true));
  if (is_gradient && read.shape != call.lengths(0))
    results[0] = update(zeros(call.graph(), call.type(0)), results[0], read);
  return results;
}

std::optional<Tensors> transposed_by_library(const Call& call, const LibraryContext* library) {
  const std::optional<Attributes> attributes = untransposed_attributes(call);
  if (!attributes || call.result_type().count() == 0) return std::nullopt;
  ConvolutionBuilder problem(uninitialized(call.graph(), call.result_type()), call[1], *attributes);
  // The result does not exist yet, so it follows the layout of the input.
  problem.images = problem.from_caller(call[0]);
  if (!offer_to_library(problem, {Unknown::image}, library)) return std::nullopt;
  return problem.finished(problem.solve(Unknown::image, problem.filter, problem.images), call[2]);
}

}  // namespace

std::optional<Tensors> rewrite_convolution(const Call& call, const Hardware& hardware,
                                           const LibraryContext* library) {
  if (call.count(0) == 0 || call.count(1) == 0) return std::nullopt;
  if (call.node().is(Op::convolution_transpose)) return transposed_by_library(call, library);
  ConvolutionBuilder problem(call[0], call[1], call.node().attributes);
  if (problem.is_matrix_product() || element_count(problem.geometry.output) == 0) return std::nullopt;
  if (problem.is_pointwise() && !problem.has_contiguous_channels() && has_work(problem, least_library_work) &&
      !call->flag("is_copied")) {
    const bool is_exact = is_exact_f32(call.dtype(0), library);
    if (std::ranges::max(problem.geometry.strides.pinned()) > 1 ||
        (is_exact && call.node().is(Op::convolution_gradient)))
      return on_copied_pixels(call, problem, is_exact);
  }
  if (call.node().is(Op::convolution_gradient)) {
    if (!offer_to_library(problem, {Unknown::image, Unknown::filter}, library)) return std::nullopt;
    const Tensor gradient = problem.from_caller(call[2]);
    return Tensors{problem.to_caller(image_gradient(problem, gradient, library)),
                   problem.weight_to_caller(filter_gradient(problem, gradient, library))};
  }
  const auto& geometry = problem.geometry;
  if (problem.is_depthwise() && geometry.groups() == geometry.filter[0] && geometry.image.size() == 4 &&
      is_floating(call.dtype(0))) {
    problem.geometry.is_planar = !problem.has_contiguous_channels();
    return problem.convolve(Method::depthwise, call[2]);
  }
  if (is_exact_f32(call.dtype(0), library) && satisfies(problem.geometry, suits_winograd)) {
    problem.geometry.is_planar = !problem.has_contiguous_channels();
    return problem.to_caller(by_winograd(problem.geometry, problem.images, problem.filter, call[2]));
  }
  if (is_half(call.dtype(0)) && satisfies(geometry, has_narrow_groups))
    return problem.convolve(Method::grouped, call[2]);
  const bool has_own_kernel = is_half(call.dtype(0)) && satisfies(problem.geometry, suits_tensor_product);
  if (!(has_own_kernel && hardware.has_warpgroups()) && offer_to_library(problem, {Unknown::output}, library))
    return problem.convolve(Method::library, call[2]);
  if (!has_own_kernel) return std::nullopt;
  problem.pad_channels();
  return problem.convolve(Method::product, call[2]);
}

}  // namespace plait::detail::cuda
