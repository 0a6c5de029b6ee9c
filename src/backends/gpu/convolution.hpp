#pragma once

#include "backends/gpu/vectors.hpp"
#include "backends/shared/convolution.hpp"

// Convolutions that pad as they read. They are a GPU's own operations:
//
// "convolve"  (image, filter) -> output
//     A contraction with a `form`, whose "method" says who runs it.
// "convolve_to_image"  (filter, output gradient), "convolve_to_filter"  (image, output gradient)
//     The two gradients, by cuDNN.
namespace plait::detail::gpu {

/// For `depthwise`, the filter is `[kernel..., C]`.
enum class Method : std::uint8_t { library, product, depthwise, grouped };
inline bool runs_by(const ContractionStep& step, Method method) {
  return step.form && step.form->choice<Method>("method") == method;
}

enum class Unknown : std::uint8_t { output, image, filter };

/// It has two or three spatial axes, and dense operands.
template <class Int>
struct BasicConvolution {
  /// `[N, spatial..., C]`, `[O, kernel..., C / groups]` and `[N, spatial..., O]`.
  ListOf<Int> image, filter, output;
  ListOf<Int> strides, dilations, before, after;
  /// Whether all three have their channels second in memory, rather than last.
  bool is_planar = false;

  static BasicConvolution of(const Attributes& attributes);
  Attributes attributes() const;

  Int groups() const { return image.back() / filter.back(); }
  ListOf<Int> padded_image() const;
  /// The shape of the results, as `[batch, rows, columns]`.
  ListOf<Int> space() const;
  /// The axes of an operand in the order that they have in memory.
  Ints memory_order() const;
};
using Convolution = BasicConvolution<int64_t>;
using OpenConvolution = BasicConvolution<Length>;

/// Whether `test` holds for the geometry. The plan then serves all sizes with the same answer.
bool satisfies(const OpenConvolution& geometry, const std::function<bool(const Convolution&)>& test);

/// Builds a convolution or its gradients as those operations. Its tensors have their channels last.
class ConvolutionBuilder : public ConvolutionProblem {
 public:
  OpenConvolution geometry;
  Tensor filter;

  ConvolutionBuilder(const Tensor& x, const Tensor& weight, const Attributes& attributes);

  Tensor weight_to_caller(const Tensor& x) const {
    return without_height(x).permute(inverse_permutation(filter_order()));
  }
  Tensor finished(const Tensor& output, const Tensor& bias) const {
    return to_caller(bias.is_defined() ? output + bias : output);
  }

  bool is_depthwise() const { return geometry.groups() > 1 && geometry.filter.back() == 1; }
  /// Whether it has one tap, one group and no padding.
  bool is_pointwise() const;
  /// Whether its decomposition is a product of two matrices that are already there.
  bool is_matrix_product() const;
  /// For a pointwise one: a window on the image in the caller's layout.
  OpenWindow read_pixels() const;

  Tensor solve(Unknown unknown, const Tensor& first, const Tensor& second,
               Method method = Method::library) const;
  Tensor convolve(Method method, const Tensor& bias) const {
    return finished(solve(Unknown::output, images, filter, method), bias);
  }

  /// Gives the image whole vectors of 16-bit channels.
  void pad_channels();

 private:
  Ints filter_order() const { return joined(Ints{0}, sequence(2, std::ssize(order_)), Ints{1}); }
};

}  // namespace plait::detail::gpu
