// Max pooling over the last four axes of `[B,D0,D1,D2,D3]`, and its gradient. See `PoolGeometry`.
#pragma once

#include "prelude.cu"

/// One axis of the window. It is known when the kernel is compiled, so unused axes cost nothing.
template <Index kernel_, Index stride_, Index dilation_, Index before_>
struct PoolAxis {
  static constexpr Index kernel = kernel_, stride = stride_, dilation = dilation_, before = before_;
  /// From a window's first element to its last.
  static constexpr Index reach = (kernel - 1) * dilation;
};

/// Literals, unless the image's size is open.
struct PoolSizes {
  Index input, output, weight;
};

inline Index split(Index& value, Index length) {
  const Index remainder = Unsigned<sizeof(Index)>(value) % length;
  value = Unsigned<sizeof(Index)>(value) / length;
  return remainder;
}

/// An element of a window.
struct Tap {
  Index position;
  Index index;
  bool is_inside;
};

template <bool local, class... Axes>
struct Pool {
  static constexpr int rank = sizeof...(Axes);
  PoolSizes sizes[rank];

  /// Visits the elements of the `lanes` windows from `output` on, each window's last first. It also gives the
  /// position of the aligned vector of `width` elements around each, which the windows mostly share.
  template <int lanes = 1, int width = 1, class Visit>
  void for_each_tap(Index output, const Visit& visit) const {
    Index at[rank];
    UNROLL for (int axis = rank - 1; axis >= 0; --axis) at[axis] = split(output, sizes[axis].output);
    taps<lanes, width, Axes...>(at, {output, 0, true}, visit);
  }

  /// Visits, in order, each window over the `run`-th run of `lanes` input elements, once for each lane. The
  /// tap has the window's position, which is always in range, and the index that names that element in it.
  template <int lanes, class Visit>
  void for_each_window(Index run, const Visit& visit) const {
    Index at[rank];
    at[rank - 1] = lanes * split(run, sizes[rank - 1].input / lanes);
    UNROLL for (int axis = rank - 2; axis >= 0; --axis) at[axis] = split(run, sizes[axis].input);
    windows<lanes, Axes...>(at, {run, 0, true}, visit);
  }

 private:
  template <int lanes, int width, class Axis, class... Faster, class Visit>
  void taps(const Index* at, Tap outer, const Visit& visit) const {
    const PoolSizes& size = sizes[rank - 1 - sizeof...(Faster)];
    constexpr bool is_last = sizeof...(Faster) == 0;
    constexpr int count = is_last ? lanes : 1, vector = is_last ? width : 1;
    constexpr int unrolled = Axis::kernel <= (is_last ? 7 : 4) ? Axis::kernel : 1;
#pragma unroll unrolled
    for (Index k = Axis::kernel - 1; k >= 0; --k) {
      UNROLL for (int lane = 0; lane < count; ++lane) {
        const Index offset = lane * Axis::stride - Axis::before + k * Axis::dilation;
        const Index x = *at * Axis::stride + offset, start = *at * Axis::stride + (offset & -vector);
        const bool is_inside =
            (offset >= 0 || start >= 0) &&
            (offset < size.input - (size.output - count) * Axis::stride || start < size.input);
        const Tap tap = {outer.position * size.input + (is_inside ? start : 0),
                         outer.index + size.weight * (local ? k : x), outer.is_inside && is_inside};
        if constexpr (is_last) {
          visit(tap, lane, offset & (vector - 1));
        } else {
          taps<lanes, width, Faster...>(at + 1, tap, visit);
        }
      }
    }
  }

  template <int lanes, class Axis, class... Faster, class Visit>
  void windows(const Index* at, Tap outer, const Visit& visit) const {
    const PoolSizes& size = sizes[rank - 1 - sizeof...(Faster)];
    constexpr int width = sizeof...(Faster) == 0 ? lanes : 1;
    constexpr Index count = (Axis::reach + width - 1) / Axis::stride + 1;
    constexpr int unrolled = count <= 8 ? count : 1;
    Index last = *at + width - 1 + Axis::before;
    const Index phase = split(last, Axis::stride);
#pragma unroll unrolled
    for (Index earlier = count - 1; earlier >= 0; --earlier) {
      const Index window = last - earlier;
      const Index nearest = least(greatest<Index>(window, 0), size.output - 1);
      UNROLL for (int lane = 0; lane < width; ++lane) {
        const Index offset = phase + earlier * Axis::stride + lane - (width - 1);
        const bool is_tap = offset >= 0 && offset <= Axis::reach && offset % Axis::dilation == 0;
        const Tap tap = {outer.position * size.output + nearest,
                         outer.index + size.weight * (local ? offset / Axis::dilation : *at + lane),
                         outer.is_inside && is_tap && nearest == window};
        if constexpr (sizeof...(Faster) == 0) {
          visit(tap, lane);
        } else {
          windows<lanes, Faster...>(at + 1, tap, visit);
        }
      }
    }
  }
};

