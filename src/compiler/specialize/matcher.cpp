#include "compiler/specialize/matcher.hpp"

#include "ops/build.hpp"

#include <cmath>

namespace plait::detail {

std::optional<Call> Matcher::producer(const Tensor& x, std::optional<Op> op) const {
  const Value value = resolve(x);
  if (pinned_.contains(value) || (op && !value.node->is(*op))) return std::nullopt;
  return Call(graph_, *value.node);
}

Value Matcher::resolve(const Tensor& x) const {
  Value value = value_of(x);
  while (value.node->is(Op::identity) && !pinned_.contains(value)) value = value.node->inputs[0];
  return value;
}

std::optional<double> Matcher::number_in(const Tensor& x) const {
  std::optional<Call> call = producer(x);
  if (!call || count_in(x) != 1) return std::nullopt;
  const Node& node = call->node();
  if (node.is(Op::constant)) return node.attributes.array().item<double>();
  std::optional<double> number;
  if (node.op->window || node.is(Op::cast)) {
    number = call->count(0) == 1 ? number_in((*call)[0]) : listed_number(*call);
  } else if (node.is(Op::sqrt) && is_floating(x.dtype())) {
    // Exporters work out attention's scale from the width of its heads.
    if ((number = number_in((*call)[0]))) number = std::sqrt(*number);
  } else if (node.is(Op::divide) && is_floating(x.dtype()) && node.inputs[0].node->is(Op::constant)) {
    const std::optional<double> above = number_in((*call)[0]), below = number_in((*call)[1]);
    if (above && below) number = *above / *below;
  }
  return number ? std::optional(scalar_array(*number, x.dtype()).item<double>()) : std::nullopt;
}

std::optional<double> Matcher::listed_number(const Call& part) const {
  const std::optional<Call> list =
      part.size() == 1 && part.dtype(0) == i64 ? producer(part[0]) : std::nullopt;
  if (!list || !list->node().is_one_of({Op::constant, Op::lengths})) return std::nullopt;
  const Length place = part.node().op->window(part).offset;
  if (!place.is_fixed()) return std::nullopt;
  const Length entry = list->node().is(Op::lengths)
                           ? (*list)->lengths("values")[place.sample()]
                           : static_cast<const int64_t*>((*list)->array().data())[place.sample()];
  return entry.is_fixed() ? std::optional(static_cast<double>(entry.sample())) : std::nullopt;
}

std::optional<Tensor> Matcher::base_of(const Tensor& result, double exponent) const {
  const std::optional<Call> call = producer(result);
  if (!call || call->size() == 0) return std::nullopt;
  const Node& node = call->node();
  if (node.is(Op::reciprocal)) return base_of((*call)[0], -exponent);
  if (node.is(Op::divide) && number_in((*call)[0]) == 1.0) return base_of((*call)[1], -exponent);
  const bool squares =
      node.is(Op::square) || (node.is(Op::multiply) && resolve((*call)[0]) == resolve((*call)[1]));
  const std::optional<double> own = node.is(Op::power)   ? number_in((*call)[1])
                                    : squares            ? 2
                                    : node.is(Op::sqrt)  ? 0.5
                                    : node.is(Op::rsqrt) ? -0.5
                                                         : 0;
  return own == exponent ? std::optional((*call)[0]) : std::nullopt;
}

}  // namespace plait::detail
