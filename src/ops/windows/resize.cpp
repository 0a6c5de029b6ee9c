#include "ops/windows/resampling.hpp"
#include "ops/windows/resize_filter.hpp"
#include "ops/windows/sliding.hpp"
#include "plait/ops/resampling.hpp"

namespace plait {

using namespace detail;

namespace {

/// Rows shorter than this are not worth a vector of their own.
constexpr int64_t least_row = 8;

/// One axis that is resized.
struct Stretch {
  int axis;
  Dim input, output;
  /// Unless the lengths alone give it.
  std::optional<double> scale = {};
  /// With a region: the part of the axis that the output covers, from 0 to 1.
  std::optional<std::pair<double, double>> region = {};

  bool shrinks() const { return scale ? *scale < 1 : Length(output) < Length(input); }
};

constexpr int64_t longest_resized = 1 << 24;

Dim scaled(const Dim& input, double scale) {
  if (scale == 1) return input;
  if (scale == std::floor(scale) && scale <= longest_resized)
    return product({input, static_cast<int64_t>(scale)});
  if (!input.is_known()) return {};
  // Scales are often written as f32, so a length that is meant to be whole can be slightly short.
  return derive(format("scaled by {} ", scale), {Length(input)}, [scale](const Ints& length) {
    return Ints{convert<int64_t>(static_cast<float>(static_cast<double>(length[0]) * scale))};
  })[0];
}

std::vector<Stretch> stretches_of(const Call& call) {
  const Ints& axes = call->ints("axes");
  normalize_axes(axes, call.type(0).rank());
  const auto reals = [&](std::string_view name, std::size_t count) {
    std::vector<double> values;
    for (const int64_t units : call->has(name) ? call->ints(name) : Ints())
      values.push_back(static_cast<double>(units) * resize_unit);
    if (call->has(name) && values.size() != count)
      fail("{} axes need {} numbers as their {}, got {}", axes.size(), count, name, values.size());
    return values;
  };
  const std::vector<double> scales = reals("scales", axes.size());
  const std::vector<double> region = reals("region", 2 * axes.size());
  const Dims lengths =
      call->has("shape") || scales.empty() ? shape_attribute(call) : Dims(std::vector<Dim>(axes.size()));
  if (lengths.size() != axes.size())
    fail("{} axes are resized, but the lengths are {}", axes.size(), lengths);

  std::vector<Stretch> stretches;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = normalize_axis(axes[i], call.type(0).rank());
    Stretch& stretch = stretches.emplace_back(Stretch{axis, call.type(0).shape[axis], lengths[i]});
    if (!scales.empty()) stretch.scale = scales[i];
    if (!scales.empty() && scales[i] <= 0) fail("a scale must be positive, got {}", scales[i]);
    if (!call->has("shape")) stretch.output = scaled(stretch.input, scales.empty() ? 1 : scales[i]);
    if (!region.empty()) stretch.region = {region[i], region[axes.size() + i]};
    const Length input(stretch.input), output(stretch.output);
    if (input > longest_resized || output > longest_resized || (input == 0 && output > 0))
      fail("an axis of length {} cannot be resized to {}", stretch.input, stretch.output);
  }
  return stretches;
}

Types infer_resize(const Call& call) {
  if (call->choice<Interpolation>("interpolation") != Interpolation::nearest)
    require(Domain::floating, call.type(0), "what is interpolated");
  Dims shape = call.type(0).shape;
  for (const Stretch& stretch : stretches_of(call)) shape[stretch.axis] = stretch.output;
  return TensorType{call.dtype(0), shape};
}

/// The tables of one stretch: constants, or with open lengths computed for each set of shapes.
class StretchTables {
 public:
  using Table = ResizeFilter::Table;

  StretchTables(const Call& call, const Stretch& stretch, int64_t inner, bool is_transposed)
      : graph_(call.graph()),
        lengths_{Length(stretch.input), Length(stretch.output)},
        count_(lengths_[is_transposed ? 0 : 1] * inner),
        attributes_{{"inner", inner}, {"is_transposed", is_transposed}} {
    for (const auto& [name, attribute] : call.node().attributes) {
      if (std::holds_alternative<int64_t>(attribute) || std::holds_alternative<double>(attribute))
        attributes_.set(name, attribute);
    }
    if (stretch.scale) attributes_.set("scale", *stretch.scale);
    if (const auto& region = stretch.region)
      attributes_ = attributes_.with("from", region->first).with("to", region->second);
    if (lengths_.are_fixed()) {
      filter_.emplace(attributes_.with("lengths", lengths_));
      std::tie(width_, lacks_taps) = std::pair(filter_->width(), filter_->lacks_taps());
      return;
    }
    const int64_t form = choose(lengths_, [attributes = attributes_](const Ints& lengths) {
      const ResizeFilter filter(attributes.with("lengths", lengths));
      return 2 * filter.width() + (filter.lacks_taps() ? 1 : 0);
    });
    std::tie(width_, lacks_taps) = std::pair(form / 2, form % 2 != 0);
  }

