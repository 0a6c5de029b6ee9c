#pragma once

#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {

/// For a trainable import: decides which initializers become variables, by what they hold and who reads them.
class Weights {
 public:
  explicit Weights(Graph graph) : graph_(std::move(graph)) {}

  void add(const Tensor& initializer, std::string_view name);
  /// Replaces those of a node's inputs that it uses as weights or as running statistics.
  void substitute(const Operator& reader, const NodeProto& node, std::vector<Tensor>& inputs);

 private:
  struct Weight {
    std::string_view name;
    /// Made on first use.
    Tensor parameter = {};
    bool is_mask = false;
  };
  Tensor variable(std::string_view name, const Array& value, bool trainable) const;

  Graph graph_;
  ValueMap<Weight> weights_;
};

}  // namespace plait::detail::onnx
