// Rewrites of primitives. They may change rounding and nothing else.
#include <algorithm>

#include "compiler/lower/split.hpp"
#include "ops/build.hpp"
#include "ops/nn/fused_attention.hpp"

namespace plait::detail {
namespace {

using Rewritten = std::optional<Tensors>;

bool is_view(const Tensor& x) { return node_of(x).op->kind == OpKind::view; }

/// The one number that a constant is filled with.
std::optional<Scalar> splat_value(const Tensor& x) {
  const Node& node = is_view(x) ? *node_of(x).inputs[0].node : node_of(x);
  if (!node.is(Op::constant) || node.results[0].count() != 1) return std::nullopt;
  return load_scalar(x.dtype(), node.attributes.array().data());
}

bool is_filled_with(const Tensor& x, double number) {
  const std::optional<Scalar> value = splat_value(x);
  return value &&
         std::bit_cast<std::uint64_t>(scalar_as<double>(*value)) == std::bit_cast<std::uint64_t>(number);
}

Tensor with_same_operation(const Call& call, const std::vector<Tensor>& operands) {
  return add_node(Access::graph(call.graph()), with_operands(call.node(), operands))[0];
}

Rewritten simplify_view(const Call& call) {
  const OpenWindow window = window_of(call.node());
  if (window.shape == call.lengths(0) && window.is_whole(call.count(0))) return call[0];
  if (!is_view(call[0])) return std::nullopt;
  if (const std::optional<OpenWindow> composed = compose(window, window_of(node_of(call[0]))))
    return view(call_of(call[0])[0], *composed);
  return std::nullopt;
}

Rewritten simplify_update(const Call& call) {
  OpenWindow window = window_of(call.node());
  if (window.size() == 0) return call[0];
  if (call.has(2)) {
    const std::optional<Scalar> offset = splat_value(call[2]);
    if (!offset) return std::nullopt;
    window.offset += scalar_as<int64_t>(*offset);
    return update(call[0], call[1], window);
  }
  if (window.is_whole(call.count(0))) return call[1].reshape(call[0].shape());
  if (window.size() == call.count(0) && !node_of(call[0]).is(Op::empty)) {
    return update(uninitialized(call.graph(), call.type(0)), call[1], window);
  }
  return std::nullopt;
}

Rewritten drop_identity(const Call& call) {
  using enum ScalarOp;
  const bool is_whole_number = !is_floating(call.dtype(0));
  const double additive_identity = is_whole_number ? 0.0 : -0.0;
  const auto other_than = [&](double identity) -> Rewritten {
    if (is_filled_with(call[1], identity)) return call[0];
    if (is_filled_with(call[0], identity)) return call[1];
    return std::nullopt;
  };
  switch (call.node().op->scalar) {
    case add: return other_than(additive_identity);
    case multiply: return other_than(1);
    case subtract: return is_filled_with(call[1], 0) ? Rewritten(call[0]) : std::nullopt;
    case divide: return is_filled_with(call[1], 1) ? Rewritten(call[0]) : std::nullopt;
    case power: return is_filled_with(call[1], 2) ? Rewritten(call[0] * call[0]) : std::nullopt;
    case minimum: return call.dtype(0) == boolean ? other_than(1) : std::nullopt;
    case less_equal: {  // Exporters start a mask from "every position".
      const Tensor positions = is_view(call[1]) ? call_of(call[1])[0] : call[1];
      if (!is_filled_with(call[0], 0) || node_of(positions).op->kind != OpKind::iota) return std::nullopt;
      return constant(call.graph(), int64_t{1}, boolean).broadcast_to(call.result_type().shape);
    }
    case floor:
    case ceil:
    case rint:
    case truncate: return is_whole_number ? Rewritten(call[0]) : std::nullopt;
    default: return std::nullopt;
  }
}

/// Computes once what every operand repeats along an axis.
Rewritten hoist_broadcast(const Call& call) {
  const std::vector<Tensor> operands = call.operands();
  if (!std::ranges::all_of(operands, is_view)) return std::nullopt;
  const Lengths shape = call.lengths(0);
  Lengths needed(shape.size(), 1);
  for (const Tensor& operand : operands) {
    const Lengths strides = node_of(operand).attributes.lengths("strides");
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (strides[axis] != 0) needed[axis] = shape[axis];
    }
  }
  if (needed == shape) return std::nullopt;
  std::vector<Tensor> smaller = operands;
  for (Tensor& operand : smaller) operand = view(operand, {needed, OpenWindow::dense(shape).strides});
  return with_same_operation(call, smaller).broadcast_to(shape);
}

/// Works in the layout that the operands already have, and permutes the result instead. This is how
/// channels-last passes from one convolution to the next.
Rewritten sink_permutation(const Call& call) {
  std::vector<Tensor> operands = call.operands();
  std::optional<Ints> order;
  for (const Tensor& operand : operands) {
    if (is_view(operand) && !window_of(node_of(operand)).is_injective()) continue;
    const std::optional<Ints> own = permuted_order(operand);
    if (!own || (order && order != own)) return std::nullopt;
    order = own;
  }
  if (!order) return std::nullopt;
  for (Tensor& operand : operands) operand = operand.permute(*order);
  return with_same_operation(call, operands).permute(inverse_permutation(*order));
}

/// Narrows a value where it is made rather than where a part of it is used, so that it is stored narrow.
Rewritten hoist_narrowing(const Call& call) {
  if (!is_half(call.result_type().dtype) || call.dtype(0) != f32) return std::nullopt;
  if (node_of(call[0]).is(Op::cast) && call_of(call[0]).dtype(0) == call.result_type().dtype)
    return call_of(call[0])[0];
  if (!is_view(call[0])) return std::nullopt;
  const Tensor whole = call_of(call[0])[0];
  if (node_of(whole).op->kind != OpKind::elementwise || count_in(whole) > 4 * call.count(0))
    return std::nullopt;
  return view(with_same_operation(call, {whole}), window_of(node_of(call[0])));
}

Rewritten simplify_elementwise(const Call& call) {
  if (call.node().op->scalar == ScalarOp::copy) return std::nullopt;
  if (Rewritten operand = drop_identity(call)) return operand;
  if (Rewritten hoisted = hoist_broadcast(call)) return hoisted;
  if (Rewritten narrowed = call.node().is(Op::cast) ? hoist_narrowing(call) : std::nullopt) return narrowed;
  return sink_permutation(call);
}

Rewritten reduce_in_memory_order(const Call& call) {
  const std::optional<Ints> order = permuted_order(call[0]);
  if (!order) return std::nullopt;
  const Ints back = inverse_permutation(*order);
  const Attributes attributes = {{"axes", pick(back, reduced_axes(call))}, {"keep_dims", true}};
  return apply(call.op(), {call[0].permute(*order)}, attributes)
      .permute(back)
      .reshape(call.result_type().shape);
}

Rewritten simplify_reduction(const Call& call, const Target& target) {
  const TensorType& type = call.result_type();
  if (call.count(0) == 0) {
    return constant(call.graph(), reduction_identity(call.node().op->scalar, type.dtype), type.dtype)
        .broadcast_to(type.shape);
  }
  if (call.count(0) == type.count()) return call[0].reshape(type.shape);
  if (call->flag("is_split")) return std::nullopt;
  if (Rewritten turned = reduce_in_memory_order(call)) return turned;
  return split_reduction(call, target);
}

Rewritten simplify_contraction(const Call& call, const Target& target) {
  if (!call.node().is(Op::contract)) return std::nullopt;
  if (call.count(0) == 0) return zeros(call.graph(), call.result_type());
  if (call->flag("is_split") || call->has("packed_width")) return std::nullopt;
  return split_contraction(call, target);
}

/// Exporters repeat each key head for the query heads that share it, and that takes a copy. With an axis for
/// the repeats it is a view.
Rewritten split_grouped_heads(const Call& call) {
  const Tensor keys = call[attention_input::key];
  const int heads = keys.rank() - 3;
  if (heads < 0 || keys.rank() == max_rank || !is_view(keys) || !is_view(call_of(keys)[0]))
    return std::nullopt;
  const OpenWindow repeated = window_of(node_of(call_of(keys)[0]));
  const std::optional<AxisSplit> split = split_to_compose(window_of(node_of(keys)), repeated);
  if (!split || split->axis != heads || !split->length.is_fixed() || !contains(repeated.strides, 0))
    return std::nullopt;
  const Length groups = call.lengths(attention_input::key)[heads] / split->length;
  std::vector<Tensor> operands = call.operands();
  for (int i = 0; i < call.size(); ++i) {
    if (!call.has(i)) continue;
    const Lengths shape = call.lengths(i);
    operands[i] = call[i].reshape(
        joined(part(shape, 0, heads), Lengths{groups, split->length}, part(shape, heads + 1)));
  }
  return with_same_operation(call, operands).reshape(call.result_type().shape);
}

}  // namespace

std::optional<Tensors> simplify(const Call& call, const Target& target) {
  switch (call.node().op->kind) {
    case OpKind::view: return simplify_view(call);
    case OpKind::update: return simplify_update(call);
    case OpKind::elementwise: return simplify_elementwise(call);
    case OpKind::reduce: return simplify_reduction(call, target);
    case OpKind::contract:
      return call.node().is(Op::contract) ? simplify_contraction(call, target) : std::nullopt;
    default: break;
  }
  if (call.node().is(Op::attention)) return split_grouped_heads(call);
  if (call.node().is(Op::variance)) {
    const Rewritten turned = reduce_in_memory_order(call);
    return turned ? turned : split_variance(call, target);
  }
  const auto& in_memory_order = call.node().op->in_memory_order;
  const std::optional<Ints> order = in_memory_order ? permuted_order(call[call.size() - 1]) : std::nullopt;
  return order ? in_memory_order(call, *order) : std::nullopt;
}

}  // namespace plait::detail
