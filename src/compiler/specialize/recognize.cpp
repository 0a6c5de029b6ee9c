// Finds GELU, layer norm and attention where an exporter or a user spelled them out.
#include <algorithm>

#include "compiler/specialize/matcher.hpp"
#include "ir/scalar_math.hpp"
#include "ops/build.hpp"

namespace plait::detail {
namespace {

class Recognizer : Matcher {
 public:
  using Matcher::Matcher;

  /// GELU has too many spellings to list. So any short arithmetic on one tensor, with one erf, tanh or
  /// sigmoid in it, is evaluated at some points: such functions are smooth, and cannot agree there by chance.
  std::optional<Tensor> gelu(const Tensor& result) const {
    std::vector<Tensor> seen = {result};
    int gates = 0;
    for (std::size_t next = 0; next < seen.size() && seen.size() <= 24; ++next) {
      const std::optional<Call> call = producer(seen[next]);
      if (!call || !is_smooth(call->node()) || (is_gate(call->node()) && ++gates > 1)) continue;
      for (const Tensor& operand : call->operands()) {
        if (!number_in(operand) &&
            std::ranges::none_of(seen, [&](const Tensor& other) { return other.is(operand); }))
          seen.push_back(operand);
      }
    }
    for (std::size_t i = 1; gates > 0 && i < seen.size(); ++i) {
      if (seen[i].shape() != result.shape()) continue;
      if (agrees(result, seen[i], ScalarOp::gelu)) return plait::gelu(seen[i]);
      if (agrees(result, seen[i], ScalarOp::gelu_tanh)) return plait::gelu(seen[i], true);
    }
    return std::nullopt;
  }

  /// `(x - mean(x)) / sqrt(variance + epsilon)`.
  std::optional<Tensor> layer_norm(const Call& call) const {
    for (const int side : {0, 1}) {
      const Tensor factor = call[1 - side];
      const std::optional<Tensor> widened_variance = call.node().is(Op::divide)
                                                         ? (side == 0 ? base_of(factor, 0.5) : std::nullopt)
                                                         : base_of(factor, -0.5);
      const std::optional<Call> sum = widened_variance ? producer(*widened_variance, Op::add) : std::nullopt;
      const std::optional<Call> centred = producer(call[side], Op::subtract);
      const std::optional<Ints> axes =
          centred ? statistic_axes((*centred)[1], Op::mean, (*centred)[0]) : std::nullopt;
      if (!sum || !axes || (*centred)[0].shape() != call.result_type().shape) continue;
      for (const int place : {0, 1}) {
        const std::optional<double> epsilon = number_in((*sum)[place]);
        if (!epsilon || variance_axes((*sum)[1 - place], (*centred)[0]) != axes) continue;
        return plait::layer_norm((*centred)[0], {.axes = *axes, .epsilon = *epsilon});
      }
    }
    return std::nullopt;
  }

  /// `softmax(q @ k * scale + mask) @ v`, where the softmax may be in `f32` between 16-bit products.
  std::optional<Tensor> attention(const Call& call) const {
    const Tensor weights = before_cast(call[0]);
    const std::optional<Tensor> unguarded = without_nan_guard(weights);
    const std::optional<Call> softmax = producer(before_cast(unguarded.value_or(weights)), Op::softmax);
    if (!softmax || axis_of(*softmax) != softmax->type(0).rank() - 1) return std::nullopt;
    std::optional<Scores> scores = scores_in((*softmax)[0], 6);
    if (!scores || scores->q.dtype() != call.dtype(1) ||
        std::min({scores->q.rank(), scores->k.rank(), call[1].rank()}) < 2)
      return std::nullopt;
    const Dims batch = part(call.result_type().shape, 0, call.result_type().rank() - 2);
    const auto batched = [&](const Tensor& x) {
      return x.broadcast_to(joined(batch, part(x.shape(), x.rank() - 2)));
    };
    const auto for_each_score = [&](const Tensor& x) {
      return x.is_defined() ? batched(x.broadcast_to(weights.shape())) : x;
    };
    const bool scales_query = gather_scales(*scores);
    return apply(
        Op::attention,
        {batched(scores->q), batched(scores->k), batched(call[1]), for_each_score(scores->mask), Tensor(),
         for_each_score(scores->seen)},
        {{"scale", scores->scale}, {"scales_query", scales_query}, {"zeroes_nan", unguarded.has_value()}});
  }

  /// `max_pool(relu(x))` as `relu(max_pool(x))`, which leaves a fraction of the work for the gradient of
  /// relu.
  std::optional<Tensor> pooled_relu(const Call& call) const {
    const std::optional<Call> relu = producer(call[0], Op::relu);
    // Where no gradient passes, relu is free in the epilogue before it.
    if (!relu || pinned_.empty()) return std::nullopt;
    return add_node(graph_, with_operands(call.node(), {(*relu)[0]}))[0].relu();
  }

