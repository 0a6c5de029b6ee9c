// Chooses how a convolution or a pooling is computed.
#include "backends/cpu/convolution/convolution.hpp"

#include <cmath>

#include "backends/cpu/matmul/gemm.hpp"
#include "backends/cpu/support/machine.hpp"
#include "backends/shared/convolution.hpp"
#include "backends/shared/operands.hpp"
#include "core/process/made_once.hpp"
#include "ops/kernel_ops.hpp"
#include "ops/math/quantized_matmul.hpp"
#include "plait/ops.hpp"

namespace plait::detail::cpu {
namespace {

using Method = Stencil::Method;

constexpr std::array counts = {&Stencil::groups, &Stencil::group_inputs, &Stencil::group_outputs,
                               &Stencil::tile};
constexpr std::array pairs = {&Stencil::input,   &Stencil::output,    &Stencil::kernel,
                              &Stencil::strides, &Stencil::dilations, &Stencil::before};

/// `stencil` with the number of images, and then the input, the output and the padding along each axis.
Stencil with_sizes(Stencil stencil, const Ints& sizes) {
  auto next = sizes.begin();
  stencil.images = *next++;
  for (const int axis : {0, 1}) {
    for (Stencil::Pair* pair : {&stencil.input, &stencil.output, &stencil.before}) (*pair)[axis] = *next++;
  }
  return stencil;
}

/// Where `f32` images come from, if that is narrower.
struct NarrowImages {
  Tensor stored, zero_point, scale;
};

std::optional<NarrowImages> narrow_source(const Tensor& images) {
  const auto behind_view = [](const Tensor& x) { return node_of(x).is(Op::view) ? call_of(x)[0] : x; };
  Tensor x = behind_view(images);
  if (!window_in_memory(images).is_contiguous() || count_in(x) != count_in(images)) return std::nullopt;
  const auto peel = [&](Op op, double neutral) {
    const bool has_number = node_of(x).is(op) && count_in(behind_view(call_of(x)[1])) == 1;
    return has_number ? behind_view(call_of(std::exchange(x, call_of(x)[0]))[1]).reshape(Dims())
                      : constant(x.graph(), neutral, f32);
  };
  const Tensor whole = x, scale = peel(Op::multiply, 1), zero_point = peel(Op::subtract, 0);
  if (!node_of(x).is(Op::cast) || x.shape() != whole.shape()) return std::nullopt;
  const Tensor stored = call_of(x)[0];
  if (!(is_byte(stored.dtype()) || (is_half(stored.dtype()) && x.is(whole))) ||
      !window_in_memory(stored).is_contiguous())
    return std::nullopt;
  return NarrowImages{densely(stored.reshape(images.shape())), zero_point, scale};
}

/// Builds a convolution or a pooling as a `Stencil`. Its images and results are NCHW.
class StencilBuilder : public ConvolutionProblem {
 public:
  StencilBuilder(const Call& call, const Dims& kernel)
      : ConvolutionProblem(call[0], kernel, call.node().attributes, Layout::nchw), sizes_{image_count()} {
    stencil.groups = images.dim(1).size();
    for (int axis = 0; const OpenSlide& slide : slides) {
      sizes_ = joined(sizes_, Lengths{slide.input, slide.output, slide.before});
      stencil.kernel[axis] = slide.kernel;
      stencil.strides[axis] = slide.stride;
      stencil.dilations[axis++] = slide.dilation;
    }
  }

  Length image_count() const { return Length(images.dim(0)); }
  Length pixels() const { return slides[0].output * slides[1].output; }
  /// What `decide` says of the stencil at the sizes of each run.
  template <class Decide>
  auto chosen(Decide decide) const {
    const auto at = [decide, own = stencil](const Ints& sizes) {
      return static_cast<int64_t>(std::invoke(decide, with_sizes(own, sizes)));
    };
    return static_cast<std::invoke_result_t<Decide, const Stencil&>>(choose(sizes_, at));
  }

  bool has_channels_last() const {
    return node_of(images).is(Op::view) && stencil.groups * stencil.group_inputs > 1 &&
           has_contiguous_channels();
  }

  /// For one channel a group.
  Method depthwise_method() const {
    return has_channels_last() ? Method::channels_last : chosen(&Stencil::nchw_method);
  }

