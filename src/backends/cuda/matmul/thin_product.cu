// A few 16-bit rows times large weights, where reading the weights is what takes the time. Their copies into
// shared memory start while earlier kernels still run, so that the memory stays busy from product to product.
//
// A block has `across` by `deep` warps. Each makes `column_tiles` times 16 columns of `row_tiles` times 8
// rows, and those of one column take turns at the depth, a span at a time. So do the `parts` blocks of a
// cluster.
#pragma once

#include "thin_weights.cu"

struct ThinShape {
  Index steps;
  /// Each cluster has so many, and the first few one more.
  Index strips, extra_strips;
};

/// `Plan` gives the constants above, the `stages` of the ring, and whether the depth is so long that it
/// `refills` them.
template <class Plan, class Rows, class Weights>
class ThinProduct {
  using Format = Levels<Plan>;
  static constexpr int threads = Plan::across * Plan::deep * warp_size;
  static constexpr int lines = Weights::width, columns = Plan::across * lines;
  static constexpr int warp_bytes = Weights::bytes;
  static constexpr int weight_bytes = Plan::across * Plan::deep * warp_bytes;
  static constexpr int rows = 8 * Plan::row_tiles;
  /// The padding keeps rows out of each other's banks.
  static constexpr int row_vectors = Plan::deep * Format::span_depth / 8, row_bytes = 16 * (row_vectors + 1);
  static constexpr int stage_bytes = weight_bytes + rows * row_bytes;
  using Sums = f32[Plan::column_tiles][Plan::row_tiles][4];
  using Totals = f32[rows][columns + 4];

 public:
  ThinProduct(const Rows& x, const Weights& weights, const ThinShape& shape)
      : x_(x),
        weights_(weights),
        shape_(shape),
        share_(weights.share_of(first_strip() + warp() / Plan::deep)) {}

  /// Starts to fill the ring with weights.
  void start() const {
    UNROLL for (int stage = 0; stage < Plan::stages; ++stage) fetch_weights(stage, stage);
  }

  /// `epilogue(row, column, is_inside, sum)` gives a result, and `follow(row, column, is_inside, result,
  /// partner)` takes it further.
  template <class Epilogue, class Follow>
  void run(const Epilogue& epilogue, const Follow& follow) const {
    UNROLL for (int stage = 0; stage < Plan::stages; ++stage) {
      fetch_rows(stage, stage);
      close_copies();
    }
    // A thread finishes one pair of columns, in some of the block's share of the rows.
    constexpr int pairs = columns / 2, own_rows = rows / Plan::parts;
    const int place = threadIdx.x % pairs / 8 * 16 + threadIdx.x % pairs % 8;
    const Index first = weights_.column(first_strip(), place),
                second = first + Index(weights_.pair_distance.length);
    multiply();
    if (!has_strip(place / lines) || first >= weights_.lines.count || threadIdx.x >= threads / pairs * pairs)
      return;
    constexpr int step = threads / pairs, turns = (own_rows + step - 1) / step;
    const bool has_second = second < weights_.lines.count;
    // Without branches, the rows' latencies overlap.
#pragma unroll(least(turns, 4))
    for (int turn = 0; turn < turns; ++turn) {
      const int own = turn * step + threadIdx.x / pairs;
      const bool has_row = own < own_rows && part() * own_rows + own < x_.count;
      const Index row = has_row ? part() * own_rows + own : 0;
      const auto result = epilogue(row, first, has_row, total(own % own_rows, place));
      const auto partner =
          epilogue(row, has_second ? second : first, has_row && has_second, total(own % own_rows, place + 8));
      follow(row, first, has_row, result, partner);
      follow(row, second, has_row && has_second, partner, result);
    }
  }

 private:
  static int lane() { return threadIdx.x % warp_size; }
  static int warp() { return threadIdx.x / warp_size; }
  static int part() { return blockIdx.x % Plan::parts; }
  static Index cluster() { return blockIdx.x / Plan::parts; }
  static u8* memory() {
    extern __shared__ __align__(1024) u8 aligned_memory[];
    return aligned_memory;
  }
  static u8* ring() { return memory() + (Plan::parts > 1 ? sizeof(Totals) : 0); }
  /// By part, and then by this block's row.
  static Totals& received() { return *reinterpret_cast<Totals*>(memory()); }
  static u8* own_tile(int stage) { return ring() + stage * stage_bytes + warp() * warp_bytes; }