 private:
  /// `where(seen, q @ k * scale, 0) + mask`.
  struct Scores {
    Tensor q, k;
    double scale = 1;
    Tensor mask, seen;
  };

  /// Reads `x` as scores, through at most `depth` operations. A cast to less than the query's type is meant
  /// to lose something, so it is not bypassed.
  std::optional<Scores> scores_in(const Tensor& x, int depth) const {
    std::optional<Scores> scores = depth > 0 ? scores_made_by(before_cast(x), depth) : std::nullopt;
    return scores && is_half(x.dtype()) && x.dtype() != scores->q.dtype() ? std::nullopt : scores;
  }

  std::optional<Scores> scores_made_by(const Tensor& x, int depth) const {
    const std::optional<Call> call = producer(x);
    if (!call) return std::nullopt;
    if (call->node().is(Op::matmul)) return Scores{(*call)[0], (*call)[1]};
    const auto inner = [&](const Tensor& operand) {
      return operand.shape() == x.shape() ? scores_in(operand, depth - 1) : std::nullopt;
    };
    for (const int side : {0, 1}) {
      if (std::optional<Scores> scores = call->node().is(Op::add) ? inner((*call)[side]) : std::nullopt) {
        const Tensor term = (*call)[1 - side];
        scores->mask = scores->mask.is_defined() ? widened(scores->mask) + widened(term) : term;
        return scores;
      }
      if (!call->node().is(Op::where) || !blocks_any_score((*call)[2 - side])) continue;
      if (std::optional<Scores> scores = inner((*call)[1 + side])) {
        const Tensor blocked = widened((*call)[2 - side]);
        const Tensor open = scores->mask.is_defined() ? widened(scores->mask) : full_like(blocked, 0);
        const Tensor seen = side == 0 ? (*call)[0] : ~(*call)[0];
        scores->mask = side == 0 ? where((*call)[0], open, blocked) : where((*call)[0], blocked, open);
        scores->seen = scores->seen.is_defined() ? scores->seen & seen : seen;
        return scores;
      }
    }
    Tensor unscaled = x;
    const double scale = strip_scale(unscaled);
    std::optional<Scores> scores = unscaled.is(x) ? std::nullopt : inner(unscaled);
    if (!scores || scores->mask.is_defined()) return std::nullopt;
    scores->scale *= scale;
    return scores;
  }

  /// Takes factors off the query and the key, and tells whether there were any. They may be there to keep the
  /// product from overflowing, so the whole scale must then come first, and shrink. The tensor cores
  /// apply it last, which only `f16` leaves room for.
  bool gather_scales(Scores& scores) const {
    Scores bare = scores;
    const double factor = strip_scale(bare.q) * strip_scale(bare.k);
    bare.scale *= factor;
    if (scores.q.dtype() == bf16 || factor == 1 || std::abs(bare.scale) > std::min(1.0, std::abs(factor)))
      return false;
    scores = bare;
    return true;
  }

  /// Whether `x` leaves a key no weight beside any ordinary score. A finite one leaves a wholly masked row
  /// with weights, which the GPU's gradient would pass on to the scores, so it will do only where none pass.
  bool blocks_any_score(const Tensor& x) const {
    const double number = number_in(x).value_or(0);
    return number <= -1e30 && (std::isinf(number) || pinned_.empty());
  }

  /// What `x` was before a cast between `f32` and 16 bits, or else `x`.
  Tensor before_cast(const Tensor& x) const {
    const std::optional<Call> cast = producer(x, Op::cast);
    return cast && compute_type(cast->dtype(0)) == f32 && compute_type(x.dtype()) == f32 ? (*cast)[0] : x;
  }

  static bool is_gate(const Node& node) { return node.is_one_of({Op::erf, Op::tanh, Op::sigmoid}); }
  static bool is_smooth(const Node& node) {
    const bool is_fixed_power = node.is(Op::power) && node.inputs[1].type().count() == 1;
    return is_gate(node) || is_fixed_power ||
           node.is_one_of({Op::add, Op::subtract, Op::multiply, Op::divide, Op::negate, Op::square});
  }

  /// `result` where `x` is `point`; NaN if it depends on anything else. `budget` bounds the nodes visited.
  double evaluate(const Tensor& result, const Tensor& x, double point, int& budget) const {
    if (resolve(result) == resolve(x)) return point;
    if (const std::optional<double> number = number_in(result)) return *number;
    const std::optional<Call> call = producer(result);
    if (--budget < 0 || !call || !is_smooth(call->node())) return std::numeric_limits<double>::quiet_NaN();
    const double a = evaluate((*call)[0], x, point, budget);
    const double b = call->size() > 1 ? evaluate((*call)[1], x, point, budget) : a;
    return std::isnan(a) || std::isnan(b)
               ? a + b
               : scalar_math(call->node().is(Op::square) ? ScalarOp::multiply : call->node().op->scalar, a,
                             b);
  }

