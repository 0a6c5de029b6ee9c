// A depthwise convolution with the channels last. A thread makes a vector of channels for a run of
// neighbouring pixels, which share most of what they load and widen.
#pragma once

#include "prelude.cu"

struct DepthwiseShape {
  Index height, width, channels;
  int down_stride, down_dilation, top, left;
};

/// `Plan` gives the type `T`, the `lanes` and the `run`, and the filter's `height`, `width`, `stride` and
/// `dilation`, of which the last two are along the width. `image` and `filter` start at the thread's channel.
template <class Plan, class T>
void convolve_depthwise(const T* image, const T* filter, const DepthwiseShape& shape, Index y, Index x,
                        Pack<T, Plan::lanes> (&results)[Plan::run]) {
  constexpr int lanes = Plan::lanes,
                reach = (Plan::run - 1) * Plan::stride + (Plan::width - 1) * Plan::dilation + 1;
  Wide<T> sums[Plan::run][lanes] = {};
#pragma unroll(Plan::height* reach <= 27 ? Plan::height : 1)
  for (int i = 0; i < Plan::height; ++i) {
    const Index row = y * shape.down_stride + i * shape.down_dilation - shape.top;
    Pack<T, lanes> pixels[reach] = {};
    UNROLL for (int j = 0; j < reach; ++j) {
      const Index column = x * Plan::stride + j - shape.left;
      if (row >= 0 && row < shape.height && column >= 0 && column < shape.width)
        pixels[j] = load<lanes>(image + (row * shape.width + column) * shape.channels);
    }
    UNROLL for (int j = 0; j < Plan::width; ++j) {
      const Pack<T, lanes> weights = load<lanes>(filter + (i * Plan::width + j) * shape.channels);
      UNROLL for (int k = 0; k < Plan::run * lanes; ++k) {
        const T value = pixels[k / lanes * Plan::stride + j * Plan::dilation].lanes[k % lanes];
        sums[k / lanes][k % lanes] =
            fma(widen(value), widen(weights.lanes[k % lanes]), sums[k / lanes][k % lanes]);
      }
    }
  }
  UNROLL for (int k = 0; k < Plan::run * lanes; ++k) results[k / lanes].lanes[k % lanes] =
      convert<T>(sums[k / lanes][k % lanes]);
}
