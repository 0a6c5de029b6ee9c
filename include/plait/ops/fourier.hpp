#pragma once

#include "plait/tensor.hpp"

// Discrete Fourier transforms of any length, with NumPy's conventions.
namespace plait {

/// What a transform of `n` points is divided by: 1, `n`, or `sqrt(n)`.
enum class FftScaling : std::uint8_t { none, size, unitary };

struct FftOptions {
  Axes axes = -1;
  /// The number of points along the last of `axes`. The input is cut, or padded with zeros, to fit.
  std::optional<std::int64_t> length = {};
  /// By default `none` forward and `size` back.
  std::optional<FftScaling> scaling = {};
};

/// The transform of a `complex64` or `f32` tensor, and its inverse.
Tensor fft(const Tensor& x, const FftOptions& options = {}, Site = {});
Tensor ifft(const Tensor& x, const FftOptions& options = {}, Site = {});
/// The transform of an `f32` tensor, with only the first `n / 2 + 1` points along the last of `axes`: the
/// others are their conjugates.
Tensor rfft(const Tensor& x, const FftOptions& options = {}, Site = {});
/// The inverse of `rfft`, as `f32`. An odd `length` must be given.
Tensor irfft(const Tensor& x, const FftOptions& options = {}, Site = {});

}  // namespace plait
