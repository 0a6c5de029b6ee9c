#include "backends/shared/operands.hpp"

#include <algorithm>

namespace plait::detail {

std::optional<Tensors> concat_in_memory_order(const Call& call) {
  const std::optional<Ints> order = permuted_order(call[0]);
  std::vector<Tensor> parts = call.operands();
  // A channel that comes alone would be scattered.
  const auto suits = [&](const Tensor& x) {
    return permuted_order(x) == order && !is_small(Length(x.dim(order->back())), 4);
  };
  if (!order || !std::ranges::all_of(parts, suits)) return std::nullopt;
  for (Tensor& part : parts) part = part.permute(*order);
  const Ints back = inverse_permutation(*order);
  return concat(parts, back[axis_of(call)]).permute(back);
}

}  // namespace plait::detail
