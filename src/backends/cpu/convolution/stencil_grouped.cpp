// Convolutions of NHWC images whose groups are a vector or a few wide. A matrix product would need a load for
// each multiplication there, and a padded copy of the images.
#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/support/machine.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/convolution/stencil_grouped.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/convolution/stencil-inl.hpp"
#include "backends/cpu/matmul/epilogue-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

/// An item is one row of the output, for a block of the channels.
class GroupedTask final : public StencilTask {
 public:
  GroupedTask(const Stencil& stencil, const ContractionStep& step, int threads)
      : StencilTask(stencil, step, threads) {
    // Threads share the rows as the layers around do, unless the weights are more to read than the images.
    const bool shares_channels =
        stencil.group_outputs * stencil.taps() > stencil.images * element_count(stencil.input);
    if (shares_channels) block_ = std::min<int64_t>(outputs_, at_once * lanes);
    items_ = ceil_div(outputs_, block_) * rows_;
    prepare_epilogue({stencil.output[1], block_}, true);
  }

 private:
  static constexpr int slid = Stencil::slid, width = 3, at_once = vector_registers / 16;

  /// One row of the output. Its sums and its epilogue count from the channel `first`.
  struct Row {
    const float *image, *weights;
    int64_t y, first;
    float* sums;
    const RegisterEpilogue* epilogue;
  };

  /// Makes some vectors of channels at neighbouring pixels, and loads each input once for all that hold it.
  template <int stride, int vectors>
  HWY_NOINLINE HWY_FLATTEN void slide(const Row& row, int64_t x, int64_t channel) const {
    constexpr int reach = (slid - 1) * stride + width;
    const int64_t depth = stencil_.group_inputs, across = stencil_.groups * depth;
    const int64_t left = x * stride - stencil_.before[1],
                  top = row.y * stencil_.strides[0] - stencil_.before[0];
    const bool has_first = left >= 0, has_last = left + reach <= stencil_.input[1];
    const auto [first_tap, end_tap] =
        steps_inside(top, stencil_.dilations[0], stencil_.kernel[0], stencil_.input[0]);
    // From the first vector's inputs and weights to the second's.
    const int64_t group = channel / stencil_.group_outputs;
    const int64_t next_inputs = ((channel + lanes) / stencil_.group_outputs - group) * depth,
                  next_weights = stencil_.taps() * depth * lanes;
    const float* weights =
        row.weights + channel * stencil_.taps() * depth + first_tap * depth * width * lanes;
    Vector totals[slid * vectors];
    unrolled<slid * vectors>([&](int i) { totals[i] = splat(0); });
    for (int64_t tap = first_tap; tap < end_tap; ++tap) {
      const float* line = row.image +
                          ((top + tap * stencil_.dilations[0]) * stencil_.input[1] + left) * across +
                          group * depth;
      for (const float* end = line + depth; line < end; ++line, weights += int64_t{width} * lanes) {
        Vector factors[width * vectors];
        unrolled<width * vectors>(
            [&](int64_t i) { factors[i] = load(weights + i / width * next_weights + i % width * lanes); });
        const float* pixel = line;
        unrolled<reach>([&](int at) {
          if ((at > 0 || has_first) && (at < reach - 1 || has_last)) {
            unrolled<vectors>([&](int j) {
              const Vector value = in_register(splat(pixel[j * next_inputs]));
              unrolled<slid>([&](int i) {
                if (const int k = at - i * stride; k >= 0 && k < width)
                  add_product(totals[i * vectors + j], factors[j * width + k], value);
              });
            });
          }
          pixel = moved(pixel, across);
        });
      }
    }
    if (row.epilogue != nullptr) {
      apply_epilogue<vectors, slid>(*row.epilogue, totals, x, channel - row.first,
                                    [](const float* from, int64_t j) { return load(from + j * lanes); });
    }
    float* to = row.sums + x * sum_stride_ + channel - row.first;
    unrolled<slid * vectors>(
        [&](int64_t i) { store(totals[i], to + i / vectors * sum_stride_ + i % vectors * lanes); });
  }

  void run_items(const Frame& frame, int thread, Epilogue::Run& epilogue, int64_t first,
                 int64_t end) const override {
    const auto [height, length] = stencil_.output;
    const int64_t image_size = element_count(stencil_.input) * stencil_.groups * stencil_.group_inputs;
    const bool is_strided = stencil_.strides[1] == 2;
    const auto several = is_strided ? &GroupedTask::slide<2, at_once> : &GroupedTask::slide<1, at_once>;
    const auto one = is_strided ? &GroupedTask::slide<2, 1> : &GroupedTask::slide<1, 1>;
    for (int64_t item = first; item < end; ++item) {
      frame.check_cancelled();
      const int64_t line = item % rows_, start = item / rows_ * block_,
                    stop = std::min(start + block_, outputs_);
      const Epilogue::Index index = {0, line * length, start};
      epilogue.aim(index);
      const Row row = {frame.start_of(step_.a) + line / height * image_size,
                       frame.start_of(step_.b),
                       line % height,
                       start,
                       sums_at(frame, thread, index),
                       epilogue.in_registers()};
      for (int64_t channel = start; channel < stop; channel += int64_t{at_once} * lanes) {
        // A row's last windows overlap those before them.
        for (int64_t x = 0; x < length; x += slid)
          (this->*(stop - channel > lanes ? several : one))(row, std::min(x, length - slid), channel);
      }
      epilogue.finish(row.sums, {length, stop - start});
    }
  }

  int64_t rows_ = stencil_.images * stencil_.output[0], outputs_ = stencil_.groups * stencil_.group_outputs;
  int64_t block_ = outputs_;
};

std::unique_ptr<Task> make_vector_grouped(const Stencil& stencil, const ContractionStep& step, int threads) {
  return std::make_unique<GroupedTask>(stencil, step, threads);
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

std::unique_ptr<Task> make_grouped_task(const Stencil& stencil, const ContractionStep& step, int threads) {
  return PLAIT_SIMD_CHOICE(make_vector_grouped)(stencil, step, threads);
}

}  // namespace plait::detail::cpu
#endif
