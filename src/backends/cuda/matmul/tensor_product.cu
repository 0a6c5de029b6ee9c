// A product of 16-bit factors whose depth runs along memory, with an epilogue: dense layers and convolutions.
//
// A block computes `rows` by `columns` results, with a warp for each 16 rows. The factors pass through a ring
// of `stages` tiles. Where the results are too few to fill the GPU, a cluster of `parts` blocks shares the
// depth, and each of them adds up and finishes some of the rows.
#pragma once

#include "patches.cu"
#include "staging.cu"
#include "warpgroup.cu"

/// A strided factor. The three functions map an index to a distance from `data`.
template <class T, class Batch, class Free, class Depth>
struct Lines {
  const T* data;
  Batch batch;
  Free free;
  Depth depth;

  Place line(Index which, Index i) const { return {batch(which) + free(i)}; }
  Place along(Index k) const { return {depth(k)}; }
  bool contains(int y, int) const { return y == 0; }
};
template <class T, class Batch, class Free, class Depth>
Lines(const T*, Batch, Free, Depth) -> Lines<T, Batch, Free, Depth>;

/// A thread's share of copying `count` lines: one piece of every few.
template <int count, int threads, class Factor>
class TileLoader {
  static constexpr int step = threads / 8;

 public:
  /// Lines past the end lie outside. Repeating the last one instead would crowd one place in the cache.
  TileLoader(const Factor& factor, Index batch, Index first, Index length) : factor_(factor) {
    UNROLL for (int i = 0; i < count / step; ++i) {
      const Index line = first + i * step + threadIdx.x / 8;
      lines_[i] = factor.line(batch, least(line, length - 1));
      if (line >= length) lines_[i].y = -(1 << 30);
    }
  }

  void start(SwizzledTile tile, Index first, Index end) const {
    const Index k = first + threadIdx.x % 8 * 8;
    const Place place = factor_.along(k);
    UNROLL for (int i = 0; i < count / step; ++i) {
      start_copy(tile.from(i * step).piece(threadIdx.x / 8, threadIdx.x % 8),
                 factor_.data + (lines_[i].distance + place.distance),
                 (k < end) & factor_.contains(lines_[i].y + place.y, lines_[i].x + place.x));
    }
  }

 private:
  const Factor& factor_;
  Place lines_[count / step];
};

struct ProductShape {
  Index rows, columns, depth;
  /// How much of the depth each block of a cluster takes.
  Index part_depth;
  Divisor row_tiles, column_tiles;
};

/// `Plan` gives the type `T`, the constants above, whether to use `warpgroups`, whether the depth is so long
/// that it `refills` stages, and whether `b_is_settled`: no kernel writes it.
template <class Plan, class A, class B>
class TensorProduct {
  using T = typename Plan::T;
  using Sums = Choose<Plan::warpgroups, WarpgroupSums<T, Plan::columns>, WarpSums<T, Plan::columns>>;
  static constexpr int threads = 2 * Plan::rows;
  static constexpr int stage_lines = Plan::rows + Plan::columns;
  static constexpr int own_rows = Plan::rows / Plan::parts;
  /// Of the results in shared memory. The padding keeps rows out of each other's banks.
  static constexpr int pitch = Plan::columns + 8;
  static constexpr int ahead = Plan::stages - Plan::refills;

 public:
  /// A thread finishes 8 neighbouring columns of `chunks` rows, which are `row_step` apart.
  static constexpr int row_step = threads / (Plan::columns / 8);
  static constexpr int chunks = (own_rows + row_step - 1) / row_step;

