// Running totals. They combine elements that are 1, 2, 4 ... apart, in log2(n) passes.
#include "ops/build.hpp"

namespace plait {

using namespace detail;

namespace {

using Combine = Tensor (*)(const Operand&, const Operand&);

Tensor decompose_cumulative(const Call& call, Combine combine, int identity) {
  const int axis = axis_of(call);
  const int64_t length = call.sizes(0)[axis];
  const auto directed = [&](const Tensor& x) {
    return call->flag("reverse") ? x.slice(axis, {.step = -1}) : x;
  };
  Tensor x = directed(widened(call[0]));
  if (call->flag("exclusive"))
    x = concat({full_like(x.slice(axis, {0, 1}), identity), x.slice(axis, {0, -1})}, axis);
  for (int64_t gap = 1; gap < length; gap *= 2)
    x = concat({x.slice(axis, {0, gap}), combine(x.slice(axis, {0, -gap}), x.slice(axis, {gap}))}, axis);
  return directed(x).to(call[0]);
}

Types infer_cumulative(const Call& call) {
  axis_of(call);
  require(Domain::number, call.type(0));
  return same_as_input(call);
}

Tensor cumulative_sum_gradient(const Backward& node) {
  return cumulative_sum(node.gradient(), axis_of(node), {node->flag("exclusive"), !node->flag("reverse")});
}

Tensor cumulative(std::string_view op, const Tensor& x, int64_t axis, const CumulativeOptions& options,
                  Site site) {
  return apply(op, {x}, {{"axis", axis}, {"exclusive", options.exclusive}, {"reverse", options.reverse}},
               site);
}

}  // namespace

OpTable detail::accumulate_ops() {
  return {
      {.name = "cumulative_sum",
       .signature = "x; axis*: integer, exclusive: flag, reverse: flag, expected?: shape",
       .infer = infer_cumulative,
       .decompose = [](const Call& call) { return decompose_cumulative(call, add, 0); },
       .gradient = cumulative_sum_gradient},
      {.name = "cumulative_product",
       .signature = "x; axis*: integer, exclusive: flag, reverse: flag, expected?: shape",
       .infer = infer_cumulative,
       .decompose = [](const Call& call) { return decompose_cumulative(call, multiply, 1); }},
  };
}

Tensor cumulative_sum(const Tensor& x, std::int64_t axis, const CumulativeOptions& options, Site site) {
  return cumulative("cumulative_sum", x, axis, options, site);
}

Tensor cumulative_product(const Tensor& x, std::int64_t axis, const CumulativeOptions& options, Site site) {
  return cumulative("cumulative_product", x, axis, options, site);
}

}  // namespace plait
