#pragma once

#include "ops/build.hpp"
#include "ops/kernel_ops.hpp"

namespace plait::detail {

/// The operands of a "gru_loop", shaped as `GruCell` describes.
struct GruLoop {
  GruCell cell;
  Tensor projected, recurrent, init_state, secondary_bias, mask, lengths;
};

/// The gradients of those operands. `candidate` may be left out, and so may either gradient.
GruLoop gru_loop_gradients(const GruLoop& loop, const Tensor& output, const Tensor& gates, Tensor candidate,
                           const Tensor& output_gradient, const Tensor& state_gradient);

}  // namespace plait::detail
