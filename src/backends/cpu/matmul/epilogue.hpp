#pragma once

#include "backends/cpu/fused/tile_program.hpp"
#include "backends/cpu/matmul/gemm.hpp"
#include "backends/shared/epilogue.hpp"

namespace plait::detail::cpu {

/// What a contraction does with its sums, over a space of `[batch, rows, columns]`.
class Epilogue {
 public:
  using Index = std::array<int64_t, 3>;

  /// Sums come in tiles of at most `largest`, whose rows are `stride` apart. A caller that
  /// `fuses_in_registers` hands `Run::in_registers` to the matrix kernel.
  Epilogue(const Kernel& kernel, TileShape largest, int64_t stride, bool fuses_in_registers = false);

  /// Whether the sums may as well be made in the result itself, at `result`.
  bool only_stores() const { return !program_; }
  float* result(const Frame& frame, const Index& index) const;
  int64_t result_stride() const { return result_access().strides[1]; }
  /// For each thread.
  std::size_t scratch_bytes() const { return program_ ? program_->scratch_bytes() : 0; }

  /// One thread's use of it.
  class Run {
   public:
    Run(const Epilogue& epilogue, const Frame& frame, std::byte* scratch);

    /// Moves to the tile that starts at `index`. Gives what is worth fetching meanwhile, such as a residual.
    std::span<const MatrixView> aim(const Index& index);
    /// For that tile. Null if there is none.
    const RegisterEpilogue* in_registers() const { return epilogue_.layer_ ? &in_registers_ : nullptr; }
    void finish(float* sums, TileShape shape);
    /// Both at once, for sums that were not made in the result even if it only stores them.
    void finish_copy(const Index& index, float* sums, TileShape shape);

   private:
    const Epilogue& epilogue_;
    const Frame& frame_;
    Slots slots_;
    std::array<MatrixView, most_upcoming> upcoming_;
    RegisterEpilogue in_registers_;
  };

 private:
  const KernelAccess& result_access() const { return kernel_.accesses[kernel_.instructions.back().access]; }

  const Kernel& kernel_;
  int64_t stride_;
  std::optional<LayerEpilogue> layer_;
  std::shared_ptr<const TileProgram> program_;
  std::vector<int> fetched_;
};

}  // namespace plait::detail::cpu
