#include "backends/cpu/task.hpp"

namespace plait::detail::cpu {
namespace {

/// Threads share out the axes around the scattered one, so each sum keeps its order.
template <class T>
class ScatterTask final : public Task {
 public:
  ScatterTask(const CallStep& step, int threads) : step_(step) {
    choose_threads(threads,
                   static_cast<double>(step.outputs[0].window.size() + step.inputs[2].window.size()));
    const Shape& shape = step.outputs[0].window.shape;
    width_ = round_up(ceil_div(shape[2], ceil_div(this->threads(), shape[0])), 16);
  }

  void run(const Frame& frame) const override {
    const Shape& shape = step_.outputs[0].window.shape;
    const int64_t length = shape[1], inner = shape[2];
    const int64_t parts = ceil_div(inner, width_);
    parallel_for(threads(), shape[0] * parts, [&](int64_t task, int) {
      const int64_t outer = task / parts;
      const int64_t first = task % parts * width_;
      const int64_t end = std::min(first + width_, inner);
      T* result = frame.at<T>(step_.outputs[0]) + outer * length * inner;
      const auto row_of = [&]<class Element>(int input, int64_t row, Element) {
        const Strides& strides = step_.inputs[input].window.strides;
        return [start = frame.at<const Element>(step_.inputs[input]) + outer * strides[0] + row * strides[1],
                step = strides[2]](int64_t i) { return start[i * step]; };
      };
      for (int64_t row = 0; row < length; ++row) {
        const auto base = row_of(0, row, T());
        for (int64_t i = first; i < end; ++i) result[row * inner + i] = base(i);
      }
      for (int64_t row = 0; row < step_.inputs[1].window.shape[1]; ++row) {
        const auto index = row_of(1, row, int64_t());
        const auto update = row_of(2, row, T());
        for (int64_t i = first; i < end; ++i) result[index(i) * inner + i] += update(i);
      }
    });
  }

 private:
  const CallStep& step_;
  int64_t width_ = 0;
};

}  // namespace

std::unique_ptr<Task> make_scatter_task(const CallStep& step, int threads) {
  if (step.outputs[0].dtype == f64) return std::make_unique<ScatterTask<double>>(step, threads);
  return std::make_unique<ScatterTask<float>>(step, threads);
}

}  // namespace plait::detail::cpu