inline Index thread_position() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

/// Keeps the compiler from cutting a load down to the one element that is taken from it, so that it can merge
/// equal loads instead.
template <int width, class T>
Pack<T, width> load_whole(const T* first) {
  Pack<T, width> pack = load<width>(first);
  if constexpr (sizeof pack == 16) {
    auto words = bit_cast<uint4>(pack);
    asm("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
    pack = bit_cast<Pack<T, width>>(words);
  }
  return pack;
}

/// A thread takes a run of `lanes` outputs, and loads `width` elements at a time.
template <int lanes, int width, bool has_indices, class Geometry, class T, class Position>
void max_pool(const Geometry& geometry, Index runs, Wide<T> lowest, const T* x, T* values,
              Position* indices) {
  const Index run = thread_position();
  if (run >= runs) return;
  Wide<T> best[lanes];
  Index winner[lanes];
  UNROLL for (int lane = 0; lane < lanes; ++lane) best[lane] = lowest, winner[lane] = 0;
  geometry.template for_each_tap<lanes, width>(run * lanes, [&](const Tap& tap, int lane, int element) {
    const Wide<T> value = widen(load_whole<width>(x + tap.position).lanes[element]);
    // Going backward, this lets the first NaN win, or else the first of equals.
    if (tap.is_inside & ((value >= best[lane]) | (value != value)))
      best[lane] = value, winner[lane] = tap.index;
  });
  Pack<T, lanes> largest;
  Pack<Position, lanes> winners;
  UNROLL for (int lane = 0; lane < lanes; ++lane) largest.lanes[lane] = convert<T>(best[lane]),
                                                  winners.lanes[lane] = winner[lane];
  if constexpr (has_indices) store(indices + run * lanes, winners);
  if (values != nullptr) store(values + run * lanes, largest);
}

/// A run of outputs of a depthwise convolution. `filter` is `[taps, channels]`, from the first output's
/// channel.
template <int lanes, int width, bool is_planar, class Geometry, class T>
Pack<T, lanes> weigh_windows(const Geometry& geometry, Index first, const T* x, const T* filter,
                             Index channels) {
  Wide<T> sums[lanes] = {};
  geometry.template for_each_tap<lanes, width>(first, [&](const Tap& tap, int lane, int element) {
    const Wide<T> value = widen(load_whole<width>(x + tap.position).lanes[element]);
    const T weight =
        load_whole<is_planar ? 1 : lanes>(filter + tap.index * channels).lanes[is_planar ? 0 : lane];
    sums[lane] = fma(tap.is_inside ? value : 0, widen(weight), sums[lane]);
  });
  Pack<T, lanes> results;
  UNROLL for (int lane = 0; lane < lanes; ++lane) results.lanes[lane] = convert<T>(sums[lane]);
  return results;
}

template <class Geometry, class Position>
void check_pool_indices(const Geometry& geometry, Index outputs, const Position* indices, Status* status,
                        i64 check) {
  const Index output = thread_position();
  if (output >= outputs) return;
  const i64 index = indices[output];
  bool is_found = false;
  geometry.for_each_tap(output,
                        [&](const Tap& tap, int, int) { is_found |= tap.is_inside && tap.index == index; });
  if (!is_found) status->report(check, index);
}

/// Each input element gathers from the windows over it, which needs no atomics and fixes the order.
template <int lanes, class Geometry, class T, class Position>
void max_pool_gradient(const Geometry& geometry, Index runs, const T* gradient, const Position* indices,
                       T* result) {
  const Index run = thread_position();
  if (run >= runs) return;
  Wide<T> sums[lanes] = {};
  geometry.template for_each_window<lanes>(run, [&](const Tap& tap, int lane) {
    const Index index = indices[tap.position];
    const Wide<T> value = widen(gradient[tap.position]);
    sums[lane] += tap.is_inside & (index == tap.index) ? value : 0;
  });
  Pack<T, lanes> pack;
  UNROLL for (int lane = 0; lane < lanes; ++lane) pack.lanes[lane] = convert<T>(sums[lane]);
  store(result + run * lanes, pack);
}