  Index first_strip() const { return cluster() * shape_.strips + least(cluster(), shape_.extra_strips); }
  Index first_span(Index step) const { return (part() * shape_.steps + step) * Plan::deep; }
  Index own_span(Index step) const { return first_span(step) + warp() % Plan::deep; }
  bool has_strip(int strip) const { return strip < shape_.strips + (cluster() < shape_.extra_strips); }
  bool has_span(Index step) const {
    return has_strip(warp() / Plan::deep) && step < shape_.steps &&
           8 * own_span(step) < weights_.lines.vectors;
  }

  void fetch_weights(int stage, Index step) const {
    if (!has_span(step)) return;
    weights_.fetch(share_, own_span(step), 0, shared_address(own_tile(stage)));
  }

  void fetch_rows(int stage, Index step) const {
    if (step >= shape_.steps) return;
    for (int i = threadIdx.x; i < rows * row_vectors; i += threads) {
      const int row = i / row_vectors;
      const Index vector = first_span(step) * (Format::span_depth / 8) + i % row_vectors;
      start_copy(shared_address(ring()) + stage * stage_bytes + weight_bytes + 16 * (i + row),
                 x_.vector(x_.first_vector(row) + vector), row < x_.count && vector < x_.vectors);
    }
  }

  /// Leaves each warp's sums in the ring's place.
  void multiply() const {
    Sums sums = {};
    if constexpr (Plan::parts > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    int stage = 0;
#pragma unroll 1
    for (Index step = 0; step < shape_.steps; ++step) {
      await_copies<Plan::stages - 1>();
      __syncthreads();
      const u32 row = shared_address(ring()) + stage * stage_bytes + weight_bytes + lane() % 8 * row_bytes;
      if (has_span(step))
        weights_.multiply(own_tile(stage),
                          row + 2 * (warp() % Plan::deep * Format::span_depth + lane() / 8 * 8), row_bytes,
                          sums);
      if constexpr (Plan::refills) {
        __syncthreads();
        fetch_weights(stage, step + Plan::stages);
        fetch_rows(stage, step + Plan::stages);
      }
      close_copies();
      stage = stage == Plan::stages - 1 ? 0 : stage + 1;
    }
    __syncthreads();
    Totals& totals = reinterpret_cast<Totals*>(ring())[warp() % Plan::deep];
    UNROLL for (int c = 0; c < Plan::column_tiles; ++c) {
      UNROLL for (int i = 0; i < 4 * Plan::row_tiles; ++i) {
        const int row = i / 4 * 8 + lane() % 4 * 2 + i % 2;
        totals[row][warp() / Plan::deep * lines + 16 * c + i / 2 % 2 * 8 + lane() / 4] =
            sums[c][i / 4][i % 4];
      }
    }
    __syncthreads();
    if constexpr (Plan::parts > 1) share_out();
  }

  /// Sends the block's sums for each row to the block that finishes it.
  static void share_out() {
    constexpr int own_rows = rows / Plan::parts;
    asm volatile("barrier.cluster.wait;" ::: "memory");  // Until every block has started.
    for (int i = 4 * threadIdx.x; i < rows * columns; i += 4 * threads) {
      const int row = i / columns, place = i % columns;
      Pack<f32, 4> sums = {};
      UNROLL for (int d = 0; d < Plan::deep; ++d) {
        const Pack<f32, 4> terms = load<4>(&reinterpret_cast<Totals*>(ring())[d][row][place]);
        UNROLL for (int j = 0; j < 4; ++j) sums.lanes[j] += terms.lanes[j];
      }
      store(in_block(&received()[part() * own_rows + row % own_rows][place], row / own_rows), sums);
    }
    meet_cluster();
  }

  static f32 total(int row, int place) {
    f32 sum = 0;
    UNROLL for (int i = 0; i < (Plan::parts > 1 ? Plan::parts : Plan::deep); ++i) sum +=
        Plan::parts > 1 ? received()[i * (rows / Plan::parts) + row][place]
                        : reinterpret_cast<Totals*>(ring())[i][row][place];
    return sum;
  }

  const Rows& x_;
  const Weights& weights_;
  const ThinShape& shape_;
  const typename Weights::Share share_;
};
