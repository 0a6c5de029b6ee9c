#pragma once

#include <functional>

#include "backends/cuda/steps.hpp"

namespace plait::detail::cuda {

/// The elements that one thread handles at a time: `chunks` runs of `lanes` neighbours along `lane_axis`.
struct Tile {
  int64_t chunks = 1;
  int64_t lanes = 1;
  /// Statements that give, for `chunk`, the coordinates of its first lane and whether it is `valid`. One that
  /// is not valid must still have coordinates in range: it is computed, which avoids branches, and dropped.
  std::string locate;
  /// Statements to run while the loads are on their way.
  std::string after_loads = {};
};

/// Turns a kernel's instructions into statements. Instruction `i` becomes the variable `v<i>`, and the
/// coordinate along axis `k` is expected in `c<k>`.
class InstructionWriter {
 public:
  /// `kernels` share their instructions and strides. `varying` gives the expression for an origin that
  /// differs between them.
  InstructionWriter(KernelWriter& out, std::span<const Kernel> kernels, const StepContext& context,
                    const std::function<std::string(const std::vector<Word>&)>& varying = {});

  /// Runs instructions once. Stores happen where `condition` holds.
  void write_once(const std::vector<int>& instructions, std::string_view condition);
  /// Runs instructions on every element of a tile, with all loads ahead of their first use. A reduction
  /// accumulates in `v<i>`, where `locate` says that the chunk `is_inside` its row.
  void write_tile(const std::vector<int>& instructions, const Tile& tile);
  /// Makes a value outlast the `write_tile` that computes it, in registers.
  void keep(int instruction, const Tile& tile);
  /// Starts those of the loads that are `settled`, or the others, for a later `write_tile`.
  void load_ahead(const std::vector<int>& instructions, const Tile& tile, bool settled);
  /// For a kernel that every block runs: `buffer` is the block's own `array`, and only the first block stores
  /// anything else.
  void localize(int buffer, const std::string& array);

 private:
  std::string origin(const Instruction& instruction,
                     const std::function<std::string(const std::vector<Word>&)>& varying);
  std::string constant(int instruction);
  /// The distance from an access's origin: to the tile's first lane, or with `in_lane` to the current one.
  std::string distance(const Instruction& instruction, bool in_lane) const;
  std::string computation(int instruction) const;
  std::string store_condition(const Instruction& instruction, std::string_view condition) const;
  bool moves_vectors(const Instruction& instruction, const Tile& tile) const;
  void write_instruction(int instruction, std::string_view condition, bool in_lane);
  void write_loads(const std::vector<int>& instructions, const Tile& tile);
  /// The 16-bit arithmetic that a `Pair` can do ahead of the rest.
  std::vector<int> in_pairs(const std::vector<int>& instructions, const Tile& tile) const;
  void write_pair(const std::vector<int>& instructions);
  void write_lane(const std::vector<int>& instructions, const std::vector<int>& paired, const Tile& tile);

  KernelWriter& out_;
  std::span<const Kernel> kernels_;
  const Kernel& kernel_;
  const StepContext& context_;
  /// By instruction: its origin, its constant or its check's arguments.
  std::vector<std::string> arguments_;
  /// By access, then by axis.
  std::vector<std::vector<std::string>> strides_;
  std::vector<int> kept_, loaded_;
  int local_buffer_ = -1;
};

}  // namespace plait::detail::cuda