  /// Starts the first copies, and awaits the kernels before this one.
  TensorProduct(const A& a, const B& b, const ProductShape& shape)
      : shape_(shape),
        batch_(blockIdx.x / Plan::parts),
        first_column_(shape.column_tiles.split(batch_) * Plan::columns),
        first_row_(shape.row_tiles.split(batch_) * Plan::rows),
        first_(part() * shape.part_depth),
        end_(least(first_ + shape.part_depth, shape.depth)),
        a_(a, batch_, first_row_, shape.rows),
        b_(b, batch_, first_column_, shape.columns) {
    if constexpr (Plan::parts > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    if constexpr (Plan::b_is_settled) {
      UNROLL for (int stage = 0; stage < ahead; ++stage) fetch<false, true>(stage, depth_at(stage));
    }
    await_earlier_kernels();
    UNROLL for (int stage = 0; stage < ahead; ++stage) {
      fetch<true, !Plan::b_is_settled>(stage, depth_at(stage));
      close_copies();
    }
  }

  /// Where this thread's results are. They may lie outside the product.
  Index batch() const { return batch_; }
  Index row(int chunk) const { return first_row_ + part() * own_rows + own_row(chunk); }
  Index column() const { return first_column_ + own_column(); }
  bool has(int chunk) const {
    return (own_rows % row_step == 0 || own_row(chunk) < own_rows) && row(chunk) < shape_.rows &&
           column() < shape_.columns;
  }

  void multiply(Pack<T, 8> (&results)[chunks]) const {
    Sums own;
    int stage = 0;
#pragma unroll 1
    for (Index k = first_; k < end_; k += SwizzledTile::depth) {
      await_copies<ahead - 1>();
      Sums::publish();
      __syncthreads();
      own.start(tile(stage), tile(stage).from(Plan::rows));
      // Every warp is done with the stage before this one.
      if constexpr (Plan::refills)
        fetch<true, true>(stage == 0 ? Plan::stages - 1 : stage - 1, k + ahead * SwizzledTile::depth);
      close_copies();
      own.finish();
      stage = stage == Plan::stages - 1 ? 0 : stage + 1;
    }
    if constexpr (Plan::parts == 1) {
      rearrange(own, results);
    } else {
      add_parts(own, results);
    }
  }

 private:
  static int part() { return blockIdx.x % Plan::parts; }
  static int own_row(int chunk) { return chunk * row_step + threadIdx.x / (Plan::columns / 8); }
  static int own_column() { return threadIdx.x % (Plan::columns / 8) * 8; }
  /// Where the tensor cores leave a thread's sums, in the first 8 columns.
  static int sum_row(int half) {
    return threadIdx.x / warp_size * 16 + threadIdx.x % warp_size / 4 + 8 * half;
  }
  static int sum_column() { return threadIdx.x % 4 * 2; }

  static u8* memory() {
    extern __shared__ __align__(1024) u8 aligned_memory[];
    return aligned_memory;
  }
  static SwizzledTile tile(int stage) {
    return SwizzledTile{shared_address(memory())}.from(stage * stage_lines);
  }
  Index depth_at(int stage) const { return first_ + stage * SwizzledTile::depth; }

  template <bool of_a, bool of_b>
  void fetch(int stage, Index k) const {
    if (k >= end_) return;
    if constexpr (of_a) a_.start(tile(stage), k, end_);
    if constexpr (of_b) b_.start(tile(stage).from(Plan::rows), k, end_);
  }

  /// Passes the sums through the memory of the stages, so that the epilogue moves whole vectors.
  static void rearrange(const Sums& own, Pack<T, 8> (&results)[chunks]) {
    T* const shared = reinterpret_cast<T*>(memory());
    __syncthreads();
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int i = 0; i < Plan::columns / 8; ++i) {
        *reinterpret_cast<u32*>(shared + sum_row(half) * pitch + 8 * i + sum_column()) =
            round_pair<T>(own.sums[i][2 * half], own.sums[i][2 * half + 1]);
      }
    }
    __syncthreads();
    UNROLL for (int chunk = 0; chunk < chunks; ++chunk) results[chunk] =
        load<8>(shared + own_row(chunk) * pitch + own_column());
  }

  /// Sends each sum to the block that owns its row, into memory beyond the stages.
  static void add_parts(const Sums& own, Pack<T, 8> (&results)[chunks]) {
    const f32* const shared =
        reinterpret_cast<f32*>(memory() + Plan::stages * stage_lines * SwizzledTile::line_bytes);
    asm volatile("barrier.cluster.wait;" ::: "memory");  // Until every block has started.
    UNROLL for (int half = 0; half < 2; ++half) {
      const f32* const place = shared + (part() * own_rows + sum_row(half) % own_rows) * pitch + sum_column();
      const u32 address = in_block(shared_address(place), sum_row(half) / own_rows);
      UNROLL for (int i = 0; i < Plan::columns / 8; ++i) {
        asm volatile("st.shared::cluster.v2.f32 [%0], {%1,%2};" ::"r"(address + 32 * i),
                     "f"(own.sums[i][2 * half]), "f"(own.sums[i][2 * half + 1])
                     : "memory");
      }
    }
    meet_cluster();
    UNROLL for (int chunk = 0; chunk < chunks; ++chunk) {
      f32 sums[8] = {};
      UNROLL for (int other = 0; other < Plan::parts; ++other) {
        const auto terms =
            load<8>(shared + (other * own_rows + own_row(chunk) % own_rows) * pitch + own_column());
        UNROLL for (int i = 0; i < 8; ++i) sums[i] += terms.lanes[i];
      }
      UNROLL for (int i = 0; i < 8; ++i) results[chunk].lanes[i] = convert<T>(sums[i]);
    }
  }

  const ProductShape& shape_;
  Index batch_, first_column_, first_row_, first_, end_;
  TileLoader<Plan::rows, threads, A> a_;
  TileLoader<Plan::columns, threads, B> b_;
};
