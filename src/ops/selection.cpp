// Each of these computes a list of fixed length with the wanted entries first, and cuts it at a computed
// count.
#include "plait/ops/selection.hpp"

#include "ops/sort.hpp"
#include "plait/ops/control_flow.hpp"

namespace plait {

using namespace detail;

namespace {

/// At most `count` elements from the start of the last axis.
Tensor leading(const Tensor& x, const Tensor& count) {
  Dims expected = x.shape();
  expected.back() = Dim();
  return apply("slice", {x, count},
               {{"axis", int64_t{-1}}, {"stop", Deferred{1}}, {"step", int64_t{1}}, {"expected", expected}});
}

/// The row-major positions where `flags` holds.
Tensor true_positions(const Tensor& flags) {
  return leading(argsort(flags.flatten(), {.descending = true}), flags.to(i64).sum());
}

/// A column for each axis of `x`.
std::vector<Tensor> coordinates(Tensor positions, const Tensor& x) {
  std::vector<Tensor> columns(x.rank());
  for (int axis = x.rank() - 1; axis > 0; --axis) {
    const Tensor length = shape_of(x)[axis];
    const Tensor outer = floor_divide(positions, length);
    columns[axis] = positions - outer * length;
    positions = outer;
  }
  columns.at(0) = positions;
  return columns;
}

UniqueResult distinct(std::string_view op, const Tensor& x, const UniqueOptions& options, Site site) {
  const SiteScope scope(site);
  checking(op, x, site,
           [&] { normalize_axis(options.axis.value_or(0), options.axis ? x.rank() : x.flatten().rank()); });
  const Tensor source = options.axis ? x : x.flatten();
  const int64_t axis = options.axis.value_or(0);
  const Tensors padded =
      apply_all("unique_positions", {source},
                {{"axis", axis}, {"consecutive", op != "unique"}, {"sorted", options.sorted}});
  const Tensor count = (padded[2] > 0).to(i64).sum();
  const Tensor indices = leading(padded[0], count);
  return {gather(source, indices, axis), indices, padded[1], leading(padded[2], count)};
}

Tensor one_number(const Operand& operand, const Tensor& like, DType dtype, std::string_view role) {
  const Tensor number = to_tensor(operand, Access::graph(like), dtype);
  require(is_floating(dtype) ? Domain::floating : Domain::integer, type_of(number), role);
  if (!may_equal(product(number.shape()), 1)) fail("{} must be one number, got {}", role, number);
  return number.reshape(Dims()).to(dtype);
}

void check_boxes(const Tensor& boxes, const Tensor& scores, const Tensor& labels) {
  require(Domain::floating, type_of(boxes), "the boxes");
  require(Domain::floating, type_of(scores), "the scores");
  const bool agree =
      (boxes.rank() == 2 && scores.rank() == 1 && may_equal(boxes.shape(), {scores.dim(0), 4})) ||
      (boxes.rank() == 3 && scores.rank() == 3 &&
       may_equal(boxes.shape(), {scores.dim(0), scores.dim(2), 4}));
  if (!agree)
    fail("boxes and scores must be [N,4] and [N], or [B,N,4] and [B,C,N], got {} and {}", boxes, scores);
  if (!labels.is_defined()) return;
  require(Domain::integer, type_of(labels), "the labels");
  if (!may_equal(labels.shape(), part(boxes.shape(), 0, boxes.rank() - 1)))
    fail("there must be a label for each of the boxes, {}, got {}", boxes, labels);
}

/// The boxes that each image and class may keep, `[B,C,M]`, best first. One more at the end is never kept, so
/// that the axis is never empty.
struct Candidates {
  Tensor order, is_eligible;
  std::array<Tensor, 2> low, high;
  Tensor labels;

  Candidates(const Tensor& boxes, const Tensor& scores, const Tensor& box_labels, const Tensor& threshold,
             BoxFormat format) {
    const auto [ranked, positions] = sorted(scores, true);
    order = positions;
    is_eligible = full_like(order, 1) > 0;
    if (threshold.is_defined()) {
      // Rounding the count up to a power of two keeps the plans few.
      is_eligible = ranked > threshold;
      const Tensor powers = left_shift(1, boxes.graph().iota({62}));
      const Tensor most = is_eligible.to(i64).sum(-1).max();
      const Tensor room = where(powers >= most, powers, int64_t{1} << 62).min();
      order = leading(order, room);
      is_eligible = leading(is_eligible, room);
    }
    const auto padded = [](const Tensor& x, double value = 0) {
      return x.pad(PadMode::constant, {0, 0, 0}, {0, 0, 1}, value);
    };
    const auto in_order = [&](const Tensor& x) { return padded(gather_along_axis(x.expand_dims(1), order)); };
    for (int axis = 0; axis < 2; ++axis) {
      const Tensor a = widened(boxes[{ellipsis, axis}]), b = widened(boxes[{ellipsis, axis + 2}]);
      low[axis] = in_order(format == BoxFormat::corners ? minimum(a, b) : a - b / 2);
      high[axis] = in_order(format == BoxFormat::corners ? maximum(a, b) : a + b / 2);
    }
    if (box_labels.is_defined()) labels = in_order(box_labels);
    order = padded(order, -1);
    is_eligible = padded(is_eligible);
  }

