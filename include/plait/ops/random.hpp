#pragma once

#include "plait/graph.hpp"
#include "plait/tensor.hpp"

// Random numbers are a pure function of a state, `u64[2]`: the key and the stream of Philox4x32-10. One state
// gives the same integers on every device, and floating point that agrees within rounding.
namespace plait {

/// A state that differs in every run, and from that of every other call. It is kept in a new variable, keyed
/// by `Graph::next_seed`.
Tensor random_state(const Graph& graph, Site = {});
/// The state with the next stream, for an independent draw.
Tensor next_random_state(const Tensor& state, Site = {});

/// The generator's `u32` words, in row-major order.
Tensor random_bits(const Tensor& state, const ShapeOperand& shape, Site = {});

struct UniformOptions {
  double low = 0;
  double high = 1;
  /// Floating point or an integer type.
  DType dtype = f32;
};

/// From `low` up to, but without, `high`.
Tensor random_uniform(const Tensor& state, const ShapeOperand& shape, const UniformOptions& options = {},
                      Site = {});

struct NormalOptions {
  double mean = 0;
  double deviation = 1;
  DType dtype = f32;
};

Tensor random_normal(const Tensor& state, const ShapeOperand& shape, const NormalOptions& options = {},
                     Site = {});
/// The part of that distribution from `low` to `high` deviations from the mean. It must reach within 6 of
/// them.
Tensor random_truncated_normal(const Tensor& state, const ShapeOperand& shape, double low = -2,
                               double high = 2, const NormalOptions& options = {}, Site = {});

}  // namespace plait
