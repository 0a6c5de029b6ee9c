// A 16-bit convolution with narrow groups. A block copies the windows of 32 pixels, in a few neighbouring
// groups, to shared memory. Each warp then makes 8 channels of them.
#pragma once

#include "patches.cu"
#include "tensor_cores.cu"

/// `Plan` gives the `taps` of a window, the block's `groups`, and the vectors of `inputs` and `outputs` of
/// each. A thread gets one of the block's vectors of one pixel. `image` and `filters` start at the block's
/// first group, of which only so many `groups` exist.
template <class Plan, class T>
Pack<T, 8> convolve_groups(const Patches<T>& image, const T* filters, Index first_row, Index rows,
                           Index groups) {
  constexpr int inputs = Plan::groups * Plan::inputs, warps = Plan::groups * Plan::outputs;
  constexpr int pieces = Plan::taps * Plan::inputs;
  // The padding keeps pixels, and the taps that are read together, out of each other's banks.
  constexpr int pitch = inputs | 1, tap_pitch = warp_size * pitch + Plan::inputs;
  __shared__ uint4 windows[greatest(Plan::taps * tap_pitch, warp_size * (warps | 1))];
  for (int i = threadIdx.x; i < warp_size * inputs; i += warps * warp_size) {
    const int pixel = i / inputs, vector = i % inputs;
    const Place own = image.line(0, least<Index>(first_row + pixel, rows - 1));
    UNROLL for (int tap = 0; tap < Plan::taps; ++tap) {
      const Place place = image.along(8 * tap * Plan::inputs);
      start_copy<true>(shared_address(&windows[tap * tap_pitch + pixel * pitch + vector]),
                       image.data + (own.distance + place.distance + 8 * vector),
                       (vector / Plan::inputs < groups) & image.contains(own.y + place.y, own.x + place.x));
    }
  }
  close_copies();

  // The four threads of a line take turns at the depth, a vector at a time.
  const int warp = threadIdx.x / warp_size, line = threadIdx.x % warp_size / 4, group = warp / Plan::outputs;
  const auto weights_at = [&](int piece) {
    return piece < pieces && group < groups
               ? reinterpret_cast<const uint4*>(filters)[(8 * warp + line) * pieces + piece]
               : uint4{};
  };
  uint4 weights = weights_at(threadIdx.x % 4);
  await_copies<0>();
  __syncthreads();
  f32 sums[2][4] = {};
#pragma unroll 5
  for (int first = 0; first < pieces; first += 4) {
    const int piece = first + threadIdx.x % 4;
    const uint4 next = weights_at(piece + 4);
    const uint4* const own = &windows[piece / Plan::inputs * tap_pitch + 4 * line * pitch +
                                      group * Plan::inputs + piece % Plan::inputs];
    UNROLL for (int i = 0; i < 2; ++i) {
      uint4 upper = {}, lower = {};
      if (piece < pieces) upper = own[2 * i * pitch], lower = own[(2 * i + 1) * pitch];
      multiply_halves<T>(sums[i], {upper.x, lower.x, upper.y, lower.y}, {weights.x, weights.y});
      multiply_halves<T>(sums[i], {upper.z, lower.z, upper.w, lower.w}, {weights.z, weights.w});
    }
    weights = next;
  }

  __syncthreads();
  UNROLL for (int i = 0; i < 4;
              ++i) reinterpret_cast<u32*>(&windows[(4 * line + i) * (warps | 1) + warp])[threadIdx.x % 4] =
      round_pair<T>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  __syncthreads();
  return bit_cast<Pack<T, 8>>(windows[threadIdx.x / warps * (warps | 1) + threadIdx.x % warps]);
}
