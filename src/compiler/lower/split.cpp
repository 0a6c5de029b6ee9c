#include "compiler/lower/split.hpp"

#include <algorithm>

#include "ops/build.hpp"

namespace plait::detail {
namespace {

/// A divisor of `length` within a factor of two of `wanted`, or 0.
int64_t divisor_near(const Length& length, int64_t wanted) {
  const int64_t factor = length.fixed_factor();
  for (int64_t distance = 0; distance <= wanted; ++distance) {
    for (const int64_t candidate : {wanted + distance, wanted - distance}) {
      if (candidate > std::max<int64_t>(wanted / 2, 1) && factor % candidate == 0) return candidate;
    }
  }
  return 0;
}

/// How much of `length` that many equal parts take. Of an open length they always leave some, so that one
/// plan serves every remainder.
Length covered_by(int64_t parts, const Length& length) {
  if (length.is_fixed() || exact_quotient<Length>(length, parts) || length < 2 * parts + 2)
    return length / parts * parts;
  return (length - 2) / parts * parts;
}

Lengths with_axis_cut(const Lengths& shape, int64_t axis, int64_t parts) {
  return joined(part(shape, 0, axis), Lengths{parts, shape[axis] / parts}, part(shape, axis + 1));
}

/// How a reduction's operand, seen as `shape` with `axes` reduced, is cut along one of those.
struct Parts {
  Lengths shape;
  Ints axes;
  int64_t axis, count;

