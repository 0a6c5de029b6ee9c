// The weights of a product with few rows, a strip and a span at a time.
//
// A strip is the `Plan::column_tiles` times 16 columns that a warp takes. A tile is 8 columns and their
// partners, which is how the epilogue gets both.
#pragma once

#include "levels.cu"
#include "warpgroup.cu"

/// Lines along the depth. `start` maps one's number to its distance from `data`, in 16-bit elements.
template <class Start>
struct ThinLines {
  const void* data;
  Start start;
  Index count, vectors;

  Index first_vector(Index line) const { return start(least(line, count - 1)) >> 3; }
  const uint4* vector(Index at) const { return static_cast<const uint4*>(data) + at; }
};
template <class Start>
ThinLines(const void*, Start, Index, Index) -> ThinLines<Start>;

/// `Plan` is a format of `levels.cu`, where plain weights have 16 bits.
template <class Plan, class Lines>
struct ThinWeights {
  using Format = Levels<Plan>;
  static constexpr int width = 16 * Plan::column_tiles;
  /// Of a strip's span in shared memory: its lines, and then their parameters.
  static constexpr int bytes = width * (span_bytes + Format::parameter_bytes);
  static constexpr int piece_bytes = least(greatest(Format::parameter_bytes, 1), 16),
                       pieces = Format::parameter_bytes / piece_bytes,
                       piece_turns = (width * pieces + warp_size - 1) / warp_size;

  /// The scales in 32 of the depth, if it has several.
  static constexpr int halves = 16 * Plan::groups == Format::span_depth ? 2 : 1;

  Lines lines;
  /// By span, and then by column.
  const u8* parameters;
  int common_zero;
  Divisor pair_distance;

  /// What this lane copies of a strip.
  struct Share {
    Index vectors[width / 4], pieces[greatest(piece_turns, 1)];
  };

  static int lane() { return threadIdx.x % warp_size; }

  /// Loads two pieces, from an even one on, of each of a tile's lines.
  static void load_pieces(u32 tile, int first, u32 (&words)[4]) {
    load_quarters<false>(tile + (SwizzledTile{}.piece(lane() % 16, lane() / 16) ^ 16 * first), words);
  }

  Index column(Index strip, u32 place) const {
    Index run = (strip * Plan::column_tiles + place / 16) * 8 + place % 8;
    const Index in_run = pair_distance.split(run);
    return (2 * run + Index(place / 8 % 2)) * Index(pair_distance.length) + in_run;
  }

  Share share_of(Index strip) const {
    Share share;
    UNROLL for (int i = 0; i < width / 4; ++i) share.vectors[i] =
        lines.first_vector(column(strip, 4 * i | lane() / 8)) + lane() % 8;
    if constexpr (pieces > 0) {
      UNROLL for (int turn = 0; turn < piece_turns; ++turn) {
        const int i = turn * warp_size + lane();
        share.pieces[turn] = least(column(strip, i / pieces), lines.count - 1) * pieces + i % pieces;
      }
    }
    return share;
  }

  /// Of the span that is `later` than `first`. A constant there costs no instruction.
  void fetch(const Share& share, Index first, int later, u32 address) const {
    const Index span = first + later;
    const SwizzledTile tile = {address};
    UNROLL for (int i = 0; i < width / 4; ++i) start_stream(
        tile.piece(4 * i + lane() / 8, lane() % 8), lines.vector(share.vectors[i] + 8 * first) + 8 * later,
        Plan::has_whole_spans || 8 * span + lane() % 8 < lines.vectors);
    if constexpr (pieces > 0) {
      UNROLL for (int turn = 0; turn < piece_turns; ++turn) {
        if (const int i = turn * warp_size + lane(); i < width * pieces)
          start_stream<piece_bytes>(
              tile.from(width).address + i * piece_bytes,
              parameters + (span * lines.count * pieces + share.pieces[turn]) * piece_bytes);
      }
    }
  }

  /// Turns a tile's span into the left factors of `tensor_cores.cu`, 32 of the depth at a time.
  struct Decoder {
    u32 tile;
    f32 common_zero;
    typename Format::Parameters parameters[2];
    u32 words[4], factors[2][4];