  /// Which of them the one at `best`, `[B,C,1]`, overlaps by more than `limit`.
  Tensor overlapping(const Tensor& best, const Tensor& limit) const {
    const auto of_best = [&](const Tensor& x) { return gather_along_axis(x, best); };
    const auto shared_side = [&](int axis) {
      return relu(minimum(high[axis], of_best(high[axis])) - maximum(low[axis], of_best(low[axis])));
    };
    const Tensor area = (high[0] - low[0]) * (high[1] - low[1]);
    const Tensor shared = shared_side(0) * shared_side(1);
    const Tensor overlaps = shared / (area + of_best(area) - shared) > limit;
    return labels.is_defined() ? overlaps & (labels == of_best(labels)) : overlaps;
  }
};

}  // namespace

Tensor non_zero(const Tensor& x, Site site) {
  const SiteScope scope(site);
  checking("non_zero", x, site, [&] { type_of(x); });
  const Tensor positions = true_positions(x.to(boolean));
  return x.rank() == 0 ? positions.expand_dims(1).slice(1, {0, 0}) : stack(coordinates(positions, x), 1);
}

Tensor compress(const Tensor& x, const Tensor& condition, std::int64_t axis, Site site) {
  const SiteScope scope(site);
  checking("compress", x, site, [&] {
    normalize_axis(axis, x.rank());
    require(Domain::boolean, type_of(condition), "the condition");
    if (condition.rank() != 1) fail("the condition must have one axis, got {}", condition);
  });
  return gather(x, true_positions(condition), axis);
}

UniqueResult unique(const Tensor& x, const UniqueOptions& options, Site site) {
  return distinct("unique", x, options, site);
}

UniqueResult unique_consecutive(const Tensor& x, std::optional<std::int64_t> axis, Site site) {
  return distinct("unique_consecutive", x, {axis}, site);
}

/// Each trip keeps the best box that is left, in every image and class at once.
Tensor non_maximum_suppression(const Tensor& boxes, const Tensor& scores, const SuppressionOptions& options,
                               Site site) {
  const SiteScope scope(site);
  Tensor limit, threshold, most;
  checking("non_maximum_suppression", boxes, site, [&] {
    check_boxes(boxes, scores, options.labels);
    limit = one_number(options.iou_threshold, boxes, compute_type(boxes.dtype()), "iou_threshold");
    if (options.score_threshold)
      threshold = one_number(*options.score_threshold, boxes, scores.dtype(), "score_threshold");
    most =
        one_number(options.max_count.value_or(std::numeric_limits<int64_t>::max()), boxes, i64, "max_count");
  });
  const bool is_single = boxes.rank() == 2;
  const auto batched = [&](const Tensor& x) { return is_single && x.is_defined() ? x.expand_dims(0) : x; };
  const Candidates candidates(batched(boxes), batched(batched(scores)), batched(options.labels), threshold,
                              options.box_format);

  using State = const std::vector<Tensor>&;
  const Tensor is_kept = while_loop(
      {candidates.is_eligible, full_like(candidates.is_eligible, false), full_like(most, 0)},
      [&](State state) { return state[0].any() & (state[2] < most); },
      [&](State state) {
        const Tensor& is_left = state[0];
        const Tensor best = is_left.argmax(-1, true);
        const Tensor is_best = candidates.order == gather_along_axis(candidates.order, best);
        return std::vector{is_left & logical_not(is_best | candidates.overlapping(best, limit)),
                           state[1] | (is_left & is_best), state[2] + 1};
      })[1];

  const Tensor positions = true_positions(is_kept);
  Tensor kept = gather(candidates.order.flatten(), positions);
  if (is_single) return kept;
  const std::vector<Tensor> columns = coordinates(positions, is_kept);
  return stack({columns[0], columns[1], kept}, 1);
}

}  // namespace plait
