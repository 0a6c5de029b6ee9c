#include "backends/cuda/attention/attention.hpp"

#include <algorithm>

#include "backends/cuda/codegen/instructions.hpp"
#include "backends/shared/operands.hpp"
#include "ops/nn/fused_attention.hpp"

namespace plait::detail::cuda {
namespace {

constexpr int64_t widest_tile = 128;

const OpDef& backward_operation() {
  static const auto& op =
      *new OpDef{.id = Op::attend_backward,
                 .kind = OpKind::kernel,
                 .optional_from = 3,
                 .takes_strides = true,
                 .infer = [](const Call& call) {
                   Types types;
                   for (const int input : {0, 1, 2})
                     types.push_back(result_like(call, input, call.lengths(input).back()));
                   return types;
                 }};
  return op;
}

bool has_kernel(const Call& call) {
  const DType dtype = call.dtype(0);
  if (compute_type(dtype) != f32 || call.count(0) == 0 || call.count(2) == 0) return false;
  const Length queries = rows_of(call.lengths(0));
  const bool by_row = attends_by_row(dtype, queries);
  for (const int64_t width : Lengths{call.lengths(0).back(), call.lengths(2).back()}.pinned()) {
    if (width % lanes_of(dtype) != 0 || width > (by_row ? warp_size * lanes_of(dtype) : widest_tile))
      return false;
  }
  if (call.node().is(Op::attention_gradient) &&
      (dtype == f32 || std::max(call.lengths(0).back(), call.lengths(2).back()) > widest_tile))
    return false;
  if (!by_row) return true;
  // Each query reads all keys again, which is only free while launches are what takes the time.
  const auto is_cheap = [](const Ints& sizes) {
    return sizes[0] <= 2 || static_cast<double>(sizes[0]) * static_cast<double>(sizes[1]) <= 0x1p23;
  };
  return choose({queries, call.count(1)}, is_cheap) != 0 && has_vector_rows(call[1].transpose()) &&
         has_vector_rows(call[2]);
}

/// The `key_ends` and `open_keys` of a mask that is read many times over, so that the kernels pass over what
/// it blocks, and read it only where it varies. A causal one then costs little more than the flag.
std::optional<std::array<Tensor, 2>> bounds_of(const Call& call) {
  const Tensor mask = call[attention_input::mask];
  const OpenWindow window = window_in_memory(mask);
  Tensor distinct = mask;
  for (int64_t axis = 0; axis + 1 < mask.rank(); ++axis) {
    if (window.strides[axis] == 0) distinct = distinct.slice(axis, {0, 1});
  }
  // Finding the bounds is a pass over the mask, which pays only if it is large and several heads share it.
  constexpr int64_t shortest_sequence = 256, least_scores = int64_t{1} << 23, least_sharing = 4;
  const Length keys = window.shape.back();
  const auto pays = [](const Ints& sizes) {
    return std::min(sizes[0], sizes[1]) >= shortest_sequence && sizes[2] >= least_scores &&
           least_sharing * sizes[3] <= sizes[2];
  };
  if (choose({rows_of(window.shape), keys, window.size(), count_in(distinct)}, pays) == 0)
    return std::nullopt;
  const Tensor entries = widened(distinct), positions = mask.graph().iota({keys}, 0, i32);
  const Tensor is_outweighed = entries < entries.max(-1, true) - 1e30;
  const Tensor ends = where(is_outweighed, 0, positions + 1).max(-1).to(i64);
  const Tensor open = where(entries == 0, number_like(keys, positions), positions).min(-1);
  const Lengths rows = part(window.shape, 0, mask.rank() - 1);
  // A weight of 0 does not cancel a key or a value that is not finite.
  const Tensor may_skip =
      is_finite(widened(call[attention_input::key]).sum() + widened(call[attention_input::value]).sum());
  const Tensor given = call[attention_input::key_ends];
  return std::array{
      where(may_skip, ends, given.is_defined() ? Operand(given) : number_like(keys, ends)).broadcast_to(rows),
      open.to(i64).broadcast_to(rows)};
}

}  // namespace

std::optional<Tensors> rewrite_attention(const Call& call) {
  if (!has_kernel(call)) return std::nullopt;
  const bool is_gradient = call.node().is(Op::attention_gradient);
  const bool is_causal = call->flag("is_causal");
  const auto unless_causal = [&](int input) { return is_causal ? Tensor() : call[input]; };
  // A block that has one query stops exactly at its end.
  const bool by_row = attends_by_row(call.dtype(0), rows_of(call.lengths(0)));
  const bool needs_no_mask = by_row && !is_gradient && call->flag("masks_only_ends");
  const Tensor mask = needs_no_mask ? Tensor() : unless_causal(attention_input::mask);
  const auto bounds = mask.is_defined() && is_half(call.dtype(0)) ? bounds_of(call) : std::nullopt;
  const auto [ends, open] = bounds.value_or(std::array{unless_causal(attention_input::key_ends), Tensor()});
  const Tensor visible = is_causal ? Tensor() : visible_keys(call);
  std::vector<Tensor> operands = {with_vector_rows(call[0]),
                                  with_vector_rows(call[1].transpose()),
                                  with_vector_rows(call[2]),
                                  mask,
                                  ends,
                                  open,
                                  by_row ? call[attention_input::seen] : visible};
  const Attributes attributes = with_result_order(call);
  const Ints order = result_order(call.type(0).rank(), attributes);

  // For a gradient, lowering merges this with the forward pass.
  const Tensors forward = apply_own(attend_operation(), operands, attributes);
  const Tensor output = forward[0].permute(order);
  if (!is_gradient) return output;

  operands[attend::seen] = visible;
  if (call->flag("drops_hidden") && may_have_unused_keys(call)) {
    for (const int input : {attend::k, attend::v})
      operands[input] = with_vector_rows(finite_part(operands[input]));
  }
  // cuDNN wants the gradient to lie as the output does.
  const Tensor gradient =
      densely(call[attention_input::gradient].permute(inverse_permutation(order))).permute(order);
  const Tensors results = apply_own(backward_operation(),
                                    joined(operands, std::vector{output, gradient, forward[1]}), attributes);
  // The gradient of the mask is dropped unless something needs it.
  return Tensors{results[0].permute(order), results[1].permute(order).transpose(), results[2].permute(order),
                 call.node().op->decompose(call)[3]};
}

}  // namespace plait::detail::cuda