  Tensor operator()(Table table, DType dtype) const {
    if (filter_) return shared_constant(graph_, filter_->table(table, dtype));
    const Lengths shape = table == Table::is_inside  ? Lengths{lengths_[1], 1}
                          : table == Table::has_taps ? Lengths{count_, 1}
                                                     : Lengths{width_, count_};
    const Attributes attributes = attributes_.with("lengths", lengths_)
                                      .with("table", static_cast<int64_t>(table))
                                      .with("shape", shape)
                                      .with("dtype", dtype);
    return apply_in(Access::graph(graph_), Op::resize_table, {}, attributes, {})[0];
  }

  bool lacks_taps = false;

 private:
  Graph graph_;
  Lengths lengths_;
  Length count_;
  Attributes attributes_;
  std::optional<ResizeFilter> filter_;
  int64_t width_ = 1;
};

/// `x` resized along `axis`, or for the gradient resized back.
Tensor filtered(const Call& call, const Stretch& stretch, const Tensor& x, int axis, bool is_transposed) {
  using Table = ResizeFilter::Table;
  Lengths shape = lengths_of(x);
  const Length after = part(shape, axis + 1).product();
  // The few elements after the axis, such as an image's colours, join it.
  const int64_t inner = is_small(after, least_row) ? std::max<int64_t>(after.pinned(), 1) : 1;
  const StretchTables tables(call, stretch, inner, is_transposed);
  const bool is_weighted =
      is_transposed || call->choice<Interpolation>("interpolation") != Interpolation::nearest;
  const Tensor rows = x.reshape({part(shape, 0, axis).product(), shape[axis] * inner, after / inner});
  Tensor mixed = apply(Op::resample, {rows, tables(Table::indices, i32),
                                      is_weighted ? tables(Table::weights, x.dtype()) : Tensor()});
  if (tables.lacks_taps) mixed = where(tables(Table::has_taps, boolean), mixed, 0);
  shape[axis] = Length(is_transposed ? stretch.input : stretch.output);
  return mixed.reshape(shape);
}

/// The stretches that change something. Those that shrink the tensor come first, and of the others the inner
/// ones, whose elements are the slowest to pick.
std::vector<Stretch> passes_of(const Call& call) {
  std::vector<Stretch> passes = stretches_of(call);
  std::erase_if(passes, [](const Stretch& pass) {
    return pass.scale.value_or(1) == 1 && pass.input == pass.output &&
           (!pass.region || pass.region == std::pair(0.0, 1.0));
  });
  std::ranges::sort(
      passes, {}, [](const Stretch& pass) { return pass.shrinks() ? pass.axis : 2 * max_rank - pass.axis; });
  return passes;
}

/// `y`, with `value` where a region reaches outside the input.
Tensor extrapolated(const Call& call, const Stretch& stretch, const Tensor& y, double value) {
  if (!stretch.region) return y;
  const Tensor is_inside = StretchTables(call, stretch, 1, false)(ResizeFilter::Table::is_inside, boolean);
  return where(is_inside.reshape(joined(Dims{stretch.output}, Shape(y.rank() - 1 - stretch.axis, 1))), y,
               value);
}

/// The order of the axes in memory if `x` is a permuted view, as a convolution's result is.
Ints memory_order_of(const Tensor& x) {
  const bool is_permuted = node_of(x).is(Op::view) && window_of(node_of(x)).is_injective();
  return is_permuted ? window_of(node_of(x)).memory_order() : sequence(0, x.rank());
}

Tensor decompose_resize(const Call& call) {
  const bool is_weighted = call->choice<Interpolation>("interpolation") != Interpolation::nearest;
  const Ints order = memory_order_of(call[0]);
  const Ints back = inverse_permutation(order);
  Tensor x = is_weighted ? widened(call[0].permute(order)) : call[0].permute(order);
  for (const Stretch& pass : passes_of(call))
    x = filtered(call, pass, x, static_cast<int>(back[pass.axis]), false);
  x = x.to(call[0]).permute(back);
  for (const Stretch& pass : passes_of(call))
    x = extrapolated(call, pass, x, call->has("extrapolation") ? call->real("extrapolation") : 0);
  return x;
}

Tensor resize_gradient(const Backward& node) {
  if (node.result_type().count() == 0) return {};
  return apply(Op::resize_gradient, {node[0], node.gradient()}, node.node().attributes);
}

/// Each input gathers from the outputs that read it, so nothing is scattered. It waits for lowering, when the
/// gradient's order in memory is known.
Tensor decompose_resize_gradient(const Call& call) {
  std::vector<Stretch> passes = passes_of(call);
  std::ranges::reverse(passes);
  const Ints order = memory_order_of(call[1]);
  const Ints back = inverse_permutation(order);
  Tensor gradient = call[1];
  for (const Stretch& pass : passes) gradient = extrapolated(call, pass, gradient, 0);
  gradient = widened(gradient.permute(order));
  for (const Stretch& pass : passes)
    gradient = filtered(call, pass, gradient, static_cast<int>(back[pass.axis]), true);
  return gradient.to(call[0]).permute(back);
}

Tensor decompose_resample(const Call& call) {
  const auto picked = [&](const Tensor& indices) {
    return gather_in_range(call[0], indices.to(i64).reshape({1, -1, 1}), 1);
  };
  if (!call.has(2)) return picked(call[1]);
  const int64_t taps = call[1].dim(0).size();
  if (constexpr int64_t most_unrolled = 8; taps > most_unrolled)
    return (picked(call[1]).reshape({call[0].dim(0), taps, call[1].dim(1), call[0].dim(2)}) *
            call[2].expand_dims(2))
        .sum(1);
  Tensor sum;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const Tensor term = picked(call[1][tap]) * call[2][tap].expand_dims(1);
    sum = sum.is_defined() ? sum + term : term;
  }
  return sum;
}

