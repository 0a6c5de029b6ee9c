// Resizing works on one axis at a time: each output element is a weighted sum of a few neighbours.
#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

enum class Mode : std::uint8_t { nearest, linear, cubic };
enum class Mapping : std::uint8_t { half_pixel, symmetric, pytorch, align_corners, asymmetric };
enum class Rounding : std::uint8_t { prefer_floor, prefer_ceil, floor, ceil };

/// One axis to resize. The three numbers are `f64` scalars.
struct Stretch {
  int axis;
  Tensor input;
  Tensor scale;
  /// Not yet rounded down.
  Tensor output;
  /// Whether `output` is sure to be a whole number.
  bool is_whole = true;
};

class Resizer {
 public:
  explicit Resizer(const Op& op)
      : op_(op),
        mode_(static_cast<Mode>(op.choice("mode", {"nearest", "linear", "cubic"}))),
        mapping_(static_cast<Mapping>(op.choice(
            "coordinate_transformation_mode",
            {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"}))),
        rounding_(static_cast<Rounding>(
            op.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}))),
        cubic_(op.real("cubic_coeff_a", -0.75)),
        excludes_outside_(op.flag("exclude_outside")),
        is_antialiased_(op.flag("antialias")) {
    op.ignore({"extrapolation_value"});
    if (op.opset() < 11) mapping_ = Mapping::asymmetric;
  }

  Tensor resize(const Tensor& x, const Stretch& stretch) const {
    if (mapping_ == Mapping::align_corners && !stretch.is_whole) {
      fail(
          "align_corners needs sizes, or scales that are sure to give whole lengths: releases of ONNX "
          "disagree about the others");
    }
    const Tensor position = source_positions(stretch);
    const Tensor last = stretch.input - 1;
    if (mode_ == Mode::nearest)
      return gather(x, nearest(position, stretch).clamp(0, last).to(i64), stretch.axis);

    // Antialiasing widens the filter by as much as the axis shrinks.
    const Tensor sharpness = is_antialiased_ ? minimum(stretch.scale, 1) : op_.graph().full({}, 1, f64);
    const Tensor radius = ceil((mode_ == Mode::linear ? 1 : 2) / sharpness);
    const Tensor taps =
        floor(position).expand_dims(1) + (op_.iota((radius * 2).to(i64)).to(f64) - radius + 1);
    Tensor weights = filter(abs(taps - position.expand_dims(1)) * sharpness);
    if (excludes_outside_) weights = where((taps >= 0) & (taps <= last), weights, 0);
    weights = with_trailing_axes(weights / weights.sum(1, true), x.rank() - 1 - stretch.axis);
    return (gather(x, taps.clamp(0, last).to(i64), stretch.axis) * weights.to(x)).sum(stretch.axis + 1);
  }

  bool interpolates() const { return mode_ != Mode::nearest; }

 private:
  Tensor source_positions(const Stretch& stretch) const {
    const Tensor count = floor(stretch.output);
    const Tensor steps = op_.iota(count.to(i64)).to(f64);
    const Tensor centred = (steps + 0.5) / stretch.scale - 0.5;
    switch (mapping_) {
      case Mapping::half_pixel: return centred;
      case Mapping::symmetric: return centred + stretch.input / 2 * (1 - count / stretch.output);
      case Mapping::pytorch: return where(count > 1, centred, 0);
      case Mapping::align_corners: return where(count > 1, steps * (stretch.input - 1) / (count - 1), 0);
      default: return steps / stretch.scale;
    }
  }

  Tensor nearest(const Tensor& position, const Stretch& stretch) const {
    // Scales are written as f32, so a position that is meant to be whole or halfway can be slightly off.
    const Tensor at = position.to(f32).to(f64);
    if (op_.opset() < 11) return where(stretch.scale < 1, ceil(at), floor(at));
    switch (rounding_) {
      case Rounding::prefer_floor: return ceil(at - 0.5);
      case Rounding::prefer_ceil: return floor(at + 0.5);
      case Rounding::floor: return floor(at);
      default: return ceil(at);
    }
  }

  Tensor filter(const Tensor& distance) const {
    if (mode_ == Mode::linear) return maximum(1 - distance, 0);
    const Tensor near = ((cubic_ + 2) * distance - (cubic_ + 3)) * square(distance) + 1;
    const Tensor far = (((distance - 5) * distance + 8) * distance - 4) * cubic_;
    return where(distance <= 1, near, where(distance < 2, far, 0));
  }

  const Op& op_;
  Mode mode_;
  Mapping mapping_;
  Rounding rounding_;
  double cubic_;
  bool excludes_outside_;
  bool is_antialiased_;
};

bool is_whole(const Op& op, const Tensor& number) {
  const std::optional<Array> answer = op.known(floor(number) == number);
  return answer && answer->item<bool>();
}

/// The axes that may change, from the scales or else from the sizes.
std::vector<Stretch> stretches_of(const Op& op, const Tensor& scales, const Tensor& sizes) {
  const Tensor x = op[0];
  const Ints axes = op.ints("axes", sequence(0, x.rank()));
  const bool has_sizes = sizes.is_defined() && count_of(sizes) > 0;
  const std::vector<Tensor> given = op.items(has_sizes ? sizes : scales);
  if (given.size() != axes.size())
    fail("{} scales or sizes are given for {} axes", given.size(), axes.size());
  const int policy = op.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  std::vector<Stretch> stretches;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = normalize_axis(axes[i], x.rank());
    const Tensor input = op.length(x, axis).to(f64);
    const Tensor value = given[i].to(f64);
    if (has_sizes && policy != 0) {
      const Tensor ratios = sizes.to(f64) / gather(shape_of(x), op.constant(axes)).to(f64);
      const Tensor scale = policy == 1 ? ratios.min() : ratios.max();
      stretches.push_back({axis, input, scale, floor(scale * input + 0.5)});
    } else if (has_sizes) {
      if (!op.is_length_of(given[i], x, axis)) stretches.push_back({axis, input, value / input, value});
    } else if (const std::optional<Array> known = op.known(value); !known || known->item<double>() != 1) {
      const Tensor output = (value * input).to(f32).to(f64);
      stretches.push_back({axis, input, value, output, is_whole(op, value) || is_whole(op, output)});
    }
  }
  return stretches;
}

Tensor translate_resize(const Op& op) {
  const Resizer resizer(op);
  op.optional(1);  // From opset 11 on this is the region, which no supported mode reads.
  const Tensor scales = op.has("scales")
                            ? shared_constant(op.graph(), Array::from(op.attribute("scales").reals))
                            : op.optional(op.opset() < 11 ? 1 : 2);
  if (resizer.interpolates()) require(Domain::floating, type_of(op[0]), "what is interpolated");
  Tensor x = resizer.interpolates() ? widened(op[0]) : op[0];
  for (const Stretch& stretch : stretches_of(op, scales, op.optional(3))) x = resizer.resize(x, stretch);
  return x.to(op[0]);
}

}  // namespace

Operators resampling_operators() {
  return {{"Resize", translate_resize, 1}, {"Upsample", translate_resize, 1}};
}

}  // namespace plait::detail::onnx
