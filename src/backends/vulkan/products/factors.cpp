#include "backends/vulkan/products/factors.hpp"

#include "backends/gpu/convolution.hpp"

namespace plait::detail::vulkan {
namespace {

/// One thread's share of moving a factor's lines to shared memory. Neighbouring threads read neighbouring
/// memory.
class Carrier {
 public:
  Carrier(Shader& shader, FactorReader reader, Value first, int64_t lines, const Stage& stage, bool is_whole)
      : shader_(shader), reader_(std::move(reader)), pitch_(stage.pitch()), is_whole_(is_whole) {
    const bool across = reader_.lies_across();
    const int64_t fast = across ? lines : stage.vectors, slow = across ? stage.vectors : lines;
    const int64_t side = std::gcd<int64_t>(fast, shader.threads());
    for (int64_t i = 0; i < fast; i += side)
      (across ? lines_ : pieces_).push_back((shader.thread() & (side - 1)) + i);
    for (int64_t i = 0; i < slow; i += shader.threads() / side)
      (across ? pieces_ : lines_).push_back(shader.thread() / side + i);
    has_share_ =
        fast * slow < shader.threads() ? shader.thread() < fast * slow : shader.constant(1.0, boolean);
    is_whole_ &= fast * slow >= shader.threads();
    for (const Value line : lines_) offsets_.push_back(reader_.line(first + shader.as_index(line)));
    words_ = shader.zeros(4 * std::ssize(lines_) * std::ssize(pieces_), u32);
  }

  void fetch(Value first, int64_t lanes) const {
    for (std::size_t i = 0; i < pieces_.size(); ++i)
      reader_.fetch(offsets_, first + shader_.as_index(pieces_[i]) * lanes, &words_[4 * i * lines_.size()],
                    is_whole_);
  }

  void deliver(SharedVectors memory, int64_t first_line) const {
    shader_.when(has_share_, [&] {
      auto word = words_.begin();
      for (const Value piece : pieces_) {
        for (const Value line : lines_) {
          memory.set((line + first_line) * pitch_ + piece,
                     {word[0].get(), word[1].get(), word[2].get(), word[3].get()});
          word += 4;
        }
      }
    });
  }

 private:
  Shader& shader_;
  FactorReader reader_;
  int64_t pitch_;
  bool is_whole_;
  Values lines_, pieces_;
  Value has_share_;
  std::vector<FactorReader::Offset> offsets_;
  std::vector<Slot> words_;
};

void set_words(const Slot* words, const Values& values) {
  for (const Value& value : values) words++->set(value);
}

}  // namespace

DType factor_type(const ContractionStep& step) {
  return step.packing ? LevelFormat::of(*step.packing).dtype : step.dtype;
}

LevelReader::LevelReader(Shader& shader, const ContractionStep& step)
    : shader_(shader),
      format_(LevelFormat::of(*step.packing)),
      levels_(shader.word(Word::address(step.b.buffer, u8))),
      parameters_(
          shader.word(Word::address(step.b.buffer, u8, step.columns() * format_.line_bytes(step.depth())))),
      line_bytes_(shader.index(format_.line_bytes(step.depth()))),
      columns_(shader.index(step.columns())),
      common_zero_(shader.word(Word::number(format_.common_zero, f32), f32)) {}

Value LevelReader::address(Value column, Value k) const {
  return Shader::address(levels_, column * line_bytes_ + k / run() * vector_bytes, u8);
}

std::pair<Value, Value> LevelReader::parameters(Value column, Value k) const {
  if (format_.groups == 0) return {shader_.constant(1.0, f32), common_zero_};
  const int64_t span = format_.span_depth(), count = format_.groups * (format_.has_zeros ? 2 : 1);
  const Value at = (k / span * columns_ + column) * count + (k & (span - 1)) / (span / format_.groups);
  const Value scale = Shader::read(parameters_, at, format_.parameter);
  return {scale, format_.has_zeros ? Shader::read(parameters_, at + format_.groups, format_.parameter)
                                   : common_zero_};
}

Values LevelReader::pair(Value word, const Term& eighth, Value zero) const {
  // A level in the low bits of a power of two is added to it, which is cheaper than a conversion.
  const Value shift = eighth.beside(word) * format_.bits, lifted_zero = zero + 0x1p23;
  const auto level = [&](int half) {
    return ((word >> (shift + 16 * half) & ((1 << format_.bits) - 1)) | 0x4b000000).as(f32) - lifted_zero;
  };
  return {level(0), level(1)};
}

FactorReader::FactorReader(Shader& shader, const ContractionStep& step, bool is_first, Value batch)
    : shader_(shader),
      dtype_(factor_type(step)),
      depth_(shader.index(step.depth())),
      last_line_(shader.index((is_first ? step.rows() : step.columns()) - 1)) {
  ContractionStep::Factor factor = is_first ? step.a : step.b;
  if (step.packing && !is_first) {
    levels_.emplace(shader, step);
    locate_line_ = locate_depth_ = [](Value number) { return Offset{number}; };
    return;
  }
  origin_ = shader.word(Word::address(factor.buffer, dtype_, factor.offset));
  if (step.form && is_first) {
    describe_patches(step);
    return;
  }
  if (step.form)
    factor = {factor.buffer, 0, {{1}, {0}}, {{step.columns()}, {step.depth()}}, {{step.depth()}, {1}}};
  has_vectors_ = runs_along_depth(factor, lanes_of(dtype_));
  lies_across_ = factor.depth.strides.back() != 1;
  locate_line_ = [start = shader.locator(factor.batch)(batch), locate = shader.locator(factor.free)](
                     Value number) { return Offset{start + locate(number)}; };
  locate_depth_ = [locate = shader.locator(factor.depth)](Value k) { return Offset{locate(k)}; };
}

void FactorReader::describe_patches(const ContractionStep& step) {
  const Convolution convolution = Convolution::of(*step.form);
  const std::size_t axes = convolution.strides.size();
  has_vectors_ = convolution.image.back() % lanes_of(dtype_) == 0;
  Values strides, dilations, before;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    image_.push_back(shader_.index(convolution.image[axis + 1]));
    strides.push_back(shader_.index(convolution.strides[axis]));
    dilations.push_back(shader_.index(convolution.dilations[axis]));
    before.push_back(shader_.index(convolution.before[axis]));
  }
  const Shader::Stride in_image = shader_.strider(Window::dense(convolution.image).strides);
  locate_line_ = [=, unravel = shader_.unraveller(std::span(convolution.output).first(axes + 1))](Value row) {
    Coordinates at = unravel(row);
    for (std::size_t axis = 0; axis < axes; ++axis)
      at[axis + 1] = at[axis + 1] * strides[axis] - before[axis];
    return Offset{in_image(at), part(at, 1)};
  };
  locate_depth_ = [=, unravel = shader_.unraveller(std::span(convolution.filter).subspan(1))](Value k) {
    Coordinates at = unravel(k);
    for (std::size_t axis = 0; axis < axes; ++axis) at[axis] = at[axis] * dilations[axis];
    return Offset{in_image(joined(Coordinates{k.like(0.0)}, at)), at};
  };
}

