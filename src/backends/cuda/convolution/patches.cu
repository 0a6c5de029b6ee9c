#pragma once

#include "prelude.cu"

/// Where a line of a factor starts, or how far along every line a position of the depth is. In an image it
/// has coordinates too.
struct Place {
  Index distance;
  int y = 0, x = 0;
};

struct ImageAxis {
  int length, stride, dilation, before;
};

/// The windows on a dense `[N,H,W,C]`, each as a line, with zeros outside the image.
template <class T>
struct Patches {
  const T* data;
  ImageAxis down, across;
  Divisor output_height, output_width, kernel_width, channels;
  /// Between pixels. With groups, a window has only some of their `channels`.
  Index pitch;

  Place line(Index, Index i) const {
    const int x = output_width.split(i) * across.stride - across.before;
    const int y = output_height.split(i) * down.stride - down.before;
    return {pixel(i * down.length + y, x), y, x};
  }
  Place along(Index k) const {
    const Index channel = channels.split(k);
    const int x = kernel_width.split(k) * across.dilation;
    const int y = k * down.dilation;
    return {pixel(y, x) + channel, y, x};
  }
  bool contains(int y, int x) const { return (u32(y) < u32(down.length)) & (u32(x) < u32(across.length)); }

 private:
  Index pixel(Index y, int x) const { return (y * across.length + x) * pitch; }
};
