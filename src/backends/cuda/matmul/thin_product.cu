// A few 16-bit rows times large weights, where reading the weights is what takes the time. Their copies into
// shared memory start while earlier kernels still run, so that the memory stays busy from product to product.
//
// A block has `across` by `deep` warps. Each makes `column_tiles` times 16 columns of `row_tiles` times 8
// rows, and those of one column take turns at the depth, a span at a time. So do the `parts` blocks of a
// cluster. A tile is 8 columns and their partners, which is how the epilogue gets both.
#pragma once

#include "levels.cu"
#include "warpgroup.cu"

/// Lines along the depth. `start` maps one's number to its distance from `data`, in 16-bit elements.
template <class Start>
struct ThinLines {
  const void* data;
  Start start;
  Index count, vectors;

  Index first_vector(Index line) const { return start(least(line, count - 1)) / 8; }
  const uint4* vector(Index at) const { return static_cast<const uint4*>(data) + at; }
};
template <class Start>
ThinLines(const void*, Start, Index, Index) -> ThinLines<Start>;

struct ThinShape {
  /// By span, and then by column.
  const u8* parameters;
  f32 common_zero;
  Index steps;
  Divisor pair_distance;
  /// The columns of a warp are a strip. Each cluster has so many, and the first few one more.
  Index strips, extra_strips;
};

/// `Plan` is a format of `levels.cu`, where plain weights have 16 bits. It also gives the constants above,
/// the `rows` that shared memory holds, the `stages` of the ring, whether the depth is so long that it
/// `refills` them, and the `made_length` of a row that the block makes for itself, or 0.
template <class Plan, class Rows, class Weights>
class ThinProduct {
  using T = typename Plan::T;
  using Format = Levels<Plan>;
  static constexpr int threads = Plan::across * Plan::deep * warp_size;
  static constexpr int lines = 16 * Plan::column_tiles, columns = Plan::across * lines;
  static constexpr int warp_bytes = lines * (span_bytes + Format::parameter_bytes);
  static constexpr int weight_bytes = Plan::across * Plan::deep * warp_bytes;
  static constexpr bool makes_row = Plan::made_length > 0;
  /// The padding keeps rows out of each other's banks.
  static constexpr int row_vectors = Plan::deep * Format::span_depth / 8, row_bytes = 16 * (row_vectors + 1);
  static constexpr int stage_bytes = weight_bytes + (makes_row ? 0 : Plan::rows * row_bytes);
  using Sums = f32[Plan::column_tiles][Plan::row_tiles][4];
  using Totals = f32[Plan::rows][columns + 4];

 public:
  ThinProduct(const Rows& x, const Weights& weights, const ThinShape& shape)
      : x_(x), weights_(weights), shape_(shape) {
    UNROLL for (int i = 0; i < lines / 4; ++i) starts_[i] =
        weights.first_vector(warp_column(4 * i + lane() / 8));
  }

  static T* made_row() {
    extern __shared__ __align__(1024) u8 aligned_memory[];
    return reinterpret_cast<T*>(aligned_memory);
  }

  /// Starts to fill the ring with weights.
  void start() const {
    UNROLL for (int stage = 0; stage < Plan::stages; ++stage) {
      fetch_weights(stage, stage);
      if constexpr (makes_row) close_copies();
    }
    for (int k = 8 * x_.vectors + threadIdx.x; k < Plan::made_length; k += threads) made_row()[k] = {};
  }

  /// `epilogue(row, column, sum)` gives a result, and `follow(row, column, result, partner)` takes it
  /// further.
  template <class Epilogue, class Follow>
  void run(const Epilogue& epilogue, const Follow& follow) const {
    UNROLL for (int stage = 0; stage < Plan::stages && !makes_row; ++stage) {
      fetch_rows(stage, stage);
      close_copies();
    }
    // A thread finishes one pair of columns, in some of the block's share of the rows. One row leaves threads
    // to spare, so two then take a pair, and each follows one side.
    constexpr int pairs = columns / 2, own_rows = Plan::rows / Plan::parts, sides = Plan::rows == 1 ? 2 : 1;
    const int place = threadIdx.x % pairs / 8 * 16 + threadIdx.x % pairs % 8;
    const Index first = column(place), second = first + Index(shape_.pair_distance.length);
    multiply();
    if (!has_strip(place / lines) || first >= weights_.count || threadIdx.x >= threads / pairs * pairs)
      return;
#pragma unroll 1
    for (int turn = threadIdx.x / pairs; turn < sides * own_rows; turn += threads / pairs) {
      const int own = turn / sides;
      const Index row = part() * own_rows + own;
      if (row >= x_.count) break;
      const f32 sums[] = {total(own, place), total(own, place + 8)};
      const bool has_second = second < weights_.count, swaps = turn % sides == 1;
      const auto result = epilogue(row, first, sums[0]);
      const auto partner = has_second ? epilogue(row, second, sums[1]) : result;
      if (!swaps || has_second)
        follow(row, swaps ? second : first, swaps ? partner : result, swaps ? result : partner);
      if (sides == 1 && has_second) follow(row, second, partner, result);
    }
  }