  /// The result as NCHW.
  Tensor apply(Method method, Tensor weights) {
    const OpDef& op = made_once([] {
      return OpDef{.id = Op::depthwise_stencil, .kind = OpKind::contract, .infer = [](const Call& call) {
                     return TensorType{f32, call->dims("space")};
                   }};
    });
    stencil.method = method;
    Tensor x = stencil.is_nchw() ? images : images.permute({0, 2, 3, 1});
    const bool may_widen = method == Method::channels_last && stencil.fold == Stencil::Fold::weighted;
    if (const auto narrow = may_widen ? narrow_source(x) : std::nullopt;
        narrow && chosen(&Stencil::rows_fit_cache)) {
      const auto as_row = [&](const Tensor& number) { return number.broadcast_to({1, stencil.groups}); };
      x = narrow->stored;
      stencil.source = x.dtype();
      if (is_byte(x.dtype())) weights = concat({weights, as_row(narrow->zero_point), as_row(narrow->scale)});
    }
    if (is_byte(images.dtype())) stencil.source = images.dtype();
    const Tensor y = apply_own(op, {x, weights}, attributes())[0];
    const Length height = slides[0].output, width = slides[1].output;
    return stencil.is_nchw() ? y.reshape({image_count(), -1, height, width})
                             : y.reshape({image_count(), height, width, -1}).permute({0, 3, 1, 2});
  }

  /// A filter's gradient as `parts` sums of the shape `each`, from that of the result as NCHW.
  Tensor filter_gradient(Method method, const Tensor& gradient, int64_t parts, const Lengths& each) {
    const OpDef& op = made_once([] {
      return OpDef{.id = Op::filter_gradient, .kind = OpKind::kernel, .infer = [](const Call& call) {
                     return TensorType{f32, call->dims("sums")};
                   }};
    });
    stencil.method = method;
    const Attributes all = attributes().with("sums", joined(Lengths{parts}, each));
    return apply_own(op, {images.permute({0, 2, 3, 1}), gradient.permute({0, 2, 3, 1})}, all)[0].sum(0);
  }

  /// Without what `with_sizes` adds.
  Stencil stencil;

 private:
  Attributes attributes() const {
    Ints geometry;
    for (const auto count : counts) geometry.push_back(stencil.*count);
    for (const auto pair : pairs) geometry = joined(geometry, stencil.*pair);
    const int64_t channels = stencil.groups * stencil.group_outputs;
    return {{"method", static_cast<int64_t>(stencil.method)},
            {"fold", static_cast<int64_t>(stencil.fold)},
            {"source", stencil.source},
            {"geometry", geometry},
            {"sizes", sizes_},
            {"space", stencil.is_nchw() ? Lengths{image_count(), channels, pixels()}
                                        : Lengths{1, image_count() * pixels(), channels}},
            {"depth", stencil.group_inputs * stencil.taps()}};
  }

