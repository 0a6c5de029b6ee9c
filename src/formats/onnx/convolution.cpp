// Convolution and pooling. The input is `[N, C, spatial...]`.
#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

/// An attribute with `count` numbers from `lowest`. The upper bound keeps their sums and products in range.
Ints sized(const Op& op, std::string_view name, int64_t count, int64_t fallback, int64_t lowest) {
  Ints values = op.ints(name, Ints(count, fallback));
  const auto is_valid = [&](int64_t value) { return value >= lowest && value < 1 << 30; };
  if (std::ssize(values) != count || !std::ranges::all_of(values, is_valid))
    fail("{} must be {} numbers from {} up, got {}", name, count, lowest, values);
  return values;
}

/// What convolution and pooling have in common.
struct Sliding {
  int64_t rank;
  Ints strides;
  Ints dilations;
  Ints before;
  Ints after;
  PaddingStyle style;

  explicit Sliding(const Op& op) : rank(op[0].rank() - 2) {
    if (rank < 1 || rank > 3) fail("the input must have one to three spatial axes, got {}", op[0]);
    strides = sized(op, "strides", rank, 1, 1);
    dilations = sized(op, "dilations", rank, 1, 1);
    const Ints pads = sized(op, "pads", 2 * rank, 0, 0);
    const int choice = op.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
    style = static_cast<PaddingStyle>(choice);
    before = choice == 0 ? part(pads, 0, rank) : Ints(rank);
    after = choice == 0 ? part(pads, rank) : Ints(rank);
  }
};

Tensor convolve(const Op& op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const ConvolutionOptions& options) {
  require_same_dtype(type_of(x), type_of(weight));
  ConvolutionOptions all = options;
  all.bias = op.narrowed(bias);
  all.groups = op.integer("group", 1);
  all.layout = Layout::nchw;
  op.ignore({"kernel_shape"});
  return convolution(op.narrowed(x), op.narrowed(weight), all).to(x);
}

/// `[C, O/G, kernel...]` as the weight of the convolution that runs the other way: `[O, C/G, kernel...]`.
Tensor reversed_weight(const Op& op, Tensor weight) {
  for (int axis = 2; axis < weight.rank(); ++axis) weight = weight.slice(axis, {.step = -1});
  return op.reshape(weight, {op.integer("group", 1), -1, op.lengths(weight, 1)})
      .transpose(1, 2)
      .flatten(0, 1);
}

/// A convolution of the input with zeros put between its elements.
Tensor translate_conv_transpose(const Op& op) {
  const Sliding sliding(op);
  const Ints extra = sized(op, "output_padding", sliding.rank, 0, 0);
  const Ints output = op.ints("output_shape", Ints());
  if (!output.empty() && std::ssize(output) < sliding.rank) fail("output_shape {} is too short", output);
  Tensor x = op[0];
  std::vector<Operand> begin = {0, 0};
  std::vector<Operand> end = {0, 0};
  for (int64_t i = 0; i < sliding.rank; ++i) {
    const int64_t axis = i + 2;
    const int64_t stride = sliding.strides[i];
    const Tensor length = op.length(op[0], axis);
    const Tensor reach = (op.length(op[1], axis) - 1) * sliding.dilations[i];
    Operand before = sliding.before[i];
    Operand after = sliding.after[i];
    if (!output.empty() || sliding.style >= PaddingStyle::same_upper) {
      const Operand wanted = output.empty() ? length * stride : Operand(output.end()[i - sliding.rank]);
      const Tensor total = (length - 1) * stride + extra[i] + reach + 1 - wanted;
      before = floor_divide(maximum(total, 0) + (sliding.style == PaddingStyle::same_upper ? 0 : 1), 2);
      after = total - before;
    }
    begin.emplace_back(reach - before);
    end.emplace_back(reach - after + (extra[i] - (stride - 1)));
    Ints gaps(x.rank() + 1);
    gaps[axis + 1] = stride - 1;
    x = x.expand_dims(axis + 1).pad(PadMode::zero, Ints(gaps.size()), gaps).flatten(axis, axis + 1);
  }
  return convolve(op, op.pad(x, op.list(begin), op.list(end)), reversed_weight(op, op[1]), op.optional(2),
                  {.dilations = sliding.dilations});
}