 private:
  static int lane() { return threadIdx.x % warp_size; }
  static int warp() { return threadIdx.x / warp_size; }
  static int part() { return blockIdx.x % Plan::parts; }
  static Index cluster() { return blockIdx.x / Plan::parts; }
  static u8* ring() {
    return reinterpret_cast<u8*>(made_row() + Plan::made_length) + (Plan::parts > 1 ? sizeof(Totals) : 0);
  }
  /// By part, and then by this block's row.
  static Totals& received() { return *reinterpret_cast<Totals*>(made_row()); }
  static u8* own_tile(int stage) { return ring() + stage * stage_bytes + warp() * warp_bytes; }
  static void meet() { makes_row ? __syncwarp() : __syncthreads(); }

  Index column(int place) const {
    const Index strip = cluster() * shape_.strips + least(cluster(), shape_.extra_strips);
    Index run = (strip * lines + place) / 16 * 8 + place % 8;
    const Index in_run = shape_.pair_distance.split(run);
    return (2 * run + place / 8 % 2) * Index(shape_.pair_distance.length) + in_run;
  }
  Index warp_column(int line) const { return column(warp() / Plan::deep * lines + line); }
  Index first_span(Index step) const { return (part() * shape_.steps + step) * Plan::deep; }
  Index own_span(Index step) const { return first_span(step) + warp() % Plan::deep; }
  bool has_strip(int strip) const { return strip < shape_.strips + (cluster() < shape_.extra_strips); }
  bool has_span(Index step) const {
    return has_strip(warp() / Plan::deep) && step < shape_.steps && 8 * own_span(step) < weights_.vectors;
  }

  void fetch_weights(int stage, Index step) const {
    if (!has_span(step)) return;
    const SwizzledTile tile = {shared_address(own_tile(stage))};
    const Index vector = 8 * own_span(step) + lane() % 8;
    UNROLL for (int i = 0; i < lines / 4; ++i)
        start_stream(tile.piece(4 * i + lane() / 8, lane() % 8), weights_.vector(starts_[i] + vector),
                     vector < weights_.vectors);
    if constexpr (Format::count > 0) {
      constexpr int size = least(Format::parameter_bytes, 16), pieces = Format::parameter_bytes / size;
      for (int i = lane(); i < lines * pieces; i += warp_size) {
        const Index record =
            own_span(step) * weights_.count + least(warp_column(i / pieces), weights_.count - 1);
        start_stream<size>(tile.from(lines).address + i * size,
                           shape_.parameters + (record * pieces + i % pieces) * size);
      }
    }
  }

  void fetch_rows(int stage, Index step) const {
    if (makes_row || step >= shape_.steps) return;
    for (int i = threadIdx.x; i < Plan::rows * row_vectors; i += threads) {
      const int row = i / row_vectors;
      const Index vector = first_span(step) * (Format::span_depth / 8) + i % row_vectors;
      start_copy(shared_address(ring()) + stage * stage_bytes + weight_bytes + 16 * (i + row),
                 x_.vector(x_.first_vector(row) + vector), row < x_.count && vector < x_.vectors);
    }
  }

