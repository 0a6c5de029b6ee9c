#include "backends/cuda/convolution/winograd.hpp"

#include <algorithm>

#include "backends/shared/convolution.hpp"
#include "backends/shared/operands.hpp"

namespace plait::detail::cuda {
namespace {

constexpr int64_t tile_side = 4;
constexpr int64_t plane_count = 36;

/// The tiles of the output, as `[N, down, across]`.
template <class Int>
ListOf<Int> tile_grid(const BasicConvolution<Int>& convolution) {
  const ListOf<Int>& output = convolution.output;
  return {output[0], ceil_div(output[1], tile_side), ceil_div(output[2], tile_side)};
}

/// The sum over the tiles that makes the filter's gradient is cut into parts of whole vectors, to fill the
/// GPU. This gives their number and their length.
template <class Int>
ListOf<Int> tile_parts(const BasicConvolution<Int>& convolution) {
  const Int tiles = element_count(tile_grid(convolution)), parts = ceil_div(tiles, 256);
  return {parts, round_up(ceil_div(tiles, parts), lanes_of(f32))};
}

template <class Int>
ListOf<Int> plane_shape(const BasicConvolution<Int>& convolution, const Int& channels) {
  const Int tiles = element_count(tile_parts(convolution));
  return convolution.is_planar ? ListOf<Int>{channels, tiles} : ListOf<Int>{tiles, channels};
}

const OpDef& spread_operation() {
  static const auto& op = *new OpDef{
      .id = Op::winograd_spread, .kind = OpKind::kernel, .infer = [](const Call& call) {
        const auto convolution = OpenConvolution::of(call.node().attributes);
        return Types{TensorType{
            f32, joined(Lengths{plane_count},
                        plane_shape(convolution,
                                    (call->flag("of_output") ? convolution.output : convolution.image)[3]))}};
      }};
  return op;
}

const OpDef& gather_operation() {
  static const auto& op = *new OpDef{
      .id = Op::winograd_gather, .kind = OpKind::kernel, .optional_from = 1, .infer = [](const Call& call) {
        const auto convolution = OpenConvolution::of(call.node().attributes);
        return Types{TensorType{f32, pick(convolution.output, convolution.memory_order())}};
      }};
  return op;
}

/// `[36, 3, 3]`: what each tap of a filter adds to each plane.
Tensor filter_transform(const Graph& graph) {
  constexpr std::array points = {0.0, 1.0, -1.0, 0.5, -2.0};  // Those of `winograd.cu`.
  return shared_constant(graph, winograd_filter_transform(points).reshape({plane_count, 3, 3}));
}

}  // namespace

bool suits_winograd(const Convolution& convolution) {
  const Shape& filter = convolution.filter;
  if (part(filter, 1, std::ssize(filter) - 1) != Shape{3, 3} || convolution.groups() > 1 ||
      std::ranges::max(joined(convolution.strides, convolution.dilations)) > 1 ||
      std::ranges::max(convolution.padded_image()) >= 1 << 30)
    return false;
  // The planes take over twice the memory of the images, and four times that of the filter, which pays only
  // with many channels, many tiles and much arithmetic to save.
  constexpr int64_t least_channels = 48, least_tiles = 128;
  constexpr double least_products = 0x1p29;
  const int64_t tiles = element_count(tile_grid(convolution));
  const int64_t pixels = element_count(convolution.output) / filter[0];
  return std::min(filter[0], filter[3]) >= least_channels && tiles >= least_tiles && pixels >= 10 * tiles &&
         static_cast<double>(pixels) * static_cast<double>(element_count(filter)) >= least_products;
}

Tensor by_winograd(const OpenConvolution& convolution, const Tensor& image, const Tensor& filter,
                   const Tensor& bias) {
  const Ints order = convolution.memory_order();
  const Attributes attributes = convolution.attributes();
  const Tensor stored = densely(image.permute(order));
  const Tensor planes = apply_own(spread_operation(), {stored}, attributes)[0];
  const Tensor magnitudes = abs(stored).max(convolution.is_planar ? 1 : 3);
  const Tensor weights = contract(filter_transform(image.graph()), filter.permute({1, 2, 0, 3}), 0, 2);
  const Tensor sums =
      convolution.is_planar ? contract(weights, planes, 1, 1) : contract(planes, weights.transpose(), 1, 1);
  return apply_own(gather_operation(),
                   {densely(sums), bias.is_defined() ? densely(bias) : bias, stored, densely(magnitudes),
                    densely(filter.permute({1, 2, 3, 0}))},
                   attributes)[0]
      .permute(inverse_permutation(order));
}

Tensor filter_gradient_by_winograd(const OpenConvolution& convolution, const Tensor& image,
                                   const Tensor& gradient) {
  const auto planes_of = [&](const Tensor& x, const Attributes& attributes) {
    const Tensor planes =
        apply_own(spread_operation(), {densely(x.permute(convolution.memory_order()))}, attributes)[0];
    const Tensor by_tile = convolution.is_planar ? planes.transpose() : planes;
    return by_tile.reshape(
        joined(Lengths{plane_count}, tile_parts(convolution), part(lengths_of(by_tile), 2)));
  };
  const Attributes attributes = convolution.attributes();
  const Tensor sums = contract(planes_of(gradient, attributes.with("of_output", true)).transpose(),
                               planes_of(image, attributes), 2, 1)
                          .sum(1);
  return contract(filter_transform(image.graph()).permute({1, 2, 0}), sums, 0, 1).permute({2, 0, 1, 3});
}

Launches winograd_launches(const CallStep& step, const StepContext& /*context*/) {
  constexpr int64_t block_threads = 128;
  const bool spreads = step.op == &spread_operation();
  const Convolution convolution = Convolution::of(step.attributes);
  const bool has_patches = spreads && !step.attributes.flag("of_output");
  const Shape& shape = has_patches ? convolution.image : convolution.output;
  const Ints order = convolution.memory_order();
  const auto strides_of = [&](const Shape& lengths) {
    return Window::dense(pick(lengths, order)).permuted(inverse_permutation(order)).strides;
  };
  const Shape plane = plane_shape(convolution, shape[3]);
  const int64_t plane_size = element_count(plane);

  KernelWriter out(std::string(step.op->name()), "winograd.cu",
                   std::max(plane_count * plane_size, std::max(8 * element_count(convolution.padded_image()),
                                                               element_count(convolution.filter))));
  out.line("const Index size = {}, place = Index(blockIdx.x) * blockDim.x + threadIdx.x;",
           out.index(plane_size));
  out.line("if (place >= size) return;\n{}", out.unravel("place", plane));
  out.line("{}", out.unravel(convolution.is_planar ? "c1" : "c0", tile_grid(convolution), 2));
  out.line("const Index channel = {};", convolution.is_planar ? "c0" : "c1");
  const auto number = [&](int64_t value) { return out.parameter("int", {{value}}); };
  const auto patch_of = [&](const std::string& data, const Shape& lengths, const Strides& apart,
                            const Ints& before) {
    const auto corner = [&](int axis) {
      return format("int(c{}) * tile_side - {}", 3 + axis, number(before[axis]));
    };
    // The tiles that fill the last part lie in an image with no rows.
    return "{" +
           join({format("{} + (c2 * {} + channel * {})", data, out.index(apart[0]), out.index(apart[3])),
                 out.index(apart[1]), out.index(apart[2]),
                 format("c2 < {} ? {} : 0", out.index(lengths[0]), number(lengths[1])), number(lengths[2]),
                 corner(0), corner(1)}) +
           "}";
  };
  const std::string patch = patch_of(spreads ? out.input(step.inputs[0]) : out.output(step.outputs[0]), shape,
                                     strides_of(shape), has_patches ? convolution.before : Ints{0, 0});
  if (spreads) {
    out.call(has_patches ? "spread_patch" : "spread_tile",
             {patch, out.output(step.outputs[0]) + " + place", "size"});
  } else {
    const BufferView& bias = step.inputs[1];
    const Shape& image = convolution.image;
    const auto in_first_channel = [&](const BufferView& view, const Strides& apart) {
      return patch_of(out.input(view), image, joined(part(apart, 0, 3), Strides{0}), convolution.before);
    };
    const std::string operands =
        join({in_first_channel(step.inputs[2], strides_of(image)),
              in_first_channel(step.inputs[3], Window::dense(part(image, 0, 3)).strides),
              out.input(step.inputs[4]) + " + channel", out.index(strides_of(image)[3]), out.index(image[3]),
              out.index(shape[3]), out.number(double{winograd_least_share}, f32),
              out.number(double{winograd_largest_input}, f32)});
    out.call(format("gather_tile<{}>", convolution.is_planar && shape[2] % tile_side == 0),
             {out.input(step.inputs[0]) + " + place", "size",
              bias.buffer < 0 ? "-0.0f" : out.input(bias) + "[channel]", patch, "{" + operands + "}"});
  }
  return {{out.finish(ceil_div(plane_size, block_threads), block_threads)}};
}

}  // namespace plait::detail::cuda
