#pragma once

#include <optional>
#include <vector>

#include "plait/tensor.hpp"

// Joining, cutting, repeating and reordering. Reshapes, slices and padding are methods of `Tensor`.
namespace plait {

/// Joins tensors along an axis that they have.
Tensor concat(const std::vector<Tensor>& tensors, std::int64_t axis = 0, Site = {});
/// Joins tensors along a new axis.
Tensor stack(const std::vector<Tensor>& tensors, std::int64_t axis = 0, Site = {});

/// Parts with the given lengths along `axis`. One -1 takes what is left.
std::vector<Tensor> split(const Tensor& x, const std::vector<std::int64_t>& lengths, std::int64_t axis = 0,
                          Site = {});
/// `x` repeated whole, `repeats[k]` times along each axis `k`.
Tensor tile(const Tensor& x, const std::vector<std::int64_t>& repeats, Site = {});
/// `x` with the elements along `axes` in the opposite order.
Tensor reverse(const Tensor& x, const Axes& axes = {}, Site = {});

/// The type and shape of `x`, filled with one number.
Tensor full_like(const Tensor& x, const Operand& value, Site = {});
/// The lengths of the axes, as `i64`.
Tensor shape_of(const Tensor& x, Site = {});

struct BlockOptions {
  /// Whether the elements of one block become neighbours, as in PyTorch's `pixel_unshuffle`. Otherwise the
  /// place in the block varies slowest, as in TensorFlow and by default in ONNX.
  bool pixel_shuffle_order = false;
  /// By default the input's tag, else NCHW.
  std::optional<Layout> layout = {};
};

/// Cuts the spatial axes into blocks and moves the elements of each onto the channels. `block` has one length
/// for each spatial axis, or one for them all.
Tensor space_to_depth(const Tensor& x, const std::vector<std::int64_t>& block,
                      const BlockOptions& options = {}, Site = {});
/// The way back.
Tensor depth_to_space(const Tensor& x, const std::vector<std::int64_t>& block,
                      const BlockOptions& options = {}, Site = {});
/// The same two with the batch in place of the channels.
Tensor space_to_batch(const Tensor& x, const std::vector<std::int64_t>& block,
                      const BlockOptions& options = {}, Site = {});
Tensor batch_to_space(const Tensor& x, const std::vector<std::int64_t>& block,
                      const BlockOptions& options = {}, Site = {});

}  // namespace plait