  Length covered() const { return covered_by(count, shape[axis]); }
  /// With an axis for the parts.
  Tensor cut(const Tensor& x) const {
    const Tensor head = slice_of(x.reshape(shape), axis, 0, covered());
    return head.reshape(with_axis_cut(lengths_of(head), axis, count));
  }
  /// The reduced axes of that.
  Ints inner_axes() const {
    Ints inner = axes;
    for (int64_t& other : inner) other += other >= axis ? 1 : 0;
    return inner;
  }
};

std::optional<Parts> parts_of(const Call& call, const Target& target) {
  // Neighbouring axes of one kind act as one.
  Lengths shape;
  Ints axes;
  const Ints reduced = reduced_axes(call);
  for (int axis = 0; const Length& length : call.lengths(0)) {
    const bool is_reduced = contains(reduced, axis++);
    if (length == 1) continue;
    if (shape.empty() || is_reduced != contains(axes, std::ssize(shape) - 1)) {
      if (is_reduced) axes.push_back(std::ssize(shape));
      shape.push_back(1);
    }
    shape.back() *= length;
  }
  const bool has_columns = axes.back() != std::ssize(shape) - 1;
  const int64_t wanted = choose_roughly(
      {call.result_type().count(), pick(shape, axes).product()}, [&target, has_columns](const Ints& sizes) {
        return std::max<int64_t>(target.reduction_parts(sizes[0], sizes[1], has_columns), 1);
      });
  if (wanted < 2 || shape.size() >= max_rank) return std::nullopt;

  const auto most_parts = [&](int64_t candidate) {
    return std::min<Length>(wanted, shape[candidate]).pinned();
  };
  const int64_t axis = std::ranges::max(axes, {}, most_parts);
  const int64_t divisor = divisor_near(shape[axis], most_parts(axis));
  return Parts{shape, axes, axis, divisor != 0 ? divisor : wanted};
}

Tensor reduce_whole(Op op, const Tensor& x, const Ints& axes) {
  return apply(op, {x}, {{"axes", axes}, {"keep_dims", true}, {"is_split", true}});
}

bool is_widened(const Tensor& x) {
  const Node* node = &node_of(x);
  while (node->is(Op::view)) node = node->inputs[0].node;
  return is_half(node->is(Op::cast) ? node->inputs[0].type().dtype : x.dtype());
}

}  // namespace

std::optional<Tensors> split_reduction(const Call& call, const Target& target) {
  const std::optional<Parts> parts = parts_of(call, target);
  if (!parts) return std::nullopt;
  const int64_t axis = parts->axis;
  const Tensor x = widened(call[0]);
  Tensor partial = reduce_whole(call.op(), parts->cut(x), parts->inner_axes()).squeeze(axis + 1);
  if (parts->covered() < parts->shape[axis]) {
    const Tensor rest = slice_of(x.reshape(parts->shape), axis, parts->covered());
    partial = concat({partial, reduce_whole(call.op(), rest, parts->axes)}, axis);
  }
  return reduce_whole(call.op(), partial, {axis}).reshape(call.result_type().shape).to(call[0]);
}

// Each part is measured from its own first element, which is near enough to its mean to lose far less than 16
// bits did. The parts are then joined as Chan, Golub and LeVeque do.
std::optional<Tensors> split_variance(const Call& call, const Target& target) {
  if (call.dtype(0) == f64 || !is_widened(call[0]) || call.count(0) == 0 ||
      call.count(0) == call.result_type().count())
    return std::nullopt;
  const std::optional<Parts> parts = parts_of(call, target);
  if (!parts || parts->covered() != parts->shape[parts->axis]) return std::nullopt;
  const Ints inner = parts->inner_axes();
  const Tensor x = parts->cut(widened(call[0]));
  Tensor first = x;
  for (const int64_t axis : inner) first = slice_of(first, axis, 0, 1);
  const Operand length = number_like(pick(lengths_of(x), inner).product(), x);
  const Tensor means = reduce_whole(Op::sum, x, inner) / length;
  const Tensor within = reduce_whole(Op::sum, square(x - first), inner) / length - square(means - first);
  const auto mean_of_parts = [&](const Tensor& each) {
    return reduce_whole(Op::sum, each, {parts->axis}) / parts->count;
  };
  return mean_of_parts(maximum(within, 0) + square(means - mean_of_parts(means)))
      .reshape(call.result_type().shape)
      .to(call[0]);
}

std::optional<Tensors> split_contraction(const Call& call, const Target& target) {
  const int64_t batch_rank = call->integer("batch_rank");
  const int64_t depth_rank = call->integer("depth_rank");
  const int64_t first = call.type(0).rank() - depth_rank;
  const Lengths depth = part(call.lengths(0), first);
  const int64_t wanted =
      choose_roughly({call.result_type().count(), depth.product()},
                     [&target](const Ints& sizes) { return target.contraction_parts(sizes[0], sizes[1]); });
  // Partial sums in 16 bits would lose the promised f32 accumulation.
  if (wanted < 2 || is_half(call.dtype(0)) || std::max(call.type(0).rank(), call.type(1).rank()) >= max_rank)
    return std::nullopt;
  const auto most_parts = [&](int64_t candidate) {
    return std::min<Length>(wanted, depth[candidate]).pinned();
  };
  const int64_t axis = std::ranges::max(sequence(0, depth_rank), {}, most_parts);
  const int64_t divisor = divisor_near(depth[axis], most_parts(axis));
  if (divisor == 0 && depth[axis].is_fixed()) return std::nullopt;
  const int64_t parts = divisor != 0 ? divisor : wanted;
  const Length covered = covered_by(parts, depth[axis]);
  const auto cut = [&](int input, int64_t at) {
    const Tensor head = slice_of(call[input], at, 0, covered);
    const Tensor x = head.reshape(with_axis_cut(lengths_of(head), at, parts));
    return x.permute(joined(Ints{at}, sequence(0, at), sequence(at + 1, x.rank())));
  };
  const Attributes attributes = call.node().attributes.with("is_split", true);
  const Tensor sum = apply(Op::contract, {cut(0, first + axis), cut(1, batch_rank + axis)},
                           attributes.with("batch_rank", batch_rank + 1))
                         .sum(0);
  if (agree(covered, depth[axis])) return sum;
  return sum +
         apply(Op::contract,
               {slice_of(call[0], first + axis, covered), slice_of(call[1], batch_rank + axis, covered)},
               attributes);
}

}  // namespace plait::detail
