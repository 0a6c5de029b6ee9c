#include "backends/cpu/rewrites.hpp"

#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/fused/tile.hpp"
#include "backends/cpu/matmul/gemm.hpp"
#include "backends/cpu/narrow/excess_precision.hpp"
#include "backends/cpu/narrow/narrow_rewrites.hpp"
#include "backends/cpu/support/machine.hpp"
#include "backends/shared/operands.hpp"
#include "core/process/made_once.hpp"
#include "ops/kernel_ops.hpp"
#include "ops/math/quantized_matmul.hpp"
#include "ops/nn/fused_attention.hpp"

namespace plait::detail::cpu {
namespace {

/// The number of elements in the rows, and in the columns, of a contraction's result.
std::pair<Length, Length> rows_and_columns(const Call& call) {
  const Lengths a = call.lengths(0);
  const int64_t batch_rank = call->integer("batch_rank");
  const int64_t rows_end = std::ssize(a) - call->integer("depth_rank");
  return {element_count(part(a, batch_rank, rows_end)),
          call.result_type().count() / element_count(part(a, 0, rows_end))};
}

/// Whether the depth of a contraction's operand runs along memory. `axis` is the depth's last.
bool has_contiguous_depth(const Tensor& x, int64_t axis) { return window_in_memory(x).strides[axis] == 1; }

/// A product of one vector with rows that lie along memory is a row of dot products, and needs no packing.
bool is_dot_products(const Call& call) {
  const int64_t depth_rank = call->integer("depth_rank");
  if (call->has("packed_width") || depth_rank == 0) return false;
  const auto [rows, columns] = rows_and_columns(call);
  return columns == 1 ||
         (rows == 1 && has_contiguous_depth(call[1], call->integer("batch_rank") + depth_rank - 1));
}

bool is_pooling(const Node& node) { return node.is(Op::max_pool) || node.is(Op::max_pool_gradient); }
bool is_recurrent(const Node& node) {
  return is_time_loop(node.op->id) || is_time_loop_gradient(node.op->id);
}

/// A single panel is only as wide as it needs to be.
int64_t packed_width(const Call& call) {
  return std::min<int64_t>(round_up(rows_and_columns(call).second.pinned(), gemm().lanes),
                           gemm().panel_width);
}

bool is_repeated(const Tensor& x) { return !window_in_memory(x).is_injective(); }

bool is_worth_packing(const Call& call) {
  const Length columns = rows_and_columns(call).second;
  return call.dtype(0) == f32 && !call->has("packed_width") && call.count(1) >= 1024 &&
         !is_repeated(call[1]) && columns > 1 && 3 * columns >= packed_width(call);
}

/// Whether `(b' @ a')'` would transpose much less as it packs, as with a small batch and weights in training.
bool is_worth_swapping(const Call& call) {
  if (call.dtype(0) != f32 || call->has("packed_width") || call.type(0).rank() != 2 ||
      call.type(1).rank() != 2 || call->integer("batch_rank") != 0 || call->integer("depth_rank") != 1)
    return false;
  const auto [rows, columns] = rows_and_columns(call);
  return has_contiguous_depth(call[1], 0) &&
         choose_roughly({rows, columns, call.lengths(1)[0]}, [](const Ints& sizes) {
           const int64_t height = sizes[0], width = sizes[1], depth = sizes[2];
           return width >= 3 * height && depth >= 2 * height && height >= 32 &&
                  8 * height >= 7 * round_up(height, gemm().lanes);
         }) != 0;
}

/// A short reduction over a middle axis as elementwise work on its slices, so that tiles can span many rows.
std::optional<Tensors> unroll_reduction(const Call& call) {
  const Ints axes = reduced_axes(call);
  if (call.dtype(0) != f32 || call->flag("is_split")) return std::nullopt;
  const Lengths shape = call.lengths(0);
  const Length inner = part(shape, axes[0] + 1).product();
  if (!is_small(shape[axes[0]], 41) || !is_small(shape[axes[0]] * inner, 513) || inner < 4 ||
      is_small(call.count(0), 8192))
    return std::nullopt;
  const int64_t extent = shape[axes[0]].pinned();
  const Op fold = call.op() == Op::sum    ? Op::add
                  : call.op() == Op::prod ? Op::multiply
                  : call.op() == Op::max  ? Op::maximum
                                          : Op::minimum;
  Tensor total = call[0].slice(axes[0], {0, 1});
  for (int64_t i = 1; i < extent; ++i) total = apply(fold, {total, call[0].slice(axes[0], {i, i + 1})});
  return total.reshape(call.result_type().shape);
}

/// Reduces a long outer axis before a short last one, so that the vectors have the axes between to run along.
std::optional<Tensors> reduce_outside_first(const Call& call) {
  const Ints axes = reduced_axes(call);
  const Lengths shape = call.lengths(0);
  if (call.dtype(0) != f32 || axes.size() != 2 || axes[1] + 1 != std::ssize(shape) ||
      is_small(shape[axes[0]], 16) || !is_small(shape.back(), 257) ||
      element_count(part(shape, axes[0] + 1, axes[1])) == 1)
    return std::nullopt;
  const auto along = [&](const Tensor& x, int64_t axis) {
    return apply(call.op(), {x}, call.node().attributes.with("axes", Ints{axis}).with("keep_dims", true));
  };
  return along(along(call[0], axes[0]), axes[1]).reshape(call.result_type().shape);
}

/// A softmax along a middle axis, with too little behind it to fill a vector, is worth two transpositions.
/// They make that axis the last, or if it is short too, the first.
std::optional<Tensors> softmax_on_full_vectors(const Call& call) {
  const Lengths shape = call.lengths(0);
  const int axis = normalize_axis(call->integer("axis"), call.type(0).rank());
  const Length inner = part(shape, axis + 1).product(), length = shape[axis];
  const int64_t lanes = gemm().lanes;
  if (call.dtype(0) != f32 || inner == 1 || !is_small(2 * inner, lanes + 1) || is_small(call.count(0), 1024))
    return std::nullopt;
  const bool is_long = !is_small(length, lanes);
  const Dims matrices = is_long ? Dims{-1, length, inner} : Dims{-1, length * inner};
  const Tensor turned = call[0].reshape(matrices).transpose().contiguous();
  const Tensor result = is_long ? apply(call.op(), {turned}, {{"axis", int64_t{2}}})
                                : apply(call.op(), {turned.reshape({length, -1})}, {{"axis", int64_t{0}}});
  return result.contiguous().reshape(turned.shape()).transpose().reshape(shape);
}

/// The same for the position of an extremum along a long axis.
std::optional<Tensors> extremum_along_rows(const Call& call) {
  const Ints axes = call->ints("axes");
  if (call.dtype(0) != f32 || axes.size() != 1) return std::nullopt;
  const Lengths shape = call.lengths(0);
  const int axis = normalize_axis(axes[0], call.type(0).rank());
  const Length inner = part(shape, axis + 1).product();
  if (inner <= 1 || !is_small(4 * inner, gemm().lanes + 1) || is_small(shape[axis], 64) || call.count(0) == 0)
    return std::nullopt;
  const Tensor rows = call[0].reshape({-1, shape[axis], inner}).transpose().contiguous();
  return apply(call.op(), {rows}, call.node().attributes.with("axes", Ints{2}))
      .reshape(call.result_type().shape);
}

/// Whether a recurrent loop would spend much of each run packing its weights, which unrolled steps do once.
bool packs_too_much(const Call& call) {
  const Lengths shape = call.result_type().lengths();
  const bool is_wide = call.count(1) > l2_bytes() / int64_t{sizeof(float)};
  return is_time_loop(call.op()) && shape.back() >= 128 && is_small(shape[0], is_wide ? 65 : 17) &&
         shape[0] * shape[1] < 128;
}

/// A small gather or range is better fused with what reads it. A few steps of a recurrent loop are faster
/// unrolled: their weights are then packed once, not on every run.
bool is_too_small_for_kernel(const Call& call) {
  if (call.node().is(Op::gather_rows)) return is_small(call.result_type().count(), 1 << 14);
  if (call.node().is(Op::range_with_zero)) return is_small(call.count(0), 1 << 12);
  return is_recurrent(call.node()) && is_small(call.result_type().lengths()[0], 4);
}

/// Where a residual meets a convolution's result and only one has its channels last, the sum has too. One
/// operand is transposed either way, and the blocks that follow then need none. As a mere view, that one
/// would match in turn.
std::optional<Tensors> add_with_channels_last(const Call& call) {
  if (call.type(0).rank() < 3 || call.lengths(0)[1].fixed_factor() < 32) return std::nullopt;
  for (const int side : {0, 1}) {
    const std::optional<Ints> order = permuted_order(call[side]);
    const OpenWindow other = window_in_memory(call[1 - side]);
    const Node& source =
        node_of(node_of(call[1 - side]).is(Op::view) ? call_of(call[1 - side])[0] : call[1 - side]);
    if (order && order->back() == 1 && other.is_contiguous() && source.op->kind != OpKind::source &&
        window_in_memory(call[side]).is_injective())
      return (call[side].permute(*order) + call[1 - side].permute(*order).contiguous())
          .permute(inverse_permutation(*order));
  }
  return std::nullopt;
}

/// Keeps them last through padding by reflection, which is a gather along an axis of the image.
std::optional<Tensors> gather_in_memory_order(const Call& call) {
  const std::optional<Ints> order =
      call.type(1).rank() == 1 && call.type(0).rank() > 2 ? permuted_order(call[0]) : std::nullopt;
  if (!order || order->back() == axis_of(call)) return std::nullopt;
  const Ints back = inverse_permutation(*order);
  return gather(call[0].permute(*order), call[1], back[axis_of(call)]).permute(back);
}

/// Channels that fill no whole vectors and grow manyfold are a map of classes, on its way out of the network.
/// That is cheapest to transpose while it is small.
std::optional<Tensors> resize_as_planes(const Call& call) {
  const std::optional<Ints> order = permuted_order(call[0]);
  if (!order || order->back() != 1 || call.lengths(0)[1].fixed_factor() % 8 == 0 ||
      choose({call.count(0), call.result_type().count()},
             [](const Ints& counts) { return counts[1] >= 12 * counts[0]; }) == 0)
    return std::nullopt;
  std::vector<Tensor> operands = call.operands();
  operands[0] = operands[0].contiguous();
  return apply_all(Op::resize, operands, call.node().attributes);
}

/// Fills only the borders of a large result, instead of all of it first.
std::optional<Tensors> pad_by_borders(const Call& call) {
  const Lengths inner = call.lengths(0), outer = call.result_type().lengths();
  // A border along the last axis is too thin to fill quickly.
  if (call->choice<PadMode>("mode") > PadMode::constant || inner.empty() || inner.back() != outer.back() ||
      is_small(call.count(0), 1 << 16))
    return std::nullopt;
  Tensor result = uninitialized(call.graph(), call.result_type());
  OpenWindow middle = OpenWindow::dense(outer);
  for (int axis = 0; const Length& before : call->lengths("begin")) {
    const Length end = before + inner[axis];
    for (const OpenWindow& border :
         {middle.sliced(axis, {0, before, 1}), middle.sliced(axis, {end, outer[axis] - end, 1})})
      result = update(result, call[1].broadcast_to(border.shape), border);
    middle = middle.sliced(axis, {before, inner[axis], 1});
    ++axis;
  }
  return update(result, call[0], middle);
}

/// The kernel widens keys and values of `f16` a block at a time, so a cache of them is not copied.
std::optional<Tensors> attention_to_halves(const Call& call) {
  Tensors operands = call.operands();
  const Tensor keys = operands[1] = before_widening(call[1]), values = operands[2] = before_widening(call[2]);
  const bool suits = call.dtype(1) == f32 && keys.dtype() == f16 && values.dtype() == f16 &&
                     call.count(1) != 0 && window_in_memory(keys.transpose()).strides.back() == 1 &&
                     window_in_memory(values).strides.back() == 1;
  return suits ? std::optional(apply_all(Op::attention, operands, call.node().attributes)) : std::nullopt;
}

/// Heads that were split from each token's features will be joined again, so the kernel stores them so.
std::optional<Tensors> attention_with_joined_heads(const Call& call) {
  const OpenWindow query = window_in_memory(call[0]);
  const int64_t tokens = std::ssize(query.shape) - 2;
  int64_t first = tokens;
  while (first > 0 && query.shape[first - 1].is_fixed() && query.strides[first - 1].is_fixed() &&
         query.strides[tokens].is_fixed() && query.strides[first - 1] != 0 &&
         query.strides[first - 1] < query.strides[tokens])
    --first;
  if (first == tokens || query.shape[tokens] == 1 || call->has("joined_heads") || call.dtype(0) != f32 ||
      call.count(1) == 0)
    return std::nullopt;
  const Lengths shape = call.result_type().lengths();
  const Attributes attributes =
      call.node().attributes.with("joined_heads", part(shape, first, tokens).product());
  const Ints order = joined(sequence(0, first), Ints{tokens}, sequence(first, tokens), Ints{tokens + 1});
  return view(apply_all(Op::attention, call.operands(), attributes)[0],
              OpenWindow::dense(pick(shape, order)).permuted(inverse_permutation(order)));
}

/// The mask's gradient is as large as the scores, and is left to the formula. Few graphs ask for it.
std::optional<Tensors> attention_gradient_by_panels(const Call& call) {
  const Lengths scores = {call.lengths(0).end()[-2], call.lengths(1).back()};
  if (call.dtype(0) == f64 || call.count(0) == 0 || call.count(2) == 0 || is_small(scores[0], 16) ||
      is_small(scores.product(), 1 << 12))
    return std::nullopt;
  const OpDef& op = made_once([] {
    return OpDef{.id = Op::attention_backward,
                 .kind = OpKind::kernel,
                 .optional_from = 3,
                 .takes_strides = true,
                 .infer = [](const Call& own) {
                   Types types = {own.type(0), own.type(2), own.type(2)};
                   types[1].shape.back() = own.type(0).shape.back();
                   return types;
                 }};
  });
  std::vector<Tensor> operands;
  for (int i = 0; i < call.size(); ++i)
    operands.push_back(call.has(i) && is_half(call.dtype(i)) ? widened(call[i]) : call[i]);
  operands.push_back(call->flag("drops_hidden") ? finite_part(operands[1]) : operands[1]);
  const Tensors parts = apply_own(op, operands, call.node().attributes);
  return Tensors{parts[0].to(call[0]), parts[1].transpose().to(call[0]), parts[2].to(call[0]),
                 call.node().op->decompose(call)[3]};
}

}  // namespace

bool suits_matrix_kernel(const Call& call) {
  if (call.op() != Op::contract || call->has("packed_width")) return true;
  return (call.dtype(0) == f32 || call.dtype(0) == f64) && !is_dot_products(call);
}

std::optional<Tensors> suit_to_kernels(const Call& call,
                                       const std::function<bool(const Tensor&)>& is_weight) {
  const Node& node = call.node();
  if (std::optional<Tensors> wider = without_rounding(call, is_weight)) return wider;
  if (std::optional<Tensors> fused = fuse_hamming_top_k(call)) return fused;
  if (std::optional<Tensors> sliding = rewrite_sliding(call, is_weight)) return sliding;
  if (is_recurrent(node) && packs_too_much(call) && is_weight(call[1])) return node.op->decompose(call);
  if (node.is(Op::concat)) return concat_in_memory_order(call);
  if (node.is(Op::gather) && !is_weight(call[0])) return gather_in_memory_order(call);
  if (node.is(Op::add)) return add_with_channels_last(call);
  if (node.is(Op::resize)) return resize_as_planes(call);
  if (node.is(Op::pad)) return pad_by_borders(call);
  if (node.op->kind == OpKind::reduce)
    return reduced_axes(call).size() == 1 ? unroll_reduction(call) : reduce_outside_first(call);
  if (node.is(Op::softmax) || node.is(Op::log_softmax)) return softmax_on_full_vectors(call);
  if (node.is(Op::argmax) || node.is(Op::argmin)) return extremum_along_rows(call);
  if (std::optional<Tensors> narrow = rewrite_narrow_product(call, is_weight)) return narrow;
  if (node.is(Op::top_k_rows) && size_of(call.dtype(0)) < 4)
    return in_wider_type(call, held_type(call.dtype(0)));
  if (node.is(Op::max_pool) && is_byte(call.dtype(0))) return in_wider_type(call, f32);
  const bool has_f32_kernel = node.is_one_of({Op::contract, Op::convolution, Op::convolution_gradient,
                                              Op::average_pool_2d, Op::attention, Op::scatter_add}) ||
                              is_pooling(node) || is_recurrent(node);
  if (has_f32_kernel && is_half(call.dtype(0)) && !call->has("packed_width")) return in_wider_type(call, f32);
  if (node.is(Op::attention)) {
    const std::optional<Tensors> on_halves = attention_to_halves(call);
    return on_halves ? on_halves : attention_with_joined_heads(call);
  }
  if (node.is(Op::attention_gradient)) return attention_gradient_by_panels(call);
  if (node.is(Op::contract) && is_weight(call[1]) && is_worth_packing(call))
    return contract_packed(call, packed_width(call));
  if (node.is(Op::contract) && is_worth_swapping(call))
    return contract(call[1].transpose(), call[0].transpose(), 0, 1).transpose();
  if (is_too_small_for_kernel(call)) return node.op->decompose(call);
  return std::nullopt;
}

}  // namespace plait::detail::cpu
