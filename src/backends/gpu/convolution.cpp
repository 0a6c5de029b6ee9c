#include "backends/gpu/convolution.hpp"

#include <algorithm>

#include "backends/shared/operands.hpp"
#include "core/process/made_once.hpp"

namespace plait::detail::gpu {
namespace {

template <class Geometry>
constexpr std::array lists = {
    std::pair("image", &Geometry::image),         std::pair("filter", &Geometry::filter),
    std::pair("output", &Geometry::output),       std::pair("strides", &Geometry::strides),
    std::pair("dilations", &Geometry::dilations), std::pair("before", &Geometry::before),
    std::pair("after", &Geometry::after)};

template <Lengths OpenConvolution::* result>
Types infer_convolution(const Call& call) {
  const OpenConvolution convolution = OpenConvolution::of(call.node().attributes);
  return TensorType{call.dtype(0), pick(convolution.*result, convolution.memory_order())};
}

const OpDef& operation_for(Unknown unknown) {
  const auto& operations = made_once([] {
    return std::array<OpDef, 3>{
        {{.id = Op::convolve, .kind = OpKind::contract, .infer = infer_convolution<&OpenConvolution::output>},
         {.id = Op::convolve_to_image,
          .kind = OpKind::kernel,
          .infer = infer_convolution<&OpenConvolution::image>},
         {.id = Op::convolve_to_filter,
          .kind = OpKind::kernel,
          .infer = infer_convolution<&OpenConvolution::filter>}}};
  });
  return operations.at(static_cast<std::size_t>(unknown));
}

/// Repeats the last channel, for filters of zeros to meet. Unlike padding, that takes one kernel.
Tensor with_repeated_channel(const Tensor& image, int64_t channels) {
  const Ints order = window_in_memory(image).memory_order();
  const Ints back = inverse_permutation(order);
  Ints sources = sequence(0, channels);
  for (int64_t& source : sources) source = std::min(source, lengths_of(image)[3].pinned() - 1);
  const Tensor indices = constant(image.graph(), sources).reshape(pick(Shape{1, 1, 1, channels}, order));
  return gather_in_range(image.permute(order), indices, back[3]).permute(back);
}

}  // namespace

template <class Int>
BasicConvolution<Int> BasicConvolution<Int>::of(const Attributes& attributes) {
  BasicConvolution convolution = {.is_planar = attributes.flag("planar")};
  for (const auto& [name, list] : lists<BasicConvolution>) {
    if constexpr (std::same_as<Int, Length>) {
      convolution.*list = attributes.lengths(name);
    } else {
      convolution.*list = attributes.ints(name);
    }
  }
  return convolution;
}

template <class Int>
Attributes BasicConvolution<Int>::attributes() const {
  Attributes attributes = {{"planar", is_planar}};
  for (const auto& [name, list] : lists<BasicConvolution>) attributes.set(name, this->*list);
  return attributes;
}

template <class Int>
ListOf<Int> BasicConvolution<Int>::padded_image() const {
  ListOf<Int> shape = image;
  for (std::size_t axis = 0; axis < before.size(); ++axis) shape[axis + 1] += before[axis] + after[axis];
  return shape;
}

template <class Int>
ListOf<Int> BasicConvolution<Int>::space() const {
  const Int pixels = element_count(part(output, 1, std::ssize(output) - 1));
  return is_planar ? ListOf<Int>{output.front(), output.back(), pixels}
                   : ListOf<Int>{1, output.front() * pixels, output.back()};
}

template <class Int>
Ints BasicConvolution<Int>::memory_order() const {
  const auto last = std::ssize(image) - 1;
  return is_planar ? joined(Ints{0, last}, sequence(1, last)) : sequence(0, last + 1);
}

template struct BasicConvolution<int64_t>;
template struct BasicConvolution<Length>;

ConvolutionBuilder::ConvolutionBuilder(const Tensor& x, const Tensor& weight, const Attributes& attributes)
    : ConvolutionProblem(x, part(weight.shape(), 2), attributes, Layout::nhwc),
      filter(with_height(weight.permute(filter_order()))) {
  geometry = {lengths_of(images), lengths_of(filter).pinned(), {lengths_of(images)[0]}};
  geometry.image.back() = geometry.image.back().pinned();
  for (const OpenSlide& slide : slides) {
    geometry.output.push_back(slide.output);
    geometry.strides.emplace_back(slide.stride);
    geometry.dilations.emplace_back(slide.dilation);
    geometry.before.push_back(slide.before);
    geometry.after.push_back(slide.after);
  }
  geometry.output.push_back(geometry.filter[0]);
}

bool satisfies(const OpenConvolution& geometry, const std::function<bool(const Convolution&)>& test) {
  Lengths all;
  for (const auto& [name, list] : lists<OpenConvolution>) all = joined(all, geometry.*list);
  return choose(all, [test, rank = std::ssize(geometry.image)](const Ints& numbers) {
           Convolution sample;
           for (int64_t first = 0; const auto& [name, list] : lists<Convolution>) {
             const int64_t count = first < 3 * rank ? rank : rank - 2;
             sample.*list = part(numbers, first, first + count);
             first += count;
           }
           return test(sample);
         }) != 0;
}

bool ConvolutionBuilder::is_pointwise() const {
  return element_count(part(geometry.filter, 1)) == geometry.image.back() && geometry.groups() == 1 &&
         geometry.padded_image() == geometry.image;
}

bool ConvolutionBuilder::is_matrix_product() const {
  return is_pointwise() && std::ranges::max(geometry.strides.pinned()) == 1 &&
         window_in_memory(images).is_contiguous();
}

OpenWindow ConvolutionBuilder::read_pixels() const {
  OpenWindow window = OpenWindow::dense(lengths_of(to_caller(images)));
  for (int axis = 1; axis + 1 < std::ssize(order_); ++axis) {
    const int64_t own = is_signal() ? 2 : axis;
    window = window.sliced(order_[axis], {0, geometry.output[own], geometry.strides[own - 1].pinned()});
  }
  return window;
}

Tensor ConvolutionBuilder::solve(Unknown unknown, const Tensor& first, const Tensor& second,
                                 Method method) const {
  const Ints order = geometry.memory_order();
  Attributes attributes = geometry.attributes();
  attributes.set("space", geometry.space());
  attributes.set("depth", element_count(part(geometry.filter, 1)));
  attributes.set("method", static_cast<int64_t>(method));
  const Ints second_order = method == Method::depthwise ? Ints{1, 2, 3, 0} : order;
  return apply_own(operation_for(unknown),
                   {densely(first.permute(order)), densely(second.permute(second_order))}, attributes)[0]
      .permute(inverse_permutation(order));
}

void ConvolutionBuilder::pad_channels() {
  const int64_t channels = geometry.image[3].pinned();
  // Few channels would be mostly padding, so where the stride allows, two pixels become one.
  const bool pairs = 2 * channels <= half_lanes && geometry.strides[1] % 2 == 0 &&
                     geometry.dilations[1] == 1 && geometry.before[1].is_fixed();
  const int64_t extra = round_up(channels, pairs ? half_lanes / 2 : half_lanes) - channels;
  const int64_t shift = pairs ? geometry.before[1].pinned() % 2 : 0;
  const auto paired = [&](const Tensor& x, int64_t before) {
    if (!pairs) return x;
    const Lengths shape = lengths_of(x);
    const Length width = before + shape[2], half = ceil_div(width, 2);
    const bool is_whole = before == 0 && choose({width}, [](const Ints& sizes) { return sizes[0] % 2; }) == 0;
    const Tensor even =
        is_whole
            ? view(x, OpenWindow{{shape[0], shape[1], 2 * half, shape[3]}, OpenWindow::dense(shape).strides})
            : padded_with(x, 0.0, {0, 0, before, 0}, {0, 0, 2 * half - width, 0});
    return densely(even).reshape(Lengths{shape[0], shape[1], half, half_lanes});
  };
  images = paired(extra == 0 ? images : with_repeated_channel(images, channels + extra), 0);
  filter = paired(filter.pad(PadMode::zero, {0, 0, 0, 0}, {0, 0, 0, extra}), shift);
  geometry.image = lengths_of(images);
  geometry.filter = lengths_of(filter);
  if (!pairs) return;
  geometry.strides[1] /= 2;
  geometry.before[1] = (geometry.before[1] + shift) / 2;
}

}  // namespace plait::detail::gpu
