// A large 16-bit product with an epilogue, on Hopper. A block keeps its processor and works through many
// tiles of 128 rows. One thread copies their factors into a ring of `stages`. Two warpgroups take turns at
// the tiles, so that one multiplies while the other runs its epilogue.
//
// The blocks of a `cluster` have neighbouring columns, and each copies a share of the rows for all.
#pragma once

#include "tile_copies.cu"

struct LargeShape {
  int steps, row_tiles, cluster_columns;
};

/// `Plan` gives the type `T`, the constants above, a tile's `columns`, the instruction `add_product` for that
/// many, the `chunks` of 8 results that a thread finishes at a time, and whether `b_is_settled`: no kernel
/// writes it.
template <class Plan>
class LargeProduct {
  using T = typename Plan::T;
  static constexpr int rows = 128, stage_lines = rows + Plan::columns, group_warps = 4;
  /// A warp's results reach the epilogue through shared memory, in slabs of its 32 rows by 64 columns.
  static constexpr int slab_lines = 32, slab_columns = SwizzledTile::depth;
  using Sums = f32[Plan::columns / 8][4];

 public:
  LargeProduct(const TileMap& a, const TileMap& b, const LargeShape& shape) : a_(a), b_(b), shape_(shape) {}

  /// How far a chunk's row is from that of the first.
  static int row_of(int chunk) { return chunk / 4 * 64 + chunk % 4 * 4; }

  /// `epilogue(row, column, products)` takes chunks, which may lie outside the product.
  template <class Epilogue>
  void run(const Epilogue& epilogue) const {
    if (threadIdx.x < Plan::stages) {
      filled(threadIdx.x).prepare(1);
      emptied(threadIdx.x).prepare(group_warps * Plan::cluster);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    meet_cluster();
    const int group = first_warpgroup_row() / 64;
    if (group == 2) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (threadIdx.x % 128 == 0) copy_factors();
      __syncwarp();
      meet_cluster();
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      await_earlier_kernels();
      for (int turn = group; has(turn); turn += 2) {
        Sums upper = {}, lower = {};
        multiply(turn, upper, lower);
        finish(corner(turn), upper, lower, epilogue);
      }
      meet_cluster();  // No block may end while another can still signal to it.
    }
  }

 private:
  struct Corner {
    int row, column;
  };
  struct Slot {
    int stage, round;

    void advance() {
      if (++stage == Plan::stages) stage = 0, ++round;
    }
  };

  static int lane() { return threadIdx.x % warp_size; }
  static int warp() { return threadIdx.x / warp_size; }
  static int rank() { return blockIdx.x % Plan::cluster; }
  static SwizzledTile tile(int stage) {
    extern __shared__ __align__(1024) u8 aligned_memory[];
    return SwizzledTile{shared_address(aligned_memory)}.from(stage * stage_lines);
  }
  static SwizzledTile slab(int warp) { return tile(Plan::stages).from(warp * slab_lines); }
  static Barrier filled(int stage) { return {slab(2 * group_warps).address + 16 * stage}; }
  static Barrier emptied(int stage) { return {filled(stage).address + 8}; }

  static int number(int turn) { return (turn * gridDim.x + blockIdx.x) / Plan::cluster; }
  bool has(int turn) const { return number(turn) < shape_.row_tiles * shape_.cluster_columns; }
  /// Tiles go down a band before they go across, so that those in work share both factors.
  Corner corner(int turn) const {
    constexpr int band = 8;
    const int top = number(turn) / (band * shape_.cluster_columns) * band;
    const int place = number(turn) - top * shape_.cluster_columns,
              height = least(band, shape_.row_tiles - top);
    return {(top + place % height) * rows, (place / height * Plan::cluster + rank()) * Plan::columns};
  }

