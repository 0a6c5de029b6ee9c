#include "formats/onnx/weights.hpp"

#include "ir/limits.hpp"

namespace plait::detail::onnx {
namespace {

/// An additive mask holds a huge negative number, and a multiplicative one zeros, ones and nothing else.
bool is_mask(const Array& array) {
  constexpr double huge = 1e4;
  int64_t zeros = 0;
  int64_t ones = 0;
  for (int64_t i = 0, count = array.size(); i < count; ++i) {
    const auto value = scalar_as<double>(load_scalar(array.dtype(), array.data(), i));
    if (value <= -huge) return true;
    zeros += value == 0 ? 1 : 0;
    ones += value == 1 ? 1 : 0;
  }
  return zeros > 0 && ones > 0 && zeros + ones == array.size();
}

}  // namespace

void Weights::add(const Tensor& initializer, std::string_view name) {
  if (is_floating(initializer.dtype())) weights_[value_of(initializer)] = {name};
}

Tensor Weights::variable(std::string_view name, const Array& value, bool trainable) const {
  Allowance::spend(value.size(), Allowance::element_bytes);
  // It keeps the file's name, whichever node reads it first.
  std::string& prefix = Access::graph(graph_)->prefix;
  std::string outer = std::exchange(prefix, "");
  Tensor tensor = graph_.variable(graph_.unique_name(std::string(name)), value, {.trainable = trainable});
  prefix = std::move(outer);
  return tensor;
}

void Weights::substitute(const Operator& reader, const NodeProto& node, std::vector<Tensor>& inputs) {
  for (int position = 0; position < std::min<int64_t>(std::ssize(inputs), reader.settings_from); ++position) {
    Tensor& input = inputs[position];
    const auto entry = weights_.find(value_of(input));
    if (entry == weights_.end()) continue;
    Weight& weight = entry->second;
    const Array& value = node_of(input).attributes.array();
    if (node.type == "BatchNormalization" && position >= 3) {
      // Exporters store equal tensors once, but each layer moves its own statistics.
      input = variable(node.inputs[position], value, false);
    } else if (weight.parameter.is_defined()) {
      input = weight.parameter;
    } else if (value.rank() > 0 && (reader.is_layer || value.size() > 1) && !weight.is_mask) {
      weight.is_mask = is_mask(value);
      if (!weight.is_mask) input = weight.parameter = variable(weight.name, value, true);
    }
  }
}

}  // namespace plait::detail::onnx