Attributes resize_attributes(const Tensor& x, const ResizeOptions& options) {
  const int first = options.layout.value_or(x.layout().value_or(Layout::nchw)) == Layout::nchw ? 2 : 1;
  checking(Op::resize, x, {}, [&] {
    if (options.axes.empty() && x.rank() < 3) fail("{} has no spatial axes; name the axes to resize", x);
  });
  Attributes attributes = {
      {"axes", options.axes.empty() ? sequence(first, first + x.rank() - 2) : options.axes},
      {"interpolation", static_cast<int64_t>(options.interpolation)},
      {"coordinates", static_cast<int64_t>(options.coordinates)},
      {"rounding", static_cast<int64_t>(options.rounding)},
      {"antialias", options.antialias},
      {"exclude_outside", options.exclude_outside},
      {"cubic_coefficient", options.cubic_coefficient}};
  if (options.layout) attributes.set("layout_tag", static_cast<int64_t>(*options.layout));
  return attributes;
}

}  // namespace

OpTable detail::resampling_ops() {
  return {
      {.id = Op::resize,
       .signature =
           "x; axes: integers, scales?*: integers, region?*: integers, shape?*: shape, "
           "interpolation: nearest|linear|cubic, "
           "coordinates: half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric, "
           "rounding: round_prefer_floor|round_prefer_ceil|floor|ceil|round_to_even|round_to_odd, "
           "antialias: flag, exclude_outside: flag, cubic_coefficient: real, extrapolation?: real, "
           "layout_tag?: nchw|nhwc|chwn, expected?: shape",
       .kernels = {Op::resample},
       .keeps_layout = true,
       .infer = infer_resize,
       .decompose = decompose_resize,
       .gradient = resize_gradient},
      {.id = Op::resize_gradient,
       .infer = [](const Call& call) { return call.type(0); },
       .decompose = decompose_resize_gradient},
      {.id = Op::resize_table,
       .kind = OpKind::source,
       .infer = [](const Call& call) { return TensorType{call->dtype(), call->lengths("shape")}; },
       .tabulate =
           [](const Attributes& attributes) {
             return ResizeFilter(attributes)
                 .table(attributes.choice<ResizeFilter::Table>("table"), attributes.dtype());
           }},
      {.id = Op::resample,
       .optional_from = 2,
       .infer =
           [](const Call& call) {
             return TensorType{call.dtype(0), {call[0].dim(0), call[1].dim(1), call[0].dim(2)}};
           },
       .decompose = decompose_resample},
  };
}

Tensor resize(const Tensor& x, const ShapeOperand& lengths, const ResizeOptions& options, Site site) {
  const SiteScope scope(site);
  std::vector<Tensor> operands = {x};
  const Attribute shape = shape_or_deferred(lengths, operands);
  return apply(Op::resize, operands, resize_attributes(x, options).with("shape", shape));
}

Tensor resize_by(const Tensor& x, const std::vector<double>& scales, const ResizeOptions& options,
                 Site site) {
  const SiteScope scope(site);
  const Attributes attributes = resize_attributes(x, options);
  Ints units;
  for (const double scale : scales) units.push_back(convert<int64_t>(std::rint(scale / resize_unit)));
  if (units.size() == 1) units.resize(attributes.ints("axes").size(), units[0]);
  return apply(Op::resize, {x}, attributes.with("scales", units));
}

}  // namespace plait
