// The chains that end a quantised layer, as plain loops. With little depth a product costs less than they do.
#include <algorithm>

#include "backends/cpu/fused/tile.hpp"
#include "backends/cpu/support/machine.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/fused/quantizing_chains.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/support/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {
namespace {

using Code = ChainOp::Code;
using Chain = std::span<const ChainOp>;

/// What comes between the load and the quantising. Its operands have a number for each column.
enum class Head : std::uint8_t { none, bias, scaled_sums, centred_sums };

/// The last instructions: scale, round, add the zero point, saturate and store.
constexpr std::size_t tail_length = 5;

template <Head head, Code scaling>
HWY_FLATTEN void quantize_tile(Chain chain, std::byte* const* slots, TileShape shape) {
  const Chain tail = chain.last(tail_length);
  const auto floats = [&](const TileOperand& operand) {
    return reinterpret_cast<const float*>(slots[operand.slot]);
  };
  const Vector scale = splat(*floats(tail[0].a)), zero_point = splat(*floats(tail[2].a));
  const Vector low = splat(*floats(tail[3].a)), high = splat(*floats(tail[3].b));
  const ChainOp& affine = chain[chain.size() - tail_length - 1];
  const float *offsets = floats(chain[1].a), *factors = floats(affine.a),
              *biases = floats(head == Head::bias ? affine.a : affine.b);
  const auto level = [&](const auto& read, const float* row) {
    Vector x = read(row);
    if constexpr (head == Head::bias) x = x + read(biases);
    if constexpr (head == Head::centred_sums) x = from_bits(bits_of(x) - bits_of(read(offsets)));
    if constexpr (head >= Head::scaled_sums)
      x = hn::MulAdd(hn::ConvertTo(Floats(), bits_of(x)), read(factors), read(biases));
    return to_level(rint(scaling == Code::divide ? x / scale : x * scale) + zero_point, low, high);
  };
  const int64_t whole = shape.columns - shape.columns % lanes, from_stride = chain[0].a.row_stride,
                to_stride = tail[4].a.row_stride;
  const Partial rest(shape.columns - whole);
  const float* from = floats(chain[0].a);
  auto* to = reinterpret_cast<std::uint8_t*>(slots[tail[4].a.slot]);
  for (int64_t row = 0; row < shape.rows; ++row, from += from_stride, to += to_stride) {
    for (int64_t column = 0; column < whole; column += lanes)
      store_narrowed(level([&](const float* x) { return load(x + column); }, from), to + column);
    if (whole != shape.columns)
      store_narrowed(level([&](const float* x) { return rest.load(x + whole); }, from), to + whole,
                     shape.columns - whole);
  }
}

/// The same where the zero point is an integer, for which the chain sets its levels aside.
void quantize_by_integer(Chain chain, std::byte* const* slots, TileShape shape) {
  const ChainOp::Operand& aside = chain[3].a;
  *reinterpret_cast<float*>(slots[aside.slot]) =
      static_cast<float>(*reinterpret_cast<const std::int32_t*>(slots[chain[4].a.slot]));
  const std::array plain = {chain[0], chain[1], chain[2], ChainOp{Code::add, aside}, chain[7], chain[8]};
  quantize_tile<Head::none, Code::divide>(plain, slots, shape);
}

}  // namespace

ChainRunner find_quantizing(Chain chain) {
  if (chain.size() <= tail_length || chain[0].code != Code::load || chain[0].a.column_stride != 1)
    return nullptr;
  const auto is_number = [](const ChainOp::Operand& x) {
    return x.row_stride == 0 && x.column_stride == 0 && !x.is_local;
  };
  const auto is_row = [](const ChainOp::Operand& x) { return x.row_stride == 0 && x.column_stride == 1; };
  const auto are = [](Chain ops, std::initializer_list<Code> codes) {
    return std::ranges::equal(ops, codes, {}, &ChainOp::code);
  };
  if (are(chain, {Code::load, Code::divide, Code::rint, Code::store, Code::load, Code::to_float, Code::add,
                  Code::to_level, Code::store_bytes})) {
    const bool adds_levels = chain[3].a.is_local && chain[6].a.slot == chain[3].a.slot;
    return adds_levels && is_number(chain[1].a) && is_number(chain[4].a) ? quantize_by_integer : nullptr;
  }
  const Chain tail = chain.last(tail_length), head = chain.subspan(1, chain.size() - tail_length - 1);
  if (!are(tail.subspan(1), {Code::rint, Code::add, Code::to_level, Code::store_bytes}) ||
      !is_number(tail[0].a) || !is_number(tail[2].a))
    return nullptr;
  if (head.empty()) return tail[0].code == Code::divide ? quantize_tile<Head::none, Code::divide> : nullptr;
  if (tail[0].code != Code::multiply || !is_row(head.back().a)) return nullptr;
  if (are(head, {Code::add})) return quantize_tile<Head::bias, Code::multiply>;
  if (!is_row(head.back().b)) return nullptr;
  if (are(head, {Code::to_float, Code::scale_and_add}))
    return quantize_tile<Head::scaled_sums, Code::multiply>;
  return are(head, {Code::subtract_words, Code::to_float, Code::scale_and_add}) && is_row(head[0].a)
             ? quantize_tile<Head::centred_sums, Code::multiply>
             : nullptr;
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

ChainRunner quantizing_chain(std::span<const ChainOp> chain) {
  return PLAIT_SIMD_CHOICE(find_quantizing)(chain);
}

}  // namespace plait::detail::cpu
#endif
