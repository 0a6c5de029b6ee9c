#include "backends/cpu/narrow/exact_halves.hpp"

#include "backends/cpu/matmul/gemm.hpp"
#include "backends/shared/operands.hpp"
#include "core/memory/file_pages.hpp"

namespace plait::detail::cpu {
namespace {

/// The type that holds some values, as a set.
constexpr std::uint32_t fits_bf16 = 1, fits_f16 = 2;

/// Whether `lost`, of a value's bits, is 0 for each. Ordinary weights are refused by their first block.
template <class Lost>
bool loses_nothing(std::span<const float> values, const Lost& lost) {
  constexpr std::size_t block = 256;
  std::uint32_t found = 0;
  for (; found == 0 && values.size() >= block; values = values.subspan(block)) {
    for (std::size_t i = 0; i < block; ++i) found |= lost(std::bit_cast<std::int32_t>(values[i]));
  }
  return found == 0 &&
         std::ranges::none_of(values, [&](float x) { return lost(std::bit_cast<std::int32_t>(x)) != 0; });
}

std::uint32_t halves_that_hold(const Array& array) {
  const std::span<const float> values = array.values<const float>();
  if (loses_nothing(values, [](std::int32_t bits) { return bits & 0xffff; })) return fits_bf16;
  const auto lost_in_f16 = [](std::int32_t bits) {
    const std::int32_t size = bits & 0x7fffffff;
    // Adding a half rounds a small number as `f16` does one that is subnormal.
    const std::int32_t small = size & -static_cast<std::int32_t>(size < std::bit_cast<std::int32_t>(0.25F));
    return (bits & 0x1fff) | static_cast<std::int32_t>(size > std::bit_cast<std::int32_t>(65504.0F)) |
           (std::bit_cast<std::int32_t>(std::bit_cast<float>(small) + 0.5F - 0.5F) ^ small);
  };
  // With shorter vectors, `f16` is widened in software.
  return gemm().lanes >= 8 && loses_nothing(values, lost_in_f16) ? fits_f16 : 0;
}

std::uint32_t halves_that_hold(const Tensor& x, int depth) {
  const Node& node = node_of(x);
  if (node.is(Op::constant)) return scanned_once(node.attributes.array(), halves_that_hold);
  if (depth == 0 || !node.is_one_of({Op::view, Op::concat, Op::copy, Op::contiguous})) return 0;
  // Each layer's slice of stacked weights would scan and convert all of them.
  if (node.is(Op::view) && count_in(call_of(x)[0]) > 4 * count_in(x)) return 0;
  std::uint32_t types = fits_bf16 | fits_f16;
  for (const Tensor& operand : call_of(x).operands())
    types &= types == 0 ? 0 : halves_that_hold(operand, depth - 1);
  return types;
}

}  // namespace

Tensor in_exact_halves(const Tensor& weights) {
  const std::uint32_t types = weights.dtype() == f32 ? halves_that_hold(weights, 6) : 0;
  if (types == 0) return weights;
  const Tensor whole = node_of(weights).is(Op::view) ? call_of(weights)[0] : weights;
  return view(whole.to((types & fits_bf16) != 0 ? bf16 : f16), window_in_memory(weights));
}

}  // namespace plait::detail::cpu