  bool agrees(const Tensor& result, const Tensor& x, ScalarOp op) const {
    // As much as rounding the formula's constants to the tensor's type can account for.
    const double tolerance = x.dtype() == f64 ? 1e-15 : x.dtype() == f32 ? 1e-7 : 1e-4;
    constexpr double infinity = std::numeric_limits<double>::infinity();
    constexpr std::array points = {-4.5, -2.7,  -1.3, -0.4,  0.0,  0.2,       0.9,     1.8,
                                   3.1,  -30.0, 30.0, -1e30, 1e30, -infinity, infinity};
    return std::ranges::all_of(points, [&](double point) {
      int budget = 24;
      const double given = evaluate(result, x, point, budget), wanted = scalar_math(op, point);
      if (std::isinf(point)) return std::isnan(wanted) ? std::isnan(given) : given == wanted;
      return std::abs(given - wanted) <= tolerance * std::abs(point);
    });
  }

  /// The axes, if `result` is that reduction of `x` with its axes kept.
  std::optional<Ints> statistic_axes(const Tensor& result, Op op, const Tensor& x) const {
    const std::optional<Call> call = producer(result, op);
    return call && (*call)->flag("keep_dims") && resolve((*call)[0]) == resolve(x)
               ? std::optional(reduced_axes(*call))
               : std::nullopt;
  }

  std::optional<Ints> variance_axes(const Tensor& result, const Tensor& x) const {
    const std::optional<Call> mean = producer(result, Op::mean);
    if (!mean) return statistic_axes(result, Op::variance, x);
    const std::optional<Tensor> deviation = base_of((*mean)[0], 2);
    const std::optional<Call> centred = deviation ? producer(*deviation, Op::subtract) : std::nullopt;
    if (!centred || resolve((*centred)[0]) != resolve(x)) return std::nullopt;
    const std::optional<Ints> axes = statistic_axes(result, Op::mean, (*mean)[0]);
    return axes == statistic_axes((*centred)[1], Op::mean, x) ? axes : std::nullopt;
  }

  /// The `x` in `where(is_nan(x), 0, x)`, which exporters add for rows that are wholly masked.
  std::optional<Tensor> without_nan_guard(const Tensor& result) const {
    const std::optional<Call> choice = producer(result, Op::where);
    const std::optional<Call> test = choice ? producer((*choice)[0], Op::is_nan) : std::nullopt;
    if (!choice || !test || number_in((*choice)[1]) != 0.0 || resolve((*test)[0]) != resolve((*choice)[2]) ||
        (*choice)[2].shape() != result.shape())
      return std::nullopt;
    return (*choice)[2];
  }

  /// Takes a constant factor or divisor off `x`, if it is so moderate that a few of them multiply in `f32`.
  double strip_scale(Tensor& x) const {
    const std::optional<Call> call = producer(x);
    if (!call || (!call->node().is(Op::multiply) && !call->node().is(Op::divide))) return 1;
    const bool divides = call->node().is(Op::divide);
    for (int side = 1; side >= (divides ? 1 : 0); --side) {
      const std::optional<double> number = number_in((*call)[side]);
      const bool is_moderate = number && std::abs(std::log2(std::abs(*number))) <= 15;
      if (is_moderate && (*call)[1 - side].shape() == x.shape()) {
        x = (*call)[1 - side];
        return divides ? 1 / *number : *number;
      }
    }
    return 1;
  }
};

}  // namespace

Tensor recognize(const Tensor& result, const ValueSet& pinned, const Target& target) {
  if (std::optional<Tensor> quantized = recognize_quantized(result, pinned, target))
    return *std::move(quantized);
  const Call call = call_of(result);
  const Node& node = call.node();
  if (!is_floating(result.dtype()) || count_in(result) == 0) return result;
  const Recognizer recognizer(Access::graph(result), pinned);
  if (node.is(Op::max_pool_2d)) return recognizer.pooled_relu(call).value_or(result);
  if (node.is(Op::matmul)) return recognizer.attention(call).value_or(result);
  if (node.is(Op::multiply) || node.is(Op::divide)) {
    if (std::optional<Tensor> norm = recognizer.layer_norm(call)) return *std::move(norm);
  } else if (!node.is(Op::add)) {
    return result;
  }
  return recognizer.gelu(result).value_or(result);
}

}  // namespace plait::detail
