#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "plait/graph.hpp"

namespace plait::onnx {

struct LoadOptions {
  /// Makes parameters of the floating-point weights. Running statistics become state; masks and scalars stay
  /// constant.
  bool trainable = false;
  /// The type that the model's `f32` matrix products and convolutions take their operands in. Their
  /// results stay in it through a bias, ReLU, max pooling and sums of such results. Everything else,
  /// inputs and outputs included, keeps its type.
  std::optional<DType> precision = {};
};

/// An imported model: compile its outputs, or build further on them.
struct Model {
  Graph graph;
  /// In the file's order and under its names. Inputs that have an initializer are weights, and left out.
  std::vector<Tensor> inputs = {};
  std::vector<Tensor> outputs = {};
};

/// Imports an ONNX file. Weights are mapped, so the file must not change while the graph lives. A model with
/// operators that Plait lacks is refused with a list of them all.
Model load(const std::filesystem::path& path, const LoadOptions& options = {});
/// Imports a serialised model that has no external data. The bytes are copied.
Model load(std::span<const std::byte> bytes, const LoadOptions& options = {});

}  // namespace plait::onnx
