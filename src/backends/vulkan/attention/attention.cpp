#include "backends/vulkan/attention/attention.hpp"

#include <cmath>
#include <numbers>

#include "backends/shared/operands.hpp"
#include "backends/vulkan/spirv/functions.hpp"
#include "ops/nn/fused_attention.hpp"

namespace plait::detail::vulkan {
namespace {

constexpr int64_t widest_row = 256, most_lone_queries = 2;
/// A group passes over all keys, and Mesa's software driver ends a shader's loops after 65,535 rounds in all.
constexpr int64_t most_tiled_keys = 1 << 17;

bool has_kernel(const Call& call, const Abilities& abilities) {
  const DType dtype = call.dtype(0);
  if (compute_type(dtype) != f32 || call.count(0) == 0 || call.count(2) == 0) return false;
  const Ints widths = Lengths{call.lengths(0).back(), call.lengths(2).back()}.pinned();
  if (std::gcd(widths[0], widths[1]) % lanes_of(dtype) != 0 || std::max(widths[0], widths[1]) > widest_row)
    return false;
  const Length queries = rows_of(call.lengths(0));
  if (fits_attention_tiles(dtype, widths[0], widths[1], abilities) && queries > most_lone_queries &&
      call.lengths(1).back() <= most_tiled_keys)
    return true;
  // Each query reads all keys again, which is only free while launches are what takes the time.
  const auto is_cheap = [](const Ints& sizes) {
    return sizes[0] <= most_lone_queries ||
           static_cast<double>(sizes[0]) * static_cast<double>(sizes[1]) <= 0x1p22;
  };
  return choose({queries, call.count(1)}, is_cheap) != 0 && has_vector_rows(call[1].transpose()) &&
         has_vector_rows(call[2]);
}

}  // namespace

std::optional<Tensors> rewrite_attention(const Call& call, const Abilities& abilities) {
  namespace in = attention_input;
  if (!has_kernel(call, abilities)) return std::nullopt;
  const bool is_causal = call->flag("is_causal");
  const Attributes attributes = with_result_order(call);
  const Tensors results =
      apply_own(attend_operation(),
                {with_vector_rows(call[in::query]), with_vector_rows(call[in::key].transpose()),
                 with_vector_rows(call[in::value]),
                 is_causal || call->flag("masks_only_ends") ? Tensor() : call[in::mask],
                 is_causal ? Tensor() : call[in::key_ends], Tensor(), call[in::seen]},
                attributes);
  return results[0].permute(result_order(call.type(0).rank(), attributes));
}

Launches attention_launches(const CallStep& step, const StepContext& context) {
  const AttentionSizes sizes(step);
  if (sizes.queries > most_lone_queries && sizes.keys <= most_tiled_keys &&
      fits_attention_tiles(sizes.dtype, sizes.key_width, sizes.value_width, context.abilities))
    return {{attention_by_tile_launch(step, context)}};
  return attention_by_row_launches(step, context);
}

AttentionSizes::AttentionSizes(const CallStep& step) : dtype(step.inputs[attend::q].dtype) {
  const Shape &q = step.inputs[attend::q].window.shape, &v = step.inputs[attend::v].window.shape;
  batch_shape = joined(Shape{1}, part(q, 0, std::ssize(q) - 2));
  batches = element_count(batch_shape);
  queries = rows_of(q);
  keys = rows_of(v);
  key_width = q.back();
  value_width = v.back();
  largest_index = std::max(keys, batches * queries * value_width);
  for (const BufferView& input : step.inputs) {
    if (input.buffer >= 0)
      largest_index = std::max(largest_index, reach(input.window.shape, input.window.strides));
  }
}

AttentionBatch::AttentionBatch(Shader& shader, const CallStep& step, Value batch)
    : shader_(shader),
      step_(step),
      dtype_(step.inputs[attend::q].dtype),
      scale_(shader.word(Word::number(step.attributes.real("scale"), f32), f32)) {
  const AttentionSizes sizes(step);
  keys_ = shader.index(sizes.keys);
  const Coordinates at = shader.unraveller(sizes.batch_shape)(batch);
  const auto describe = [&](attend::Input input, const BufferView& view) {
    const Strides strides = joined(Strides{0}, view.window.strides);
    const Value distance = shader.strider(part(strides, 0, std::ssize(at)))(at);
    matrices_[input] = {Shader::address(shader.start_of(view), distance, view.dtype),
                        shader.strider(part(strides, std::ssize(at)))};
  };
  for (const attend::Input input :
       {attend::q, attend::k, attend::v, attend::mask, attend::key_ends, attend::seen}) {
    if (has(input)) describe(input, step.inputs[input]);
  }
  const Shape shape = joined(part(sizes.batch_shape, 1), Shape{sizes.queries, sizes.value_width});
  describe(attend::output, {step.outputs[0].buffer, dtype_, result_window(shape, step.attributes)});
}

Value AttentionBatch::address(attend::Input input, Value row, std::optional<Value> column) const {
  const Matrix& matrix = matrices_.at(input);
  return Shader::address(matrix.origin, matrix.stride(column ? Values{row, *column} : Values{row}),
                         step_.inputs[input].dtype);
}

Value AttentionBatch::end(Value query) const {
  if (step_.attributes.flag("is_causal")) return least(query + 1, keys_);
  return has(attend::key_ends)
             ? least(shader_.as_index(load_element(address(attend::key_ends, query), i64)), keys_)
             : keys_;
}

Values AttentionBatch::entries(attend::Input input, Value query, Value first_key, int64_t count) const {
  return load_elements(address(input, query, least(first_key, keys_ - count)), step_.inputs[input].dtype,
                       count);
}

Values AttentionBatch::mask(Value query, Value first_key, int64_t lanes) const {
  if (!has(attend::mask)) return {};
  const Window& window = step_.inputs[attend::mask].window;
  const bool has_vectors = window.shape.back() % lanes == 0 &&
                           is_packed({.strides = window.strides, .offset = window.offset}, lanes);
  Values all;
  while (std::ssize(all) < lanes)
    all = joined(all,
                 entries(attend::mask, query, first_key + int64_t{std::ssize(all)}, has_vectors ? lanes : 1));
  return all;
}

Values AttentionBatch::scores(Values products, const Values& mask, Value query, Value first_key,
                              Value end) const {
  const int64_t lanes = std::ssize(products);
  if (has(attend::seen)) {
    std::vector<Slot> shown;
    Value size = products[0].like(0.0);
    for (const Value product : products) {
      shown.push_back(shader_.variable(product));
      size = size + call(Builtin::magnitude, product);
    }
    // Smaller products are lost in the rounding of the mask's -1e30.
    shader_.when(!(size < 1e22), [&] {
      for (int64_t lane = 0; lane < lanes; ++lane)
        shown[lane].set(
            pick(same(entries(attend::seen, query, first_key + lane, 1)[0], 0), 0, products[lane]));
    });
    products = values_of(shown);
  }
  for (std::size_t lane = 0; lane < mask.size(); ++lane) products[lane] = products[lane] + mask[lane].to(f32);
  std::vector<Slot> results;
  for (const Value score : products) results.push_back(shader_.variable(score));
  shader_.when(first_key + lanes > end, [&] {
    for (int64_t lane = 0; lane < lanes; ++lane)
      results[lane].set(pick(lane < end - first_key, products[lane], -INFINITY));
  });
  return values_of(results);
}

Value AttentionBatch::weight(Value score, Value largest) const {
  const Value difference = score - pick(same(largest, -INFINITY), 0, largest);
  return is_half(dtype_) ? call(Builtin::exp2, difference * std::numbers::log2e)
                         : exponential(difference, Precision::full);
}

void AttentionBatch::finish(Value query, Value column, Values sums, Value total) const {
  const Value inverse = 1 / total;
  for (Value& sum : sums) {
    sum = sum * inverse;
    if (step_.attributes.flag("zeroes_nan")) sum = pick(total > 0, sum, 0);
    if (step_.attributes.flag("zeroes_idle")) sum = pick(same(total, 0), 0, sum);
    sum = rounded(sum, dtype_);
  }
  const Matrix& output = matrices_.at(attend::output);
  shader_.write(step_.outputs[0].buffer, output.origin, output.stride({query, column}), sums, dtype_);
}

}  // namespace plait::detail::vulkan
