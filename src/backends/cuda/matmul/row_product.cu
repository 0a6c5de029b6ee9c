// One 16-bit row times large weights: a step of decoding, where each kernel is too brief to hide a latency.
//
// So a block's warps have three jobs. Fetchers fill a ring with weights, starting while earlier kernels still
// run. Multipliers make the row, and take turns at the spans of the block's strips. Finishers have a column
// each, and load what its epilogue needs while they wait for its sum.
#pragma once

#include "barrier.cu"
#include "digits.cu"

/// `Plan` gives the `stages` of the ring, the `spans` of the depth, the `stretches` of digits if any, whether
/// the block `makes_row` itself, the `row_length` that it keeps as numbers, and how many warps are
/// `multipliers`, `fetchers` and `finishers`. A round is as many strips as the finishers take at once.
template <class Plan, class Weights>
class RowProduct {
  using T = typename Plan::T;
  static constexpr int span_depth = Levels<Plan>::span_depth, turns = Plan::multipliers;
  static constexpr int round_strips = 2 * Plan::finishers;

  struct Shared {
    u64 filled[Plan::stages], emptied[Plan::stages], made, summed, taken;
    alignas(128) f32 sums[turns][16 * round_strips];
    Stretch<Plan> stretches[greatest(Plan::stretches, 1)];
    alignas(16) T row[greatest(Plan::row_length, 8)];
    alignas(128) u8 ring[Plan::stages][turns][Weights::bytes];
  };
  static_assert(sizeof(Shared) <= Plan::shared_bytes);

 public:
  /// The blocks take turns at the strips. Each has `strips`, and the first `extra_strips` one more.
  RowProduct(const Weights& weights, Index strips, Index extra_strips)
      : weights_(weights), strips_(strips + (blockIdx.x < extra_strips)) {
    if (threadIdx.x < Plan::stages) {
      filled(threadIdx.x).prepare(Plan::fetchers * warp_size);
      emptied(threadIdx.x).prepare(turns);
    } else if (threadIdx.x == warp_size) {
      barrier(shared().made).prepare(turns);
      barrier(shared().summed).prepare(turns);
      barrier(shared().taken).prepare(Plan::finishers);
    }
    __syncthreads();
  }

  static bool is_fetcher() { return warp() >= turns + Plan::finishers; }
  static bool is_finisher() { return warp() >= turns; }
  static T* row() { return shared().row; }

  void fetch() const {
    constexpr int share = turns / Plan::fetchers, window = 2;
    const int first = (warp() - turns - Plan::finishers) * share;
    const Index steps = (strips_ * Plan::spans + turns - 1) / turns;
    Slot slot;
#pragma unroll 1
    for (Index step = 0; step < steps; ++step, slot.advance()) {
      // Until this block's row is made, a longer queue would hold up loads that something is waiting for.
      if (step >= window && step < Plan::stages && !barrier(shared().made).is_over(0))
        filled(step - window).await(0);
      // As many as always lie in one strip.
      constexpr int run = least(Plan::spans & -Plan::spans, share);
#pragma unroll 1
      for (int place = first; place < first + share; place += run) {
        const auto [strip, span] = locate(step * turns + place);
        const auto lines = weights_.share_of(strip_at(strip));
        if (place == first) emptied(slot.stage).await(slot.lap - 1);
        if (strip >= strips_) break;
        UNROLL for (int i = 0; i < run; ++i)
            weights_.fetch(lines, span, i, shared_address(shared().ring[slot.stage][place + i]));
      }
      filled(slot.stage).arrive_with_copies();
    }
    await_all_copies();
  }

  /// Takes the row from memory, or from the block's own `row()` once all have made it.
  static void take_row(const T* x, Index depth) {
    if constexpr (Plan::stretches > 0) {
      write_digits(x, depth);
    } else {
      UNROLL for (int first = 0; first < Plan::row_length; first += 8 * turns * warp_size) {
        const int k = first + 8 * threadIdx.x;
        if (k >= Plan::row_length) break;
        if constexpr (Plan::makes_row) {
          if (k >= depth) store(row() + k, Pack<T, 8>{});
        } else {
          start_copy(shared_address(row() + k), x + k, k < depth);
        }
      }
      if constexpr (!Plan::makes_row) await_all_copies();
    }
  }

