#pragma once

#include "ops/build.hpp"

// What convolution and pooling share: the arithmetic of a window that slides along some axes.
namespace plait::detail {

template <class Int>
struct BasicSlide {
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  /// The rest are known only where the input's length is; `output` is -1 otherwise.
  Int input = -1;
  Int before = 0;
  Int after = 0;
  Int output = -1;
  /// Whether to pad by all of `after`, reached or not, so that one plan serves odd and even lengths.
  bool pads_fully = false;
  /// What is known of the output where the input's length is only named.
  Dim output_name = {};

  Dim output_dim() const { return output < 0 ? output_name : Dim(output); }
  int64_t span() const { return (kernel - 1) * dilation + 1; }
  /// How far the last window ends beyond the input.
  Int reach() const { return (output - 1) * stride + span() - before - input; }
  /// The padding after the input that some window reaches: with ceil mode, more than `after`.
  Int reached_after() const { return std::max<Int>(reach(), 0); }
  /// How much is padded there.
  Int room_after() const { return pads_fully ? std::max(after, reach()) : reached_after(); }
};
using Slide = BasicSlide<int64_t>;
using OpenSlide = BasicSlide<Length>;

/// Parts of signatures. The first two are what `with_sliding` and `with_layout` add.
inline constexpr const char* sliding_signature =
    "strides: integers, dilations: integers, padding: integers, padding_end: integers, "
    "padding_style: explicit_padding|valid|same_upper|same_lower";
inline constexpr const char* layout_signature = "layout: nchw|nhwc|chwn, layout_tag?: nchw|nhwc|chwn";
inline constexpr const char* pad_signature =
    "pad_mode: zero|constant|replicate|reflect|symmetric|wrap, pad_value: real";

/// Adds the attributes that `slides_of` reads, from either kind of options.
template <class Options>
Attributes with_sliding(Attributes attributes, const Options& options, const Ints& strides) {
  attributes.set("strides", strides);
  attributes.set("dilations", options.dilations);
  attributes.set("padding", options.padding);
  attributes.set("padding_end", options.padding_end.empty() ? options.padding : options.padding_end);
  attributes.set("padding_style", static_cast<int64_t>(options.padding_style));
  return attributes;
}

/// Attribute "layout": the one asked for, else the input's tag, else NCHW.
Attributes with_layout(Attributes attributes, const std::optional<Layout>& layout, const Tensor& x);

/// The order that puts the first operand's axes as batch, channels, spatial axes, by attribute "layout".
Ints channels_first_order(const Call& call);
/// An attribute that is the shape, or else deferred to its tensor, which is appended to `operands`.
Attribute shape_or_deferred(const ShapeOperand& shape, std::vector<Tensor>& operands);
/// The element that padding repeats at `positions`, which may lie outside an axis of `length`.
Tensor padding_source(PadMode mode, const Tensor& positions, const Length& length);

/// A list attribute with one entry for each of `count` axes, none below `least`.
Ints per_axis(const Attributes& attributes, std::string_view name, std::size_t count, int64_t least);
/// A slide for each of `lengths`.
std::vector<OpenSlide> slides_of(const Attributes& attributes, const Dims& lengths, const Dims& kernel);

/// The attributes of the "convolution" that takes the result of a "convolution_transpose" back to the shape
/// of its input. Nothing if outputs were added beyond the reach of any.
std::optional<Attributes> untransposed_attributes(const Call& call);

/// `x` with `value` wherever the windows reach outside it. There is a slide for each axis.
Tensor pad_for(const Tensor& x, const std::vector<OpenSlide>& slides, const Scalar& value);
/// The elements under the windows, in a tensor padded so: an output axis for each slide, then a kernel axis
/// for each.
OpenWindow patches_of(const std::vector<OpenSlide>& slides);
/// A slide that visits each of `length` elements once.
inline OpenSlide still(const Length& length) { return {.input = length, .output = length}; }

}  // namespace plait::detail
