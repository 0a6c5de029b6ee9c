// Lets kernels that look the same from within a tile share one program.
#include "backends/cpu/fused/tile_program.hpp"
#include "core/process/fork.hpp"
#include "core/process/made_once.hpp"

namespace plait::detail::cpu {
namespace {

/// Equal only for arguments that `TileCompiler` cannot tell apart.
Ints identity_of(const Kernel& kernel, const Tiling& tiling) {
  Ints words;
  words.reserve(12 + 4 * kernel.accesses.size() + 5 * kernel.instructions.size());
  const auto add = [&](auto... numbers) { (words.push_back(static_cast<int64_t>(numbers)), ...); };
  const auto pair = [](int high, int low) { return int64_t{high} << 32 | static_cast<std::uint32_t>(low); };
  add(tiling.row_axis, tiling.column_axis, tiling.shape.rows, tiling.shape.columns, tiling.recomputes,
      tiling.product_stride, tiling.prefetch_distance, tiling.streams);
  // Only prefetches ask for more of the length than whether it is short.
  const int64_t columns = kernel.shape[tiling.column_axis];
  add(kernel.reduced_rank, kernel.columns_are_contiguous,
      tiling.prefetch_distance != 0 ? columns : std::min(columns, most_partial_sums + 1),
      kernel.accesses.size());
  for (const KernelAccess& access : kernel.accesses) {
    add(tiling.row_axis < 0 ? 0 : access.strides[tiling.row_axis], access.strides[tiling.column_axis],
        access.strides.back(), access.index_stride);
  }
  for (const Instruction& code : kernel.instructions) {
    const auto bytes =
        std::array<std::uint8_t, 8>{static_cast<std::uint8_t>(code.kind), static_cast<std::uint8_t>(code.op),
                                    static_cast<std::uint8_t>(code.dtype), code.per_row,
                                    static_cast<std::uint8_t>(code.constant.index())};
    add(std::bit_cast<int64_t>(bytes), pair(code.operands[0], code.operands[1]),
        pair(code.operands[2], code.access), code.check);
    std::visit([&](auto number) { add(std::bit_cast<int64_t>(number)); }, code.constant);
  }
  return words;
}

struct Shared {
  Ints identity;
  TileProgram program;
};

}  // namespace

std::shared_ptr<const TileProgram> TileProgram::of(const Kernel& kernel, Tiling tiling) {
  // A program serves any tile with fewer rows.
  if (tiling.shape.rows > 1) tiling.shape.rows = round_up(tiling.shape.rows, 8);
  Ints identity = identity_of(kernel, tiling);
  // Two that meet in one place cost a compilation, and nothing else.
  auto& in_use = made_once([] { return std::vector<std::weak_ptr<const Shared>>(4096); });
  const std::string_view bytes(reinterpret_cast<const char*>(identity.data()),
                               identity.size() * sizeof(int64_t));
  std::weak_ptr<const Shared>& place = in_use[std::hash<std::string_view>()(bytes) % in_use.size()];
  std::shared_ptr<const Shared> shared;
  {
    const BriefLock lock(&place);
    shared = place.lock();
  }
  if (!shared || shared->identity != identity) {
    shared = std::make_shared<const Shared>(Shared{std::move(identity), {kernel, tiling}});
    const BriefLock lock(&place);
    place = shared;
  }
  return {shared, &shared->program};
}

}  // namespace plait::detail::cpu
