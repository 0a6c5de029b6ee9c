#include "backends/gpu/attention.hpp"

#include "backends/shared/operands.hpp"
#include "core/process/made_once.hpp"

namespace plait::detail::gpu {

Attributes with_result_order(const Call& call) {
  // Heads that were split from one row are likely to be joined again, which is then free.
  const Lengths strides = window_in_memory(call[0]).strides;
  const auto rank = std::ssize(strides);
  int64_t heads = 0;
  while (heads < rank - 2 && strides[rank - 3 - heads] != 0 && strides[rank - 3 - heads] < strides[rank - 2])
    ++heads;
  return call.node().attributes.with("inner_heads", heads);
}

Ints result_order(int64_t rank, const Attributes& attributes) {
  const int64_t first = rank - 2 - attributes.integer("inner_heads");
  return joined(sequence(0, first), sequence(first + 1, rank - 1), Ints{first, rank - 1});
}

TensorType result_like(const Call& call, int input, const Length& width) {
  Lengths shape = call.lengths(input);
  shape.back() = width;
  return {call.dtype(0),
          pick(shape, inverse_permutation(result_order(std::ssize(shape), call.node().attributes)))};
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

Window result_window(const Shape& shape, const Attributes& attributes) {
  const Ints order = result_order(std::ssize(shape), attributes);
  return Window::dense(pick(shape, inverse_permutation(order))).permuted(order);
}

}  // namespace plait::detail::gpu
