// Attention for f32. A band of queries goes through both products and the softmax while its scores are in
// cache, so memory grows only with the number of keys.
#include "backends/cpu/gemm.hpp"
#include "backends/cpu/machine.hpp"
#include "backends/cpu/task.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

class AttentionTask final : public Task {
 public:
  AttentionTask(const CallStep& step, int threads)
      : step_(step),
        q_(step.inputs[0]),
        k_(step.inputs[1]),
        v_(step.inputs[2]),
        mask_(step.inputs[3]),
        scale_(static_cast<float>(step.attributes.real("scale"))),
        zeroes_nan_(step.attributes.flag("zeroes_nan")) {
    const int64_t batches = q_.batch.size(), width = gemm_.panel_width;
    choose_threads(threads, static_cast<double>(batches * keys() * (queries() + 8)) *
                                static_cast<double>(depth() + value_depth() + 32) / (2 * lanes));
    // Each task packs its keys and values, so queries are split only as far as the threads need.
    const bool is_even = batches % this->threads() == 0 || batches >= 4 * int64_t{this->threads()};
    task_rows_ = round_up(ceil_div(queries(), is_even ? 1 : this->threads()), strip_rows);
    score_stride_ = round_up(keys(), lanes) + 16;
    for (int64_t row = 0; row < band_rows; ++row) score_rows_.push_back(row * score_stride_);
    in_order_ = sequence(0, keys());
    packed_keys_ = reserve_for_each_thread(depth() * round_up(keys(), width) * sizeof(float));
    packed_values_ = reserve_for_each_thread(keys() * round_up(value_depth(), width) * sizeof(float));
    scores_ = reserve_for_each_thread(band_rows * score_stride_ * sizeof(float));
    sums_ = reserve_for_each_thread(band_rows * round_up(value_depth(), lanes) * sizeof(float));
  }

  void run(const Frame& frame) const override {
    const int64_t blocks = ceil_div(queries(), task_rows_);
    parallel_for(threads(), q_.batch.size() * blocks, [&](int64_t task, int thread) {
      attend(frame, thread, task / blocks, task % blocks * task_rows_);
    });
  }

 private:
  static constexpr int64_t band_rows = 2 * int64_t{strip_rows};

  /// An operand as a batch of matrices.
  struct Matrices {
    explicit Matrices(const BufferView& operand) : view(operand) {
      if (operand.buffer < 0) return;
      const int64_t rank = std::ssize(operand.window.shape);
      batch = operand.window.axes(0, rank - 2);
      rows = offsets_of(operand.window.axes(rank - 2, rank - 1));
      columns = offsets_of(operand.window.axes(rank - 1, rank));
    }
    OffsetMatrix at(const Frame& frame, int64_t index, int64_t first_row = 0) const {
      return {frame.at<const float>(view) + batch.position(index), &rows[first_row], columns.data()};
    }

    const BufferView& view;
    Window batch;
    Ints rows, columns;
  };

  int64_t queries() const { return std::ssize(q_.rows); }
  int64_t depth() const { return std::ssize(k_.rows); }
  int64_t keys() const { return std::ssize(v_.rows); }
  int64_t value_depth() const { return std::ssize(v_.columns); }

  /// Turns a row of products into weights that are yet to be divided by their sum, and gives that sum.
  HWY_INLINE float exponentiate(float* scores, const float* mask) const {
    const int64_t count = keys();
    const int64_t mask_stride = mask_.view.buffer < 0 ? 0 : mask_.view.window.strides.back();
    const bool is_dense = mask_stride == 1;
    if (mask != nullptr && !is_dense) {
      for (int64_t i = 0; i < count; ++i) scores[i] = scores[i] * scale_ + mask[i * mask_stride];
    }
    const Vector scale = splat(mask != nullptr && !is_dense ? 1 : scale_);
    Vector largest = splat(-infinity);
    for (int64_t i = 0; i < count; i += lanes) {
      const Partial partial(count - i);
      const Vector score = hn::IfThenElse(
          partial.mask(), hn::MulAdd(load(scores + i), scale, is_dense ? partial.load(mask + i) : splat(0)),
          splat(-infinity));
      store(score, scores + i);
      largest = greater_or_second(score, largest);  // A NaN that this skips still reaches the sum.
    }
    largest = hn::MaxOfLanes(Floats(), largest);
    Vector sum = splat(0);
    for (int64_t i = 0; i < count; i += lanes) {
      const Vector weight = exp(load(scores + i) - largest);
      store(weight, scores + i);
      sum = sum + weight;
    }
    return hn::GetLane(hn::SumOfLanes(Floats(), sum));
  }

  HWY_FLATTEN void attend(const Frame& frame, int thread, int64_t batch, int64_t first_row) const {
    const int64_t width = gemm_.panel_width, sum_stride = round_up(value_depth(), lanes);
    auto* packed_keys = thread_scratch<float>(frame, thread, packed_keys_);
    auto* packed_values = thread_scratch<float>(frame, thread, packed_values_);
    auto* scores = thread_scratch<float>(frame, thread, scores_);
    auto* sums = thread_scratch<float>(frame, thread, sums_);
    gemm_.pack(k_.at(frame, batch), depth(), keys(), width, packed_keys);
    gemm_.pack(v_.at(frame, batch), keys(), value_depth(), width, packed_values);
    const float* mask = mask_.view.buffer < 0 ? nullptr : mask_.at(frame, batch).data;

    const int64_t end = std::min(first_row + task_rows_, queries());
    for (int64_t first = first_row; first < end; first += band_rows) {
      const int64_t rows = std::min(band_rows, end - first);
      gemm_.multiply({rows, keys(), depth(), q_.at(frame, batch, first), packed_keys, width, depth() * width,
                      scores, score_stride_});
      std::array<float, band_rows> factors;
      for (int64_t row = 0; row < rows; ++row) {
        float* weights = scores + row * score_stride_;
        factors[row] = 1 / exponentiate(weights, mask != nullptr ? mask + mask_.rows[first + row] : nullptr);
        if (!zeroes_nan_ || !std::isnan(factors[row])) continue;
        std::fill_n(weights, keys(), 0.0F);
        factors[row] = 1;
      }
      gemm_.multiply({rows,
                      value_depth(),
                      keys(),
                      {scores, score_rows_.data(), in_order_.data()},
                      packed_values,
                      width,
                      keys() * width,
                      sums,
                      sum_stride});
      for (int64_t row = 0; row < rows; ++row) {
        float* result = frame.at<float>(step_.outputs[0]) + (batch * queries() + first + row) * value_depth();
        for (int64_t i = 0; i < value_depth(); i += lanes)
          Partial(value_depth() - i)
              .store(load(sums + row * sum_stride + i) * splat(factors[row]), result + i);
      }
    }
  }

  const Gemm& gemm_ = gemm();
  const CallStep& step_;
  Matrices q_, k_, v_, mask_;
  float scale_;
  bool zeroes_nan_;
  int64_t task_rows_ = 0, score_stride_ = 0;
  Ints score_rows_, in_order_;
  std::size_t packed_keys_ = 0, packed_values_ = 0, scores_ = 0, sums_ = 0;
};

std::unique_ptr<Task> make_vector_attention(const CallStep& step, int threads) {
  return std::make_unique<AttentionTask>(step, threads);
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

std::unique_ptr<Task> make_attention_task(const CallStep& step, int threads) {
  return PLAIT_SIMD_CHOICE(make_vector_attention)(step, threads);
}

}  // namespace plait::detail::cpu
#endif
