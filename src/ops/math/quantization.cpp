#include "plait/ops/quantization.hpp"

#include "ops/build.hpp"
#include "ops/math/quantized_matmul.hpp"

namespace plait {

using namespace detail;

namespace {

bool is_one_number(const TensorType& type) { return product(type.shape) == Dim(1); }

/// `x`, with one number for each position along `axis`, shaped to broadcast against a tensor of `rank`.
Tensor along_axis(const Tensor& x, int axis, int rank) {
  return x.reshape(joined(Shape{x.dim(0).size()}, Shape(rank - 1 - axis, 1), part(sizes_of(x), 1)));
}

void require_parameters(const Call& call, DType quantized) {
  if (!is_integer(quantized) || size_of(quantized) > 4)
    fail("a quantised type is an integer of at most 32 bits, not {}", quantized);
  require(Domain::floating, call.type(1), "the scale");
  const int64_t block = call->integer("block_size");
  if (block < 0 || block > 1 << 30) fail("the block size cannot be {}", block);
  for (const auto& [input, role] : {std::pair(1, "the scale"), std::pair(2, "the zero point")}) {
    if (!call.has(input)) continue;
    Dims shape = call.type(input).shape;
    if (!is_one_number(call.type(input))) {
      shape = call.type(0).shape;
      Dim& length = shape[axis_of(call)];
      if (block > 0) length = length.is_known() ? Dim(ceil_div(length.size(), block)) : Dim();
      if (block == 0) shape = Dims{length};
    }
    require_type(call, input, role, input == 1 ? call.dtype(1) : quantized, shape);
  }
}

/// Each number of `blocks` for the `size` elements of its block, on an axis of `length`.
Tensor repeated(const Tensor& blocks, int axis, int64_t size, int64_t length) {
  Shape shape = sizes_of(blocks);
  shape.insert(shape.begin() + axis + 1, std::min(size, length));
  return blocks.expand_dims(axis + 1).broadcast_to(shape).flatten(axis, axis + 1).slice(axis, {0, length});
}

/// The scale or the zero point, shaped to broadcast against the first operand.
Tensor spread(const Call& call, int input) {
  if (is_one_number(call.type(input))) return call[input].reshape(Dims());
  const int axis = axis_of(call);
  const int64_t block = call->integer("block_size");
  return block == 0 ? along_axis(call[input], axis, call.type(0).rank())
                    : repeated(call[input], axis, block, call[0].dim(axis).size());
}

Types infer_quantize(const Call& call) {
  require(Domain::floating, call.type(0));
  require_same_dtype(call.type(0), call.type(1));
  require_parameters(call, call->dtype());
  const int64_t bits = call->integer("bits");
  if (bits < 1 || std::cmp_greater(bits, 8 * size_of(call->dtype())))
    fail("{} cannot hold {} bits", call->dtype(), bits);
  return TensorType{call->dtype(), call.type(0).shape};
}

Tensor unsaturated_levels(const Call& call) {
  const DType wide = size_of(call->dtype()) == 4 ? f64 : compute_type(call.dtype(0));
  const Tensor levels = rint(call[0] / spread(call, 1)).to(wide);
  return call.has(2) ? levels + spread(call, 2).to(levels) : levels;
}

Tensor saturated(const Call& call, const Tensor& levels) {
  const int64_t count = int64_t{1} << call->integer("bits");
  const int64_t least = is_signed_integer(call->dtype()) ? -count / 2 : 0;
  return levels.clamp(least, least + count - 1);
}

Tensor decompose_quantize(const Call& call) {
  const Tensor levels = unsaturated_levels(call);
  const bool is_whole_range = std::cmp_equal(call->integer("bits"), 8 * size_of(call->dtype()));
  return (is_whole_range ? levels : saturated(call, levels)).to(call->dtype());  // The cast saturates too.
}

/// The sum of `terms` for each number of the scale.
Tensor gathered(const Call& call, const Tensor& terms) {
  if (is_one_number(call.type(1))) return terms.sum().reshape(call[1].shape());
  const int axis = axis_of(call);
  Shape shape = call.sizes(0);
  if (call->integer("block_size") == 0) {
    Ints others = sequence(0, terms.rank());
    std::erase(others, axis);
    return others.empty() ? terms : terms.sum(others);
  }
  const int64_t block = std::min(call->integer("block_size"), shape[axis]);
  Ints padding(shape.size());
  padding[axis] = call.sizes(1)[axis] * block - shape[axis];
  shape[axis] = call.sizes(1)[axis];
  shape.insert(shape.begin() + axis + 1, block);
  return terms.pad(PadMode::zero, Ints(padding.size()), padding).reshape(shape).sum(axis + 1);
}

/// That of `x / scale`, and 0 where the levels saturate.
Tensors quantize_gradient(const Backward& node) {
  const Tensor levels = unsaturated_levels(node);
  const Tensor scale = widened(spread(node, 1));
  const Tensor gradient = where(saturated(node, levels) == levels, node.gradient().to(scale) / scale, 0);
  return {gradient.to(node[0]), gathered(node, -gradient * widened(node[0]) / scale).to(node[1])};
}

Tensor decompose_dequantize(const Call& call) {
  const Tensor scale = widened(spread(call, 1));
  const Tensor levels = call[0].to(scale);
  return ((call.has(2) ? levels - spread(call, 2).to(scale) : levels) * scale).to(call[1]);
}

/// Checks the table, and gives the type of its entries.
DType table_type(const Call& call) {
  const TensorType& table = call.type(1);
  require(Domain::floating, table, "the table");
  if (table.rank() < 1 || table.rank() > 2 || table.shape.back() == Dim(0) || table.shape.back().size() > 256)
    fail("the table must be one or more rows of 1 to 256 numbers, got {}", table);
  if (table.rank() == 2 && !may_equal(table.shape[0], call.type(0).shape[axis_of(call)]))
    fail("the table, {}, needs a row for each position along axis {} of {}", table, axis_of(call),
         call.type(0));
  return table.dtype;
}

/// With its entries on an axis after those of the first operand.
Tensor table_of(const Call& call) {
  return call.type(1).rank() == 1 ? call[1] : along_axis(call[1], axis_of(call), call.type(0).rank());
}

Tensor decompose_dequantize_by_table(const Call& call) {
  const Tensor table = table_of(call);
  const Shape shape = joined(Shape(call.type(0).rank() + 1 - table.rank(), 1), sizes_of(table));
  return gather_along_axis(table.reshape(shape), call[0].expand_dims(-1)).squeeze(-1);
}

Types infer_pack(const Call& call) {
  TensorType type{u8, call.type(0).shape};
  if (!is_byte(call.dtype(0)) || type.rank() == 0 || type.shape.back().size() % 2 == 1)
    fail("it takes i8 or u8 with a last axis of even length, got {}", call.type(0));
  type.shape.back() = type.shape.back().is_known() ? Dim(type.shape.back().size() / 2) : Dim();
  return type;
}

Tensor decompose_pack(const Call& call) {
  const Tensor x = call[0].to(u8);
  return (x.slice(-1, {.step = 2}) & 15) | left_shift(x.slice(-1, {.start = 1, .step = 2}), 4);
}

Types infer_unpack(const Call& call) {
  if (call.dtype(0) != u8 || call.type(0).rank() == 0)
    fail("it takes u8 with at least one axis, got {}", call.type(0));
  if (!is_byte(call->dtype())) fail("the result must be i8 or u8, not {}", call->dtype());
  TensorType type{call->dtype(), call.type(0).shape};
  type.shape.back() = product({type.shape.back(), 2});
  return type;
}

/// Each half goes to the top of the byte, and comes down again with its sign.
Tensor decompose_unpack(const Call& call) {
  const Tensor shifts = constant(call.graph(), Ints{4, 0}).to(u8);
  return right_shift(left_shift(call[0].expand_dims(-1), shifts).to(call->dtype()), 4).flatten(-2);
}

Tensor dequantized_weights(const Call& call) {
  const Attributes blocks = {{"axis", int64_t{0}}, {"block_size", call->integer("block_size")}};
  return apply(Op::dequantize, {call[1], call[2], call[3]}, blocks);
}

}  // namespace

bool detail::is_unpacked_4bit(const Tensor& x) {
  const Node* node = &node_of(x);
  while (node->op->window || node->is(Op::gather)) node = node->inputs[0].node;
  return node->is(Op::unpack_4bit);
}

std::optional<double> detail::single_number(const Tensor& x) {
  const Node* node = &node_of(x);
  while (node->op->window || node->is(Op::view)) node = node->inputs[0].node;
  if (!node->is(Op::constant) || node->results[0].count() != 1) return std::nullopt;
  return node->attributes.array().item<double>();
}

OpTable detail::quantization_ops() {
  return {
      {.id = Op::quantize,
       .signature = "x, scale, zero_point; axis: integer, block_size: integer, dtype: dtype, bits: integer",
       .optional_from = 2,
       .keeps_layout = true,
       .infer = infer_quantize,
       .decompose = decompose_quantize,
       .gradient = quantize_gradient},
      {.id = Op::dequantize,
       .signature = "x, scale, zero_point; axis: integer, block_size: integer, rounds_activations?: flag",
       .kernels = {Op::quantized_matmul},
       .optional_from = 2,
       .keeps_layout = true,
       .infer =
           [](const Call& call) {
             require_parameters(call, call.dtype(0));
             return TensorType{call.dtype(1), call.type(0).shape};
           },
       .decompose = decompose_dequantize},
      {.id = Op::quantize_by_table,
       .signature = "x, table; axis: integer",
       .infer =
           [](const Call& call) {
             require_type(call, 0, "the input", table_type(call), call.type(0).shape);
             return TensorType{u8, call.type(0).shape};
           },
       .decompose =
           [](const Call& call) {
             return abs(widened(call[0]).expand_dims(-1) - widened(table_of(call))).argmin(-1).to(u8);
           },
       .gradient = [](const Backward& node) { return node.gradient().to(node[0]); }},
      {.id = Op::dequantize_by_table,
       .signature = "x, table; axis: integer",
       .infer =
           [](const Call& call) {
             require(Domain::integer, call.type(0));
             return TensorType{table_type(call), call.type(0).shape};
           },
       .decompose = decompose_dequantize_by_table},
      {.id = Op::pack_4bit,
       .signature = "x",
       .infer = infer_pack,
       .decompose = decompose_pack,
       .gradient = no_gradient},
      {.id = Op::unpack_4bit,
       .signature = "packed; dtype: dtype",
       .infer = infer_unpack,
       .decompose = decompose_unpack,
       .gradient = no_gradient},
      {.id = Op::range_with_zero,
       .infer = [](const Call& call) { return Types(2, TensorType{call.dtype(0)}); },
       .decompose =
           [](const Call& call) { return Tensors{minimum(call[0].min(), 0), maximum(call[0].max(), 0)}; },
       .in_memory_order = [](const Call& call,
                             const Ints& order) { return apply_all(call.op(), {call[0].permute(order)}); }},
      {.id = Op::quantized_matmul,
       .optional_from = 3,
       .infer =
           [](const Call& call) {
             return TensorType{call.dtype(0), {call.type(0).shape[0], call->integer("columns")}};
           },
       .decompose = [](const Call& call) { return contract(call[0], dequantized_weights(call), 0, 1); },
       .gradient =
           [](const Backward& node) {
             return apply(Op::quantized_matmul_gradient, {node.gradient(), node[1], node[2], node[3]},
                          node.node().attributes.with("depth", node.sizes(1)[0]))
                 .transpose();
           },
       .operands_with_gradient_rule = 1},
      {.id = Op::quantized_matmul_gradient,
       .optional_from = 2,
       .infer =
           [](const Call& call) {
             return TensorType{call.dtype(0), {call->integer("depth"), call.type(0).shape[0]}};
           },
       .decompose =
           [](const Call& call) {
             return contract(call[0], dequantized_weights(call).transpose(), 0, 1).transpose();
           }},
  };
}

Tensor quantize(const Tensor& x, const Operand& scale, const QuantizeOptions& options, Site site) {
  const DType dtype =
      options.dtype.value_or(options.zero_point.is_defined() ? options.zero_point.dtype() : i8);
  const int64_t bits = options.bits.value_or(8 * size_of(dtype));
  return apply(Op::quantize, {x, to_tensor_like(Op::quantize, scale, x, site), options.zero_point},
               {{"axis", options.axis}, {"block_size", options.block_size}, {"dtype", dtype}, {"bits", bits}},
               site);
}

Tensor dequantize(const Tensor& x, const Operand& scale, const DequantizeOptions& options, Site site) {
  Attributes attributes = {{"axis", options.axis}, {"block_size", options.block_size}};
  if (options.rounds_activations) attributes.set("rounds_activations", true);
  return apply(Op::dequantize, {x, to_tensor(scale, Access::graph(x.graph()), f32), options.zero_point},
               attributes, site);
}

Tensor quantize_by_table(const Tensor& x, const Tensor& table, std::int64_t axis, Site site) {
  return apply(Op::quantize_by_table, {x, table}, {{"axis", axis}}, site);
}

Tensor dequantize_by_table(const Tensor& x, const Tensor& table, std::int64_t axis, Site site) {
  return apply(Op::dequantize_by_table, {x, table}, {{"axis", axis}}, site);
}

Tensor pack_4bit(const Tensor& x, Site site) { return apply(Op::pack_4bit, {x}, {}, site); }

Tensor unpack_4bit(const Tensor& packed, DType dtype, Site site) {
  return apply(Op::unpack_4bit, {packed}, {{"dtype", dtype}}, site);
}

}  // namespace plait