  Lengths sizes_;
};

/// The side of the tiles for Winograd's method, or 0 if it does not pay.
int64_t winograd_tile(const Stencil& stencil, bool is_fixed) {
  constexpr Stencil::Pair ones = {1, 1};
  if (stencil.kernel != Stencil::Pair{3, 3} || stencil.strides != ones || stencil.dilations != ones ||
      stencil.groups != 1)
    return 0;
  // With fewer channels the transforms cost more than they save.
  constexpr int64_t least_inputs = 16, least_outputs = 12;
  constexpr int64_t least_narrow_inputs = 8, least_outputs_if_narrow = 32;
  // Transformed weights are about 3 or 5 times as large, which pays only where each serves many tiles.
  // Weights that change are transformed in every run.
  const int64_t least_tiles = is_fixed ? 36 : 200;
  const int64_t inputs = stencil.group_inputs, outputs = stencil.group_outputs;
  if (inputs < least_narrow_inputs) return 0;
  if (outputs < (inputs < least_inputs ? least_outputs_if_narrow : least_outputs)) return 0;
  for (const int64_t tile : {4, 2}) {
    const auto [height, width] = stencil.output;
    if (std::min(height, width) >= 3 * tile - 1 &&
        stencil.images * ceil_div(height, tile) * ceil_div(width, tile) >= least_tiles)
      return tile;
  }
  return 0;
}

/// Compares the shares of the lanes that do useful work, with pixels across them and with output channels.
bool is_faster_planar(const Stencil& stencil) {
  const auto filled = [](int64_t useful, int64_t all) {
    return static_cast<double>(useful) / static_cast<double>(all);
  };
  const auto [height, width] = stencil.output;
  const int64_t lanes = gemm().lanes, outputs = stencil.group_outputs,
                depth = stencil.group_inputs * stencil.taps();
  if (stencil.taps() == 1 && height * width >= 64) return true;
  if (outputs % lanes == 0) return false;  // The next layer is then fastest with its channels last.
  const int64_t gap = stencil.copies_columns() ? 0 : (stencil.span(1) - 1) / stencil.strides[1];
  const int64_t run = height * width + (height - 1) * gap;
  // Unaligned taps slow the one, the more so once they outgrow the first cache. The other must transpose its
  // result, and one vector of outputs leaves it waiting for its sums.
  const bool is_deep = depth * 4 * lanes * int64_t{sizeof(float)} > 2 * l1_bytes() && outputs > 2 * lanes;
  return (is_deep ? 0.7 : 0.85) * filled(height * width, round_up(run, 4 * lanes)) >
         (outputs < lanes ? 0.7 : 1) * filled(outputs, round_up(outputs, lanes)) * filled(depth, depth + 12);
}

bool suits_grouped_method(const Stencil& stencil) {
  const int64_t stride = stencil.strides[1], length = stencil.output[1];
  const bool has_centres_inside =
      stencil.before[1] <= 1 && (length - 1) * stride - stencil.before[1] + 1 < stencil.input[1];
  return stencil.group_outputs % gemm().lanes == 0 && stencil.group_outputs <= gemm().panel_width &&
         stencil.kernel[1] == 3 && stencil.dilations[1] == 1 && stride <= 2 && has_centres_inside &&
         length >= Stencil::slid && 4 * length >= 3 * round_up(length, Stencil::slid);
}

std::optional<Tensor> convolve(StencilBuilder& problem, const Tensor& weight, bool is_fixed) {
  Stencil& stencil = problem.stencil;
  const int64_t outputs = stencil.group_outputs;
  stencil.tile = problem.chosen([=](const Stencil& sized) { return winograd_tile(sized, is_fixed); });
  if (stencil.tile != 0) return problem.apply(Method::winograd, winograd_weights(weight, stencil.tile));
  if (stencil.group_inputs == 1 && outputs == 1 && problem.depthwise_method() != Method::planar)
    return problem.apply(problem.depthwise_method(), weight.flatten(1).transpose().contiguous());

  if (stencil.groups > 1 && problem.has_channels_last() && problem.chosen(suits_grouped_method)) {
    const Tensor by_vectors = weight.reshape({-1, gemm().lanes, stencil.group_inputs, stencil.kernel[0], 3});
    return problem.apply(Method::grouped, by_vectors.permute({0, 3, 2, 4, 1}).contiguous());
  }

  // One output would fill no vector, so its channels are convolved apart and then added.
  if (outputs == 1 && stencil.groups == 1 && stencil.taps() > 1 && problem.has_channels_last()) {
    std::swap(stencil.groups, stencil.group_inputs);
    return problem.apply(Method::channels_last, weight[0].flatten(1).transpose().contiguous()).sum(1, true);
  }

  // The other methods put pixels in the vectors, so they keep NCHW images as they are.
  const bool is_pointwise = std::ranges::all_of(problem.slides, [](const OpenSlide& slide) {
    return slide.kernel == 1 && slide.stride == 1 && slide.output == slide.input;
  });
  if (is_pointwise && stencil.groups == 1 && !problem.has_channels_last() &&
      !is_small(problem.pixels(), 64)) {
    return matmul(weight.flatten(1), problem.images.flatten(2))
        .reshape({problem.image_count(), outputs, problem.slides[0].output, problem.slides[1].output});
  }
  const bool wastes_lanes = 5 * outputs < 4 * round_up(outputs, gemm().lanes);
  const bool is_planar = stencil.groups > 1
                             ? wastes_lanes || !problem.has_channels_last()
                             : !problem.has_channels_last() && problem.chosen(is_faster_planar);
  if (is_planar && (outputs == 1 || problem.pixels() >= 32) && problem.chosen(&Stencil::fits_scratch))
    return problem.apply(Method::planar, weight);

  // A few channels are slow to transpose, and a matrix product can read them where they are.
  if (stencil.groups > 1 || stencil.group_inputs >= 8 || problem.has_channels_last()) return std::nullopt;
  const std::vector<OpenSlide> slides =
      joined(std::vector{still(problem.image_count()), still(stencil.group_inputs)}, problem.slides);
  const OpenWindow patches = patches_of(slides).permuted({0, 2, 3, 1, 6, 7});
  return contract(view(pad_for(problem.images, slides, 0.0), patches),
                  weight.reshape({outputs, -1, stencil.kernel[0], stencil.kernel[1]}).permute({1, 2, 3, 0}),
                  0, 3)
      .permute({0, 3, 1, 2});
}

/// How many parts of the images Winograd's method should sum a filter's gradient in, or 0 if it does not pay.
int64_t winograd_gradient_parts(const Stencil& stencil) {
  constexpr Stencil::Pair ones = {1, 1};
  const int64_t tiles = stencil.images * ceil_div(stencil.output[0], 4) * ceil_div(stencil.output[1], 4);
  if (stencil.kernel != Stencil::Pair{3, 3} || stencil.strides != ones || stencil.dilations != ones ||
      stencil.groups != 1 || std::min(stencil.group_inputs, stencil.group_outputs) < 16 || tiles < 16 ||
      std::min(stencil.output[0], stencil.output[1]) < 4)
    return 0;
  const int64_t blocks = ceil_div(stencil.group_inputs, 64) * ceil_div(stencil.group_outputs, 64);
  return blocks >= 16 || tiles < 256 ? 1 : blocks >= 4 || tiles < 2048 ? 4 : 16;
}

/// As a convolution, so that it gets the same kernels. `gradient` is NCHW.
std::optional<Tensor> input_gradient(const StencilBuilder& problem, const Tensor& gradient,
                                     const Tensor& weight) {
  const Stencil& stencil = problem.stencil;
  const bool is_strided = stencil.strides != Stencil::Pair{1, 1};
  if (stencil.taps() == 1 || (is_strided && !lengths_of(problem.images).are_fixed())) return std::nullopt;
  Ints before, after, left_over;
  for (const OpenSlide& slide : problem.slides) {
    const Length reach = slide.reach();
    if (!slide.before.is_fixed() || !reach.is_fixed() || slide.before >= slide.span() ||
        reach >= slide.span())
      return std::nullopt;
    before.push_back(is_strided ? slide.before.pinned() : slide.span() - 1 - slide.before.pinned());
    after.push_back(is_strided ? std::max<int64_t>(reach.pinned(), 0) : slide.span() - 1 - reach.pinned());
    left_over.push_back(std::max<int64_t>(-reach.pinned(), 0));
  }
  const Attributes attributes = {{"groups", stencil.groups},
                                 {"strides", joined(Ints(), stencil.strides)},
                                 {"dilations", joined(Ints(), stencil.dilations)},
                                 {"padding", before},
                                 {"padding_end", after},
                                 {"padding_style", static_cast<int64_t>(PaddingStyle::explicit_padding)},
                                 {"layout", static_cast<int64_t>(Layout::nchw)}};
  const Tensor filters = weight.reshape({weight.dim(0), weight.dim(1), stencil.kernel[0], stencil.kernel[1]});
  if (is_strided)
    return apply(Op::convolution_transpose, {gradient, filters, Tensor()},
                 attributes.with("output_padding", left_over).with("output_lengths", Ints()));
  const Tensor flipped = reverse(filters, {2, 3})
                             .reshape({stencil.groups, stencil.group_outputs, stencil.group_inputs,
                                       stencil.kernel[0], stencil.kernel[1]});
  return apply(Op::convolution, {gradient, flipped.transpose(1, 2).flatten(0, 1), Tensor()}, attributes);
}

std::optional<Tensors> rewrite_gradient(const Call& call, StencilBuilder& problem) {
  const Stencil& stencil = problem.stencil;
  const bool is_depthwise = stencil.groups > 1 && stencil.group_inputs == 1 && stencil.group_outputs == 1;
  if (call.count(2) == 0 || (stencil.groups > 1 && !is_depthwise)) return std::nullopt;
  const Tensor gradient = problem.from_caller(call[2]);
  Tensors results = call.node().op->decompose(call);
  if (const std::optional<Tensor> for_input = input_gradient(problem, gradient, call[1]))
    results[0] = problem.to_caller(*for_input);
  if (is_depthwise) {
    const int64_t parts =
        problem.chosen([](const Stencil& sized) { return sized.images * sized.output[0] >= 64 ? 8 : 1; });
    results[1] =
        problem.filter_gradient(Method::channels_last, gradient, parts, {stencil.taps(), stencil.groups})
            .transpose();
  } else if (const int64_t parts = problem.chosen(winograd_gradient_parts); parts != 0) {
    results[1] = problem.filter_gradient(Method::winograd, gradient, parts,
                                         {stencil.group_outputs, stencil.group_inputs, 9});
  }
  results[1] = results[1].reshape(call[1].shape());
  return results;
}

/// How many elements each window along an axis holds.
Tensor window_counts(const Graph& graph, const OpenSlide& slide, bool counts_padding) {
  const Length first = counts_padding ? 0 : slide.before;
  const Length end = slide.before + slide.input + (counts_padding ? slide.after : 0);
  if (first == 0 && slide.reach() <= (counts_padding ? slide.after : 0))
    return constant(graph, Ints{slide.kernel}).to(f32);
  const Tensor starts = graph.iota({slide.output}) * slide.stride;
  const auto taps_before = [&](const Length& position) {
    return floor_divide(number_like(position + slide.dilation - 1, starts) - starts, slide.dilation)
        .clamp(0, slide.kernel);
  };
  return (taps_before(end) - taps_before(first)).to(f32);
}

std::optional<Tensors> rewrite_average(const Call& call) {
  const Ints kernel = per_axis(call.node().attributes, "kernel", 2, 1);
  StencilBuilder problem(call, kernel);
  const bool is_global = problem.pixels() == 1;
  if (is_global || !problem.chosen(&Stencil::fits_scratch)) return std::nullopt;
  problem.stencil.fold = Stencil::Fold::sum;
  const Tensor sums = problem.apply(problem.depthwise_method(), constant(call.graph(), 0.0, f32));
  const auto along = [&](int axis) {
    return window_counts(call.graph(), problem.slides[axis], call->flag("count_padding"));
  };
  return problem.to_caller(sums / (along(0).expand_dims(1) * along(1)).contiguous());
}

bool is_positive_constant(Tensor x) {
  while (node_of(x).is(Op::view)) x = call_of(x)[0];
  if (!node_of(x).is(Op::constant) || count_in(x) != 1) return false;
  const auto number = node_of(x).attributes.array().item<float>();
  return number > 0 && std::isfinite(number);
}

/// The largest of dequantised bytes is that of the bytes. The layer before then stores them as they are.
std::optional<Tensors> rewrite_maximum_of_bytes(const Call& call) {
  StencilBuilder problem(call, per_axis(call.node().attributes, "kernel", 2, 1));
  const auto may_miss_image = [](const OpenSlide& slide) {
    return slide.dilation != 1 || slide.before >= slide.kernel || slide.reach() >= slide.kernel;
  };
  if (!problem.has_channels_last()) return std::nullopt;
  std::optional<NarrowImages> narrow;
  if (!is_byte(call.dtype(0))) {
    narrow = narrow_source(problem.images.permute({0, 2, 3, 1}));
    if (!narrow || !is_byte(narrow->stored.dtype()) || !is_positive_constant(narrow->scale) ||
        std::ranges::any_of(problem.slides, may_miss_image))
      return std::nullopt;
    problem.images = narrow->stored.permute({0, 3, 1, 2});
  }
  problem.stencil.fold = Stencil::Fold::maximum;
  const Tensor levels =
      problem.to_caller(problem.apply(Method::channels_last, constant(call.graph(), 0.0, f32)));
  Tensors results = call.node().op->decompose(call);
  results[0] = narrow ? (levels - narrow->zero_point) * narrow->scale : levels.to(call[0]);
  return results;
}

}  // namespace

Shape Stencil::space() const {
  const int64_t pixels = output[0] * output[1], channels = groups * group_outputs;
  return is_nchw() ? Shape{images, channels, pixels} : Shape{1, images * pixels, channels};
}

Method Stencil::nchw_method() const {
  // Transposing costs less than unaligned taps do, as long as a band of rows stays in the cache.
  const int64_t rows = std::min(least_band(), output[0]) * strides[0] + span(0), lanes = gemm().lanes;
  const bool fits = rows <= l2_bytes() / 2 / (lanes * int64_t{sizeof(float)}) / padded_width();
  // With long rows and few taps at stride 1, the planar method has little to lose.
  const bool is_close = strides[1] == 1 && taps() <= 9 && input[1] >= 2 * lanes;
  return fits && 100 * groups >= (is_close ? 85 : 55) * round_up(groups, lanes) ? Method::transposed
                                                                                : Method::planar;
}

bool Stencil::fits_scratch() const {
  const auto row = static_cast<double>(output[1] * strides[1] + span(1));
  return row * static_cast<double>(group_inputs * (span(0) + strides[0])) <= (1 << 20);
}

bool Stencil::rows_fit_cache() const {
  return span(0) <= l2_bytes() / int64_t{sizeof(float)} / groups / input[1];
}

Stencil Stencil::of(const Attributes& attributes) {
  Stencil stencil{attributes.choice<Method>("method"), attributes.choice<Fold>("fold")};
  stencil.source = attributes.dtype("source");
  auto next = attributes.ints("geometry").begin();
  for (const auto count : counts) stencil.*count = *next++;
  for (const auto pair : pairs) {
    for (int64_t& entry : stencil.*pair) entry = *next++;
  }
  return with_sizes(stencil, attributes.ints("sizes"));
}

std::optional<Tensors> rewrite_sliding(const Call& call,
                                       const std::function<bool(const Tensor&)>& is_weight) {
  if (!call.node().is_one_of(
          {Op::average_pool_2d, Op::max_pool_2d, Op::convolution, Op::convolution_gradient}))
    return std::nullopt;
  const bool is_maximum = call.node().is(Op::max_pool_2d);
  if ((call.dtype(0) != f32 && !(is_maximum && is_byte(call.dtype(0)))) || call.type(0).rank() > 4 ||
      call.count(0) == 0 || call->choice<Layout>("layout") == Layout::chwn)
    return std::nullopt;
  if (is_maximum) return rewrite_maximum_of_bytes(call);
  if (call.node().is(Op::average_pool_2d)) return rewrite_average(call);

  StencilBuilder problem(call, part(call.type(1).shape, 2));
  problem.stencil.groups = call->integer("groups");
  problem.stencil.group_outputs = call.sizes(1)[0] / problem.stencil.groups;
  problem.stencil.group_inputs = call.sizes(1)[1];
  if (call.node().is(Op::convolution_gradient)) return rewrite_gradient(call, problem);
  const std::optional<Tensor> y = convolve(problem, call[1], is_weight(call[1]));
  if (!y) return std::nullopt;
  if (!call.has(2)) return problem.to_caller(*y);
  // Fused, the rounding of a bias in training would be repeated for every pixel.
  const Tensor bias = node_of(call[2]).is(Op::cast) ? call[2].contiguous() : call[2];
  return problem.to_caller(*y + bias.reshape({-1, 1, 1}));
}

std::unique_ptr<Task> make_stencil_task(const Stencil& stencil, const ContractionStep& step, int threads) {
  if (stencil.method == Method::winograd) return make_winograd_task(stencil, step, threads);
  if (stencil.method == Method::grouped) return make_grouped_task(stencil, step, threads);
  if (stencil.method == Method::transposed) return make_transposed_task(stencil, step, threads);
  return (stencil.method == Method::planar ? make_planar_task : make_channels_task)(stencil, step, threads);
}

std::unique_ptr<Task> make_plain_pool_task(const CallStep& step, int threads) {
  const PoolGeometry pool = PoolGeometry::of(step.attributes);
  const auto is_still = [&](int axis) {
    return pool.kernel[axis] == 1 && pool.strides[axis] == 1 && pool.output[axis] == pool.input[axis];
  };
  const bool is_planar = is_still(1);
  if (step.outputs[1].buffer >= 0 || !is_still(0) || (!is_planar && !is_still(3))) return nullptr;
  Stencil stencil{is_planar ? Method::planar : Method::channels_last, Stencil::Fold::maximum};
  stencil.images = step.inputs[0].window.shape[0] * pool.input[0];
  stencil.groups = pool.input[is_planar ? 1 : 3];
  for (std::size_t i = 0;
       const auto& four : {pool.input, pool.output, pool.kernel, pool.strides, pool.dilations, pool.before})
    std::copy_n(four.begin() + (is_planar ? 2 : 1), 2, (stencil.*pairs.at(i++)).begin());
  if (is_planar) stencil.method = stencil.nchw_method();
  if (!stencil.fits_scratch()) return nullptr;

  const ContractionStep::Factor x{step.inputs[0].buffer, step.inputs[0].window.offset};
  ContractionStep plain{.a = x, .b = x, .epilogue = {.shape = stencil.space()}};
  plain.epilogue.accesses = {{step.outputs[0].buffer, Window::dense(stencil.space()).strides}};
  plain.epilogue.instructions = {{.kind = Instruction::Kind::product},
                                 {.kind = Instruction::Kind::store, .operands = {0, -1, -1}, .access = 0}};
  return make_stencil_task(stencil, plain, threads);
}

}  // namespace plait::detail::cpu
