#include "backends/cpu/fused/tile_program.hpp"

namespace plait::detail::cpu {
namespace {

void fill_positions(TileShape shape, TileView result, TileView walk) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    const int64_t first = std::bit_cast<int64_t>(walk.data) + row * walk.row_stride;
    for (int64_t column = 0; column < shape.columns; ++column)
      result.at<int64_t>(row, column) = first + column * walk.column_stride;
  }
}

void check_indices(TileShape shape, TileView result, TileView indices, int check, const Frame& frame) {
  const int64_t lowest = frame.checks[check].lowest;
  const int64_t limit = frame.checks[check].limit;
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t column = 0; column < shape.columns; ++column) {
      const int64_t index = indices.at<int64_t>(row, column);
      const bool is_valid = index >= lowest && index < limit;
      if (!is_valid) frame.fault->report(check, index);
      result.at<int64_t>(row, column) = !is_valid ? 0 : index < 0 ? index + limit : index;
    }
  }
}

}  // namespace

void TileProgram::prepare(Slots& slots, std::byte* scratch) const {
  // Constants are only read.
  auto* constants = reinterpret_cast<std::byte*>(const_cast<std::uint64_t*>(constants_.data()));
  for (int slot = product_slot() + 1; const Storage& storage : storage_)
    slots[slot++] = (storage.is_constant ? constants : scratch) + storage.offset;
}

void TileProgram::run(const std::vector<Op>& ops, const Slots& slots, TileShape shape,
                      const Frame& frame) const {
  for (const Op& op : ops) {
    if (op.kind == Op::Kind::chain) {
      op.run_chain(op.chain, slots.data(), shape);
      continue;
    }
    std::array<TileView, 4> views;
    std::ranges::transform(op.operands, views.begin(), [&](const TileOperand& operand) {
      return TileView{slots[operand.slot], operand.row_stride, operand.column_stride};
    });
    if (op.kind == Op::Kind::displaced_loop) views[0].data += views[2].at<int64_t>(0, 0) * op.element_size;
    const TileShape part = {op.has_one_row ? 1 : shape.rows, op.has_one_column ? 1 : shape.columns};
    if (op.kind == Op::Kind::iota)
      fill_positions(part, views[0], views[1]);
    else if (op.kind == Op::Kind::check)
      check_indices(part, views[0], views[1], op.check, frame);
    else
      op.loop(part, views.data());
  }
}

}  // namespace plait::detail::cpu