/// Plait pools over two or four axes. One or three get another that stands still: a new one, or the channels.
struct Pooling {
  PoolOptions options;
  int64_t rank;

  explicit Pooling(const Op& op) {
    const Sliding sliding(op);
    rank = sliding.rank;
    const auto even = [&](const Ints& values, int64_t still) {
      return joined(Ints(rank % 2, still), values);
    };
    options = {.kernel = even(sized(op, "kernel_shape", rank, 0, 1), 1),
               .strides = even(sliding.strides, 1),
               .dilations = even(sliding.dilations, 1),
               .padding = even(sliding.before, 0),
               .padding_end = even(sliding.after, 0),
               .padding_style = sliding.style,
               .ceil_mode = op.flag("ceil_mode") && sliding.style == PaddingStyle::explicit_padding,
               .index_mode = rank == 3 ? IndexMode::global_3d : IndexMode::global_2d};
    if (rank < 3) options.layout = Layout::nchw;
  }

  Tensor enter(const Tensor& x) const { return rank == 1 ? x.expand_dims(2) : x; }
  Tensor leave(const Tensor& y) const { return rank == 1 ? y.squeeze(2) : y; }
  Tensor average(const Tensor& x) const {
    return leave((rank == 3 ? average_pool_4d : average_pool_2d)(enter(x), options, {}));
  }
};

Tensors translate_max_pool(const Op& op) {
  const Pooling pooling(op);
  const Tensor x = op[0];
  const bool is_3d = pooling.rank == 3;
  const bool is_column_major = op.flag("storage_order");
  if (!op.wants(1))
    return pooling.leave((is_3d ? max_pool_4d : max_pool_2d)(pooling.enter(x), pooling.options, {}));
  if (is_column_major) fail("column-major indices are not supported");
  const auto [values, indices] =
      (is_3d ? max_pool_4d_with_indices : max_pool_2d_with_indices)(pooling.enter(x), pooling.options, {});
  const Tensor plane = op.positions(x, 0) * op.length(x, 1) + op.positions(x, 1);
  return {pooling.leave(values), pooling.leave(indices) + plane * op.lengths(x, 2).prod()};
}

Tensor translate_average_pool(const Op& op) {
  Pooling pooling(op);
  pooling.options.count_padding = op.flag("count_include_pad");
  return pooling.average(op[0]);
}

Tensor translate_lp_pool(const Op& op) {
  Pooling pooling(op);
  if (pooling.options.ceil_mode) fail("ceil_mode is not supported");
  pooling.options.count_padding = true;
  const auto p = static_cast<double>(op.integer("p", 2));
  const Tensor sums = pooling.average(power(abs(widened(op[0])), p)) * element_count(pooling.options.kernel);
  return power(sums, 1 / p).to(op[0]);
}

Ints spatial_axes(const Op& op) { return sequence(2, op[0].rank()); }

Tensor translate_global_lp_pool(const Op& op) {
  const auto p = static_cast<double>(op.integer("p", 2));
  return power(power(abs(widened(op[0])), p).sum(spatial_axes(op), true), 1 / p).to(op[0]);
}

}  // namespace

Tensor convolution_of(const Op& op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Sliding sliding(op);
  return convolve(op, x, weight, bias,
                  {.strides = sliding.strides,
                   .dilations = sliding.dilations,
                   .padding = sliding.before,
                   .padding_end = sliding.after,
                   .padding_style = sliding.style});
}

Operators convolution_operators() {
  using Node = const Op&;
  return {
      {.name = "Conv",
       .translate = [](Node op) { return convolution_of(op, op[0], op[1], op.optional(2)); },
       .is_layer = true},
      {.name = "ConvTranspose", .translate = translate_conv_transpose, .is_layer = true},
      {"AveragePool", translate_average_pool},
      {"LpPool", translate_lp_pool},
      {"MaxPool", translate_max_pool},
      {"GlobalAveragePool", [](Node op) { return op[0].mean(spatial_axes(op), true); }},
      {"GlobalLpPool", translate_global_lp_pool},
      {"GlobalMaxPool", [](Node op) { return op[0].max(spatial_axes(op), true); }},
  };
}

}  // namespace plait::detail::onnx
