#include "backends/gpu/attention.hpp"

#include "backends/shared/operands.hpp"
#include "core/process/made_once.hpp"

namespace plait::detail::gpu {

Attributes with_result_order(const Call& call) {
  // Heads that were split from one row are likely to be joined again, which is then free.
  const Lengths strides = window_in_memory(call[0]).strides;
  const auto rank = std::ssize(strides);
  return call.node().attributes.with(
      "heads_inside", rank > 2 && strides[rank - 3] != 0 && strides[rank - 3] < strides[rank - 2]);
}

Ints result_order(int64_t rank, bool heads_inside) {
  return heads_inside ? swapped_axes(rank - 3, rank - 2, rank) : sequence(0, rank);
}

TensorType result_like(const Call& call, int input, const Length& width) {
  Lengths shape = call.lengths(input);
  shape.back() = width;
  return {call.dtype(0), pick(shape, result_order(std::ssize(shape), call->flag("heads_inside")))};
}

const OpDef& attend_operation() {
  return made_once([] {
    return OpDef{.id = Op::attend,
                 .kind = OpKind::kernel,
                 .optional_from = 3,
                 .takes_strides = true,
                 .has_optional_results = true,
                 .infer = [](const Call& call) {
                   return Types{result_like(call, 0, call.lengths(2).back()),
                                TensorType{f32, joined(Lengths{2},
                                                       part(call.lengths(0), 0, call.type(0).rank() - 1))}};
                 }};
  });
}

Window result_window(const Shape& shape, bool heads_inside) {
  const Ints order = result_order(std::ssize(shape), heads_inside);
  return Window::dense(pick(shape, order)).permuted(order);
}

}  // namespace plait::detail::gpu