Value FactorReader::is_inside(const Offset& line, const Offset& depth, Value k) const {
  Value inside = k < depth_;
  const DType natural = unsigned_type(k.type);
  for (std::size_t axis = 0; axis < image_.size(); ++axis)
    inside = inside & ((line.pixel[axis] + depth.pixel[axis]).as(natural) < image_[axis].as(natural));
  return inside;
}

Values FactorReader::dequantized(Value column, Value k) const {
  const auto [scale, zero] = levels_->parameters(column, k);
  const Value address = Shader::address(levels_->address(column, k), (k & 7) >> 1, u32);
  Values weights;
  for (const Value word : shader_.load_words(address, static_cast<int>(lanes_of(dtype_) / 2))) {
    for (const Value level : levels_->pair(word, ((k & (levels_->run() - 1)) >> 3).to(u32), zero))
      weights.push_back(rounded(level * scale, dtype_));
  }
  return packed(weights, dtype_);
}

void FactorReader::fetch(const std::vector<Offset>& lines, Value k, const Slot* words,
                         bool is_within_depth) const {
  std::vector<Offset> depths = {locate_depth_(k)};
  for (int64_t lane = 1; !has_vectors_ && lane < lanes_of(dtype_); ++lane)
    depths.push_back(locate_depth_(k + lane));
  for (const Offset& line : lines) {
    if (has_vectors_ && is_within_depth && image_.empty() && !levels_) {
      set_words(words,
                shader_.load_words(Shader::address(origin_, line.distance + depths[0].distance, dtype_), 4));
    } else if (has_vectors_) {
      set_words(words, Values(4, shader_.constant(0.0, u32)));
      shader_.when(is_inside(line, depths[0], k), [&] {
        set_words(words, levels_
                             ? dequantized(line.distance, k)
                             : shader_.load_words(
                                   Shader::address(origin_, line.distance + depths[0].distance, dtype_), 4));
      });
    } else {
      const DType bits = unsigned_type(dtype_);
      Values elements;
      for (int64_t lane = 0; const Offset& depth : depths) {
        const Value inside = is_inside(line, depth, k + lane++);
        elements.push_back(
            pick(inside, Shader::read(origin_, pick(inside, line.distance + depth.distance, 0), bits), 0));
      }
      set_words(words, packed(elements, bits));
    }
    words += 4;
  }
}

Coordinates for_each_stage(Shader& shader, const ContractionStep& step, const Stage& stage,
                           SharedVectors memory, const std::function<void()>& multiply) {
  const Coordinates tile = shader.unraveller(stage.tiles(step))(shader.as_index(shader.group()));
  const Value top = tile[1] * stage.rows, left = tile[2] * stage.columns, depth = shader.index(step.depth());
  const int64_t lanes = lanes_of(factor_type(step)), stage_depth = stage.vectors * lanes;
  const bool is_whole = step.depth() % stage_depth == 0;
  const Carrier a(shader, {shader, step, true, tile[0]}, top, stage.rows, stage, is_whole);
  const Carrier b(shader, {shader, step, false, tile[0]}, left, stage.columns, stage, is_whole);
  const auto fetch = [&](Value first) {
    a.fetch(first, lanes);
    b.fetch(first, lanes);
  };
  fetch(depth.like(0.0));
  shader.for_range(0, depth, stage_depth, [&](Value first) {
    a.deliver(memory, 0);
    b.deliver(memory, stage.rows);
    shader.barrier();
    shader.when(first + stage_depth < depth, [&] { fetch(first + stage_depth); });
    multiply();
    shader.barrier();
  });
  return {tile[0], top, left};
}

}  // namespace plait::detail::vulkan