    void advance_to(int k) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int at = k + 16 * half, piece = at * Plan::bits / 128;
        if (at * Plan::bits % 256 == 0) load_pieces(tile, piece, words);
        UNROLL for (int j = 0; j < 4; ++j) {
          if constexpr (Plan::bits == 16) {
            factors[half][j] = words[j];
          } else {
            f32 zero = common_zero;
            if constexpr (Plan::has_zeros)
              zero = widen(parameters[j % 2].lanes[Plan::groups + Format::group_at(at)]);
            factors[half][j] =
                Format::pair(words[piece % 2 * 2 + j % 2], (Plan::bits == 4 ? 2 * half : 0) + j / 2, zero);
          }
        }
      }
    }
  };
  Decoder decoder(const u8* memory, int tile) const {
    Decoder own = {shared_address(memory) + 16 * tile * span_bytes, f32(common_zero)};
    UNROLL for (int i = 0; i < 2 && Format::count > 0; ++i) own.parameters[i] =
        load<greatest(Format::count, 1)>(parameters_of(memory, 16 * tile + 8 * i));
    return own;
  }

  /// This lane's, among 8 columns.
  static const typename Plan::Parameter* parameters_of(const u8* memory, int first) {
    return reinterpret_cast<const typename Plan::Parameter*>(memory + width * span_bytes +
                                                             (first + lane() / 4) * Format::parameter_bytes);
  }

  /// For one row. Each 32 of its span is a column of the other factor, and each product has one column that
  /// counts. The four lanes of a line get parts of its `sums`.
  void multiply_row(const u8* memory, const typename Plan::T* row, f32 (&sums)[2]) const {
    constexpr int count = Format::span_depth / 32;
    u32 inputs[4];
    UNROLL for (int i = 0; i < 4; ++i) inputs[i] =
        reinterpret_cast<const u32*>(row)[lane() / 4 % count * 16 + 4 * i + lane() % 4];
    // By column, piece and half.
    f32 scales[2][2][halves];
    UNROLL for (int i = 0; i < 4 * halves && Plan::groups > 0; ++i) {
      const int k = 32 * ((lane() % 4 * 2 + i / halves % 2) % count) + 16 * (i % halves);
      scales[i / halves / 2][i / halves % 2][i % halves] =
          widen(parameters_of(memory, i / halves / 2 * 8)[Format::group_at(k)]);
    }
    Decoder tile = decoder(memory, 0);
    UNROLL for (int piece = 0; piece < count; ++piece) {
      tile.advance_to(32 * piece);
      f32 products[halves][4] = {};
      UNROLL for (int half = 0; half < 2; ++half) {
        multiply_halves<typename Plan::T>(products[half % halves], tile.factors[half],
                                          {inputs[2 * half], inputs[2 * half + 1]});
      }
      UNROLL for (int i = 0; i < 2 * halves; ++i) {
        const f32 product = products[i / 2][i % 2 * 2 + piece % 2];
        if (lane() % 4 == piece / 2)
          sums[i % 2] = Plan::groups > 0 ? fma(product, scales[i % 2][piece % 2][i / 2], sums[i % 2])
                                         : sums[i % 2] + product;
      }
    }
  }

  /// For several rows. `row` is where this lane's line of the first 8 starts.
  template <int row_tiles>
  void multiply(const u8* memory, u32 row, int row_bytes,
                f32 (&sums)[Plan::column_tiles][row_tiles][4]) const {
    Decoder tiles[Plan::column_tiles];
    UNROLL for (int c = 0; c < Plan::column_tiles; ++c) tiles[c] = decoder(memory, c);
    UNROLL for (int k = 0; k < Format::span_depth; k += 32) {
      UNROLL for (Decoder& tile : tiles) tile.advance_to(k);
      UNROLL for (int r = 0; r < row_tiles; ++r) {
        u32 inputs[4];
        load_quarters<false>(row + 8 * r * row_bytes + 2 * k, inputs);
        UNROLL for (int c = 0; c < Plan::column_tiles; ++c) {
          f32 unscaled[4] = {};
          UNROLL for (int half = 0; half < 2; ++half) {
            multiply_halves<typename Plan::T>(Plan::groups > 0 ? unscaled : sums[c][r],
                                              tiles[c].factors[half],
                                              {inputs[2 * half], inputs[2 * half + 1]});
            if (Plan::groups == 0 || (half == 0 && halves == 1)) continue;
            UNROLL for (int j = 0; j < 4; ++j) {
              const f32 scale = widen(tiles[c].parameters[j / 2].lanes[Format::group_at(k + 16 * half)]);
              sums[c][r][j] = fma(unscaled[j], scale, sums[c][r][j]);
              unscaled[j] = 0;
            }
          }
        }
      }
    }
  }
};

/// Has the grid fetch a small weight that the epilogue will read.
inline void prefetch_all(const u8* data, Index bytes) {
  const Index at = (Index(threadIdx.x) * gridDim.x + blockIdx.x) * 128;
  if (at < bytes) prefetch(data + at);
}