  /// `row` is where this lane's line of the first 8 rows starts.
  void multiply_span(const u8* memory, u32 row, Sums& sums) const {
    const SwizzledTile tile = {shared_address(memory)};
    typename Format::Parameters parameters[Plan::column_tiles][2];
    UNROLL for (int i = 0; i < 2 * Plan::column_tiles && Format::count > 0; ++i) {
      const u8* const own = memory + lines * span_bytes + (8 * i + lane() / 4) * Format::parameter_bytes;
      parameters[i / 2][i % 2] =
          load<greatest(Format::count, 1)>(reinterpret_cast<const typename Plan::Parameter*>(own));
    }
    u32 words[Plan::column_tiles][4];
    UNROLL for (int k = 0; k < Format::span_depth; k += 32) {
      // For each 16 of the depth.
      u32 factors[Plan::column_tiles][2][4];
      UNROLL for (int i = 0; i < 2 * Plan::column_tiles; ++i) {
        const int c = i / 2, half = i % 2, piece = (k + 16 * half) * Plan::bits / 128;
        if ((k + 16 * half) * Plan::bits % 256 == 0)
          load_quarters<false>(tile.from(16 * c).piece(lane() % 16, piece + lane() / 16), words[c]);
        UNROLL for (int j = 0; j < 4; ++j) {
          if constexpr (Plan::bits == 16) {
            factors[c][half][j] = words[c][j];
          } else {
            f32 zero = shape_.common_zero;
            if constexpr (Plan::has_zeros)
              zero = widen(parameters[c][j % 2].lanes[Plan::groups + Format::group_at(k + 16 * half)]);
            factors[c][half][j] =
                Format::pair(words[c][piece % 2 * 2 + j % 2], (Plan::bits == 4 ? 2 * half : 0) + j / 2, zero);
          }
        }
      }
      UNROLL for (int r = 0; r < Plan::row_tiles; ++r) {
        u32 inputs[4];
        load_quarters<false>(row + 8 * r * row_bytes + 2 * k, inputs);
        UNROLL for (int c = 0; c < Plan::column_tiles; ++c) {
          f32 unscaled[4] = {};
          UNROLL for (int half = 0; half < 2; ++half) {
            multiply_halves<T>(Plan::groups > 0 ? unscaled : sums[c][r], factors[c][half],
                               {inputs[2 * half], inputs[2 * half + 1]});
            if (Plan::groups == 0 || (half == 0 && 16 * Plan::groups < Format::span_depth)) continue;
            UNROLL for (int j = 0; j < 4; ++j) {
              const f32 scale = widen(parameters[c][j / 2].lanes[Format::group_at(k + 16 * half)]);
              sums[c][r][j] = fma(unscaled[j], scale, sums[c][r][j]);
              unscaled[j] = 0;
            }
          }
        }
      }
    }
  }

  /// Leaves each warp's sums in the ring's place.
  void multiply() const {
    Sums sums = {};
    if constexpr (makes_row) __syncthreads();
    if constexpr (Plan::parts > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    int stage = 0;
#pragma unroll 1
    for (Index step = 0; step < shape_.steps; ++step) {
      await_copies<Plan::stages - 1>();
      meet();
      const u32 rows = makes_row ? shared_address(made_row() + first_span(step) * Format::span_depth)
                                 : shared_address(ring()) + stage * stage_bytes + weight_bytes +
                                       lane() % 8 % Plan::rows * row_bytes;
      if (has_span(step))
        multiply_span(own_tile(stage), rows + 2 * (warp() % Plan::deep * Format::span_depth + lane() / 8 * 8),
                      sums);
      if constexpr (Plan::refills) {
        meet();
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
        if (row < Plan::rows)
          totals[row][warp() / Plan::deep * lines + 16 * c + i / 2 % 2 * 8 + lane() / 4] =
              sums[c][i / 4][i % 4];
      }
    }
    __syncthreads();
    if constexpr (Plan::parts > 1) share_out();
  }

  /// Sends the block's sums for each row to the block that finishes it.
  static void share_out() {
    constexpr int own_rows = Plan::rows / Plan::parts;
    asm volatile("barrier.cluster.wait;" ::: "memory");  // Until every block has started.
    for (int i = 4 * threadIdx.x; i < Plan::rows * columns; i += 4 * threads) {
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
        Plan::parts > 1 ? received()[i * (Plan::rows / Plan::parts) + row][place]
                        : reinterpret_cast<Totals*>(ring())[i][row][place];
    return sum;
  }

  const Rows& x_;
  const Weights& weights_;
  const ThinShape& shape_;
  Index starts_[lines / 4];
};

/// Has the grid fetch a small weight that the epilogue will read.
inline void prefetch_all(const u8* data, Index bytes) {
  const Index at = (Index(threadIdx.x) * gridDim.x + blockIdx.x) * 128;
  if (at < bytes) prefetch(data + at);
}
