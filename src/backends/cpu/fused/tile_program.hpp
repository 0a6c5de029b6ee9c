#pragma once

#include <array>
#include <vector>

#include "backends/cpu/fused/tile.hpp"
#include "backends/cpu/support/task.hpp"

namespace plait::detail::cpu {

/// The table of addresses that a tile program runs on. The first entries are the kernel's accesses.
inline constexpr int most_slots = 2048;
using Slots = std::array<std::byte*, most_slots>;

/// How tiles lie on a kernel's space.
struct Tiling {
  /// The axes that a tile's rows and columns run along; `row_axis` may be -1 for tiles of one row.
  int row_axis = -1;
  int column_axis = 0;
  /// The largest tile.
  TileShape shape = {1, 1};
  /// Whether the reduced axes take several tiles, so that no per-element value lasts from one phase to the
  /// next.
  bool recomputes = false;
  /// In an epilogue: the distance between rows of the product.
  int64_t product_stride = 0;
  /// For work too large for the caches: how many elements ahead to prefetch, and whether to store past them.
  int64_t prefetch_distance = 0;
  bool streams = false;
};

/// A kernel's instructions as loops over one tile. It serves every kernel with equal instructions and
/// strides.
class TileProgram {
 public:
  /// The instances of a plan mostly have the same ones, so it gives one that is in use if it can.
  static std::shared_ptr<const TileProgram> of(const Kernel& kernel, Tiling tiling);
  TileProgram(const Kernel& kernel, const Tiling& tiling);

  std::size_t scratch_bytes() const { return scratch_bytes_; }
  /// Rough cycles for each element.
  double cost() const { return cost_; }
  /// Bytes that each element of a tile takes in scratch.
  std::size_t bytes_per_element() const { return bytes_per_element_; }
  int phase_count() const { return static_cast<int>(phases_.size()); }
  int product_slot() const { return static_cast<int>(element_sizes_.size()); }

  /// Fills in the slots of constants and temporaries.
  void prepare(Slots& slots, std::byte* scratch) const;
  /// Points the slot of each access at the element with `index`.
  void aim(Slots& slots, const Kernel& kernel, const Frame& frame, std::span<const int64_t> index) const {
    for (std::size_t i = 0; i < element_sizes_.size(); ++i) {
      const KernelAccess& access = kernel.accesses[i];
      int64_t position = access.offset;
      for (std::size_t axis = 0; axis < index.size(); ++axis) position += index[axis] * access.strides[axis];
      // An iota has no memory: its slot carries the position itself.
      slots[i] = access.buffer < 0 ? std::bit_cast<std::byte*>(position)
                                   : frame.addresses[access.buffer] + position * element_sizes_[i];
    }
  }

  /// Runs a phase's per-row instructions for `count` rows of the kernel.
  void run_rows(int phase, const Slots& slots, int64_t count, const Frame& frame) const {
    run(phases_[phase].rows, slots, {1, count}, frame);
  }
  bool has_element_work(int phase) const { return !phases_[phase].elements.empty(); }
  void run_elements(int phase, const Slots& slots, TileShape shape, const Frame& frame) const {
    run(phases_[phase].elements, slots, shape, frame);
  }

 private:
  friend class TileCompiler;

  struct Op {
    enum class Kind : std::uint8_t { loop, chain, iota, check, displaced_loop };

    Kind kind = Kind::loop;
    TileLoop loop = nullptr;
    /// The result first. A displaced loop's result moves by the third, in elements of `element_size`.
    std::array<TileOperand, 4> operands = {};
    int64_t element_size = 0;
    int check = -1;
    std::vector<ChainOp> chain = {};
    ChainRunner run_chain = nullptr;
    /// Whether its result repeats along each row, so that only the first column is computed.
    bool has_one_column = false;
    /// The same down each column.
    bool has_one_row = false;
  };
  struct PhaseOps {
    std::vector<Op> rows;
    std::vector<Op> elements;
  };
  /// A slot after the accesses and the product.
  struct Storage {
    bool is_constant;
    std::size_t offset;
  };

  void run(const std::vector<Op>& ops, const Slots& slots, TileShape shape, const Frame& frame) const;

  std::vector<PhaseOps> phases_;
  std::vector<int64_t> element_sizes_;
  std::vector<Storage> storage_;
  std::vector<std::uint64_t> constants_;
  std::size_t scratch_bytes_ = 0;
  std::size_t bytes_per_element_ = 0;
  double cost_ = 0;
};

}  // namespace plait::detail::cpu