  void multiply() const {
    barrier(shared().made).arrive_together();
    barrier(shared().made).await(0);
    const int turn = warp();
    Index next = turn;
    Slot slot;
#pragma unroll 1
    for (Index first = 0; first < strips_; first += round_strips) {
      barrier(shared().taken).await(first / round_strips - 1);
      f32* const kept = shared().sums[turn];
      UNROLL for (int i = 0; i < 16 * round_strips; i += warp_size) kept[i + lane()] = 0;
      f32 sums[2] = {};
#pragma unroll 1
      for (; next < least<Index>(first + round_strips, strips_) * Plan::spans; next += turns) {
        const auto [strip, span] = locate(next);
        filled(slot.stage).await(slot.lap);
        multiply_span(shared().ring[slot.stage][turn], span * span_depth, sums);
        emptied(slot.stage).arrive_together();
        slot.advance();
        if (span + turns < Plan::spans) continue;
        UNROLL for (int i = 0; i < 2; ++i) {
          kept[16 * (strip - first) + 8 * i + lane() / 4] =
              fold_threads<1, 4, warp_size>(sums[i], fold::add{});
          sums[i] = 0;
        }
      }
      barrier(shared().summed).arrive_together();
    }
  }

  /// Calls `work(column, is_inside, total)` for each round. `total()` waits for the column's sum.
  template <class Work>
  void finish(const Work& work) const {
    const int place = threadIdx.x - turns * warp_size;
#pragma unroll 1
    for (Index first = 0; first < strips_; first += round_strips) {
      const Index strip = first + place / 16, column = weights_.column(strip_at(strip), place % 16);
      const bool is_inside = strip < strips_ && column < weights_.lines.count;
      work(is_inside ? column : 0, is_inside, [&] {
        barrier(shared().summed).await(first / round_strips);
        f32 total = shared().sums[0][place];
        UNROLL for (int turn = 1; turn < turns; ++turn) total += shared().sums[turn][place];
        barrier(shared().taken).arrive_together();
        return total;
      });
    }
  }

 private:
  struct Place {
    Index strip;
    int span;
  };
  struct Slot {
    int stage = 0, lap = 0;

    void advance() {
      if (++stage == Plan::stages) stage = 0, ++lap;
    }
  };

  static void write_digits(const T* x, Index depth) {
    constexpr int length = Stretch<Plan>::depth;
    if constexpr (Plan::makes_row) {
      meet_threads<turns * warp_size>();
    } else {
      for (int i = warp(); i < Plan::stretches; i += turns) {
        const int k = i * length + 8 * lane();
        start_copy(shared_address(shared().stretches[i].numbers + 8 * lane()), x + k, k < depth);
      }
      await_all_copies();
      __syncwarp();
    }
#pragma unroll 1
    for (int i = warp(); i < Plan::stretches; i += turns) {
      Stretch<Plan>& own = shared().stretches[i];
      own.set(Plan::makes_row ? row() + i * length : own.numbers,
              Plan::makes_row ? depth - i * length : length);
    }
  }

  void multiply_span(const u8* memory, u32 start, f32 (&sums)[2]) const {
    if constexpr (Plan::stretches > 0) {
      shared().stretches[start / Stretch<Plan>::depth].multiply(weights_, memory,
                                                                start % Stretch<Plan>::depth, sums);
    } else {
      weights_.multiply_row(memory, row() + start, sums);
    }
  }

  /// Of the block's `number`-th span.
  static Place locate(Index number) {
    using Count = Unsigned<sizeof(Index)>;
    return {Index(Count(number) / Plan::spans), int(Count(number) % Plan::spans)};
  }
  static int lane() { return threadIdx.x % warp_size; }
  /// The shuffle shows the compiler that a warp's threads agree.
  static int warp() { return __shfl_sync(all_lanes, threadIdx.x / warp_size, 0); }
  static Shared& shared() {
    extern __shared__ __align__(1024) u8 aligned_memory[];
    return *reinterpret_cast<Shared*>(aligned_memory);
  }
  static Barrier barrier(const u64& word) { return {shared_address(&word)}; }
  static Barrier filled(int stage) { return barrier(shared().filled[stage]); }
  static Barrier emptied(int stage) { return barrier(shared().emptied[stage]); }
  static Index strip_at(Index own) { return own * Index(gridDim.x) + Index(blockIdx.x); }

  const Weights& weights_;
  const Index strips_;
};

/// The result of a finisher's partner.
template <class T>
T partner_of(T own) {
  return __shfl_xor_sync(all_lanes, own, 8);
}