  void copy_factors() const {
    const auto copy_columns = [&](Corner at, int step, int stage) {
      filled(stage).announce(stage_lines * SwizzledTile::line_bytes);
      b_.start_copy<1>(tile(stage).from(rows), at.column, step * SwizzledTile::depth, filled(stage));
    };
    int ahead = Plan::b_is_settled ? least(Plan::stages, shape_.steps) : 0;
    for (int step = 0; step < ahead; ++step) copy_columns(corner(0), step, step);
    await_earlier_kernels();
    const int share = rank() * (rows / Plan::cluster);
    Slot slot = {};
    for (int turn = 0; has(turn); ++turn, ahead = 0) {
      const Corner at = corner(turn);
      for (int step = 0; step < shape_.steps; ++step, slot.advance()) {
        emptied(slot.stage).await(slot.round - 1);
        if (step >= ahead) copy_columns(at, step, slot.stage);
        a_.start_copy<Plan::cluster>(tile(slot.stage).from(share), at.row + share, step * SwizzledTile::depth,
                                     filled(slot.stage));
      }
    }
  }

  void multiply(int turn, Sums& upper, Sums& lower) const {
    const auto release = [](int stage) {
      if (lane() < Plan::cluster) emptied(stage).arrive_in(lane());
    };
    Slot slot = {turn * shape_.steps % Plan::stages, turn * shape_.steps / Plan::stages};
    if (turn > 0) asm volatile("bar.sync %0, 256;" ::"r"(1 + turn % 2) : "memory");
    int last = 0;
    pin(upper), pin(lower);
#pragma unroll 1
    for (int step = 0; step < shape_.steps; ++step, slot.advance()) {
      filled(slot.stage).await(slot.round);
      const SwizzledTile a = tile(slot.stage), b = a.from(rows);
      open_products();
      UNROLL for (int k = 0; k < SwizzledTile::depth; k += 16) {
        Plan::add_product(upper, a.descriptor(k), b.descriptor(k));
        Plan::add_product(lower, a.from(64).descriptor(k), b.descriptor(k));
      }
      close_products();
      await_products<1>();
      if (step > 0) release(last);
      last = slot.stage;
    }
    if (has(turn + 1)) asm volatile("bar.arrive %0, 256;" ::"r"(2 - turn % 2) : "memory");
    await_products<0>(upper, lower);
    release(last);
  }

  template <class Epilogue>
  static void finish(Corner at, const Sums& upper, const Sums& lower, const Epilogue& epilogue) {
    u32 pairs[Plan::columns / 8][4];
    UNROLL for (int i = 0; i < Plan::columns / 2; ++i) {
      const f32* const sums = (i % 4 < 2 ? upper : lower)[i / 4] + i % 2 * 2;
      pairs[i / 4][i % 4] = round_pair<T>(sums[0], sums[1]);
    }
    const SwizzledTile own = slab(warp());
#pragma unroll 1
    for (int column = 0; column < Plan::columns; column += slab_columns) {
      UNROLL for (int i = 0; i < Plan::columns / 8; ++i) {
        if (i / 8 * slab_columns == column) store_quarters(own.piece(lane(), i % 8), pairs[i]);
      }
      __syncwarp();
#pragma unroll 1
      for (int first = 0; first < 8 && column + lane() % 8 * 8 < Plan::columns; first += Plan::chunks) {
        Pack<T, 8> products[Plan::chunks];
        UNROLL for (int chunk = 0; chunk < Plan::chunks; ++chunk) products[chunk] = load<8>(static_cast<T*>(
            __cvta_shared_to_generic(own.piece(4 * (first + chunk) + lane() / 8, lane() % 8))));
        epilogue(at.row + warp() % group_warps * 16 + lane() / 8 + row_of(first),
                 at.column + column + lane() % 8 * 8, products);
      }
      __syncwarp();
    }
  }

  /// The reverse of `load_quarters`.
  static void store_quarters(u32 line, const u32 (&words)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(line), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }

  const TileMap &a_, &b_;
  LargeShape shape_;
};
