#include "ops/windows/sliding.hpp"

#include "core/lengths/formula.hpp"

namespace plait::detail {
namespace {

Dim name_of_output(const Attributes& attributes, const OpenSlide& slide, const Dim& input, int64_t before,
                   int64_t after) {
  const int64_t rounding = attributes.flag("ceil_mode") ? slide.stride - 1 : 0;
  const bool is_same = attributes.choice<PaddingStyle>("padding_style") >= PaddingStyle::same_upper;
  // A last window that would start in the padding is dropped, which no formula says.
  if (!is_same && attributes.flag("ceil_mode") && after + rounding >= slide.span()) return {};
  const int64_t room = is_same ? -1 : before + after + rounding - slide.span();
  return slide.stride == 1 && room == -1 ? input : ((Formula(input) + room) / slide.stride + 1).dim();
}

}  // namespace

Attributes with_layout(Attributes attributes, const std::optional<Layout>& layout, const Tensor& x) {
  attributes.set("layout", static_cast<int64_t>(layout.value_or(x.layout().value_or(Layout::nchw))));
  if (layout) attributes.set("layout_tag", static_cast<int64_t>(*layout));
  return attributes;
}

Ints channels_first_order(const Call& call) {
  const int64_t last = call.type(0).rank() - 1;
  if (last < 2) fail("the input needs a batch, a channel and a spatial axis, got {}", call.type(0));
  const auto layout = call->choice<Layout>("layout");
  if (layout == Layout::nchw) return sequence(0, last + 1);
  return joined(layout == Layout::nhwc ? Ints{0, last} : Ints{last, 0}, sequence(1, last));
}

Attribute shape_or_deferred(const ShapeOperand& shape, std::vector<Tensor>& operands) {
  const auto& given = Access::value(shape);
  return std::holds_alternative<Dims>(given) ? std::get<Dims>(given)
                                             : deferred(std::get<Tensor>(given), operands);
}

Tensor padding_source(PadMode mode, const Tensor& positions, const Length& length) {
  const auto number = [&](const Length& value) { return number_like(value, positions); };
  if (mode == PadMode::replicate || length == 1) return positions.clamp(0, number(length - 1));
  if (mode == PadMode::wrap) return positions % number(length);
  const Length period = mode == PadMode::reflect ? 2 * length - 2 : 2 * length;
  const Tensor phase = positions % number(period);
  return where(phase < number(length), phase, number(mode == PadMode::reflect ? period : period - 1) - phase);
}

Ints per_axis(const Attributes& attributes, std::string_view name, std::size_t count, int64_t least) {
  constexpr int64_t most = 1 << 24;  // So that no product of two can overflow.
  Ints list = attributes.ints(name);
  if (list.size() != 1 && list.size() != count)
    fail("{} must have 1 or {} entries, got {}", name, count, list);
  for (const int64_t entry : list) {
    if (entry < least || entry > most) fail("{} must be from {} to {}, got {}", name, least, most, list);
  }
  list.resize(count, list[0]);
  return list;
}

std::vector<OpenSlide> slides_of(const Attributes& attributes, const Dims& lengths, const Dims& kernel) {
  const std::size_t count = lengths.size();
  const Ints strides = per_axis(attributes, "strides", count, 1);
  const Ints dilations = per_axis(attributes, "dilations", count, 1);
  const Ints before = per_axis(attributes, "padding", count, 0);
  const Ints after = per_axis(attributes, "padding_end", count, 0);
  const auto style = attributes.choice<PaddingStyle>("padding_style");

  std::vector<OpenSlide> slides(count);
  for (std::size_t axis = 0; axis < count; ++axis) {
    OpenSlide& slide = slides[axis];
    slide = {kernel[axis].size(), strides[axis], dilations[axis], Length(lengths[axis])};
    slide.pads_fully = !slide.input.is_fixed();
    if (slide.kernel == 0) fail("the kernel, {}, is empty", kernel);
    if (slide.kernel < 0) continue;
    element_count(Shape{slide.kernel, slide.dilation});
    if (slide.input < 0) {
      const bool is_explicit = style == PaddingStyle::explicit_padding;
      slide.output_name = name_of_output(attributes, slide, lengths[axis], is_explicit ? before[axis] : 0,
                                         is_explicit ? after[axis] : 0);
      continue;
    }
    Lengths{slide.input}.product();  // It may come from an attribute.
    if (style == PaddingStyle::same_upper || style == PaddingStyle::same_lower) {
      slide.output = ceil_div(slide.input, slide.stride);
      const Length total = slide.reached_after();
      slide.before = style == PaddingStyle::same_upper ? total / 2 : total - total / 2;
      slide.after = total - slide.before;
      continue;
    }
    if (style == PaddingStyle::explicit_padding)
      std::tie(slide.before, slide.after) = std::pair(before[axis], after[axis]);
    const bool rounds_up = attributes.flag("ceil_mode");
    const Length room =
        slide.input + slide.before + slide.after - slide.span() + (rounds_up ? slide.stride - 1 : 0);
    if (room < 0)
      fail("a window that spans {} does not fit a length of {}, padded by {} and {}", slide.span(),
           slide.input, slide.before, slide.after);
    slide.output = room / slide.stride + 1;
    if (rounds_up && (slide.output - 1) * slide.stride >= slide.input + slide.before) slide.output -= 1;
  }
  return slides;
}

Tensor pad_for(const Tensor& x, const std::vector<OpenSlide>& slides, const Scalar& value) {
  Lengths begin;
  Lengths end;
  for (const OpenSlide& slide : slides) {
    begin.push_back(slide.before);
    end.push_back(slide.room_after());
  }
  return padded_with(x, value, begin, end);
}

OpenWindow patches_of(const std::vector<OpenSlide>& slides) {
  Lengths padded;
  for (const OpenSlide& slide : slides) padded.push_back(slide.before + slide.input + slide.room_after());
  OpenWindow outputs = OpenWindow::dense(padded);
  OpenWindow taps = outputs;
  for (int axis = 0; const OpenSlide& slide : slides) {
    outputs = outputs.sliced(axis, {0, slide.output, slide.stride});
    taps = taps.sliced(axis++, {0, slide.kernel, slide.dilation});
  }
  return {joined(outputs.shape, taps.shape), joined(outputs.strides, taps.strides)};
}

}  // namespace plait::detail
