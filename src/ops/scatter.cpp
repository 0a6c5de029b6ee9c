// Writing at positions that are data.
#include "plait/ops/scatter.hpp"

#include "ops/build.hpp"

namespace plait {

using namespace detail;

namespace {

using Combine = Tensor (*)(const Operand&, const Operand&);

/// Null for `ScatterMode::set`.
Combine combination_of(const Call& call) {
  constexpr std::array<Combine, 5> by_mode = {nullptr, add, multiply, minimum, maximum};
  const int64_t mode = call->integer("mode");
  if (mode < 0 || mode >= std::ssize(by_mode)) fail("there is no mode {}", mode);
  return by_mode[mode];
}

Types infer_scatter(const Call& call) {
  combination_of(call);
  require(Domain::integer, call.type(1), "the indices");
  const Dims& shape = call.type(0).shape;
  const int axis = axis_of(call);
  require_type(call, 2, "the updates", call.dtype(0),
               joined(part(shape, 0, axis), call.type(1).shape, part(shape, axis + 1)));
  return same_as_input(call);
}

/// For each of `length` targets, the position of its last entry in `sorted`, or -1.
Tensor last_positions(const Tensor& sorted, int64_t length) {
  const Graph graph = sorted.graph();
  const int64_t count = sorted.dim(0).size();
  const Tensor is_last =
      concat({sorted.slice(0, {0, -1}) != sorted.slice(0, {1}), graph.full({1}, true, boolean)});
  const DType exact = count < 1 << 24 ? f32 : f64;
  const Tensor marks = where(is_last, graph.iota({count}, 0, exact) + 1, 0);
  return scatter_add(graph.full({length}, 0, exact), sorted, marks, 0).to(i64) - 1;
}

/// Sorting brings the updates of one target together. They are folded into the last, which is then gathered.
Tensor decompose_scatter(const Call& call) {
  const int64_t count = call.type(1).size();
  if (count == 0) return call[0];
  const Shape shape = call.sizes(0);
  const int axis = axis_of(call);
  const int64_t outer = element_count(part(shape, 0, axis));
  const int64_t inner = element_count(part(shape, axis + 1));
  const Tensor x = call[0].reshape({outer, shape[axis], inner});
  const Tensor indices = checked_index(call[1], -shape[axis], shape[axis], "index").flatten();
  const Tensor updates = call[2].reshape({outer, count, inner});
  if (call->choice<ScatterMode>("mode") == ScatterMode::add && is_floating(x.dtype())) {
    const Tensor targets = indices.expand_dims(1).broadcast_to(updates.shape());
    return scatter_add(widened(x), targets, widened(updates), 1).to(x).reshape(shape);
  }

  const auto rows = [](const Tensor& source, const Tensor& positions) {
    return gather_in_range(source, positions.reshape({1, -1, 1}), 1);
  };
  const auto [sorted, order] = bottom_k(indices, count);
  const Combine combine = combination_of(call);
  Tensor folded = rows(updates, order);
  for (int64_t gap = 1; combine != nullptr && gap < count; gap *= 2) {
    const Tensor is_same = (sorted.slice(0, {0, -gap}) == sorted.slice(0, {gap})).expand_dims(1);
    const Tensor later = folded.slice(1, {gap});
    folded = concat(
        {folded.slice(1, {0, gap}), where(is_same, combine(folded.slice(1, {0, -gap}), later), later)}, 1);
  }
  const Tensor last = last_positions(sorted, shape[axis]);
  const Tensor landed = rows(folded, maximum(last, 0));
  return where(last.expand_dims(1) >= 0, combine != nullptr ? combine(x, landed) : landed, x).reshape(shape);
}

}  // namespace

OpTable detail::scatter_ops() {
  return {
      {.name = "scatter",
       .signature = "x, indices, updates; axis: integer, mode: set|add|multiply|min|max",
       .infer = infer_scatter,
       .decompose = decompose_scatter},
  };
}

Tensor scatter(const Tensor& x, const Tensor& indices, const Tensor& updates, const ScatterOptions& options,
               Site site) {
  return apply("scatter", {x, indices, updates},
               {{"axis", options.axis}, {"mode", static_cast<int64_t>(options.mode)}}, site);
}

}  // namespace plait
