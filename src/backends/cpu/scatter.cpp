// "scatter_add" and "scatter_rows".
#include "plait/ops/scatter.hpp"

#include "backends/cpu/task.hpp"
#include "ir/scalar_math.hpp"

namespace plait::detail::cpu {
namespace {

/// An operand of three axes, in which one of length 1 repeats.
template <class T>
struct Rows {
  const T* data;
  std::array<int64_t, 3> strides;

  Rows(const Frame& frame, const BufferView& view) : data(frame.at<const T>(view)) {
    for (int axis = 0; axis < 3; ++axis)
      strides[axis] = view.window.shape[axis] == 1 ? 0 : view.window.strides[axis];
  }
  const T* at(int64_t outer, int64_t row, int64_t column) const {
    return data + outer * strides[0] + row * strides[1] + column * strides[2];
  }
};

/// `copy` replaces the element.
template <ScalarOp op, class T>
T combined(T element, T update) {
  if constexpr (op == ScalarOp::copy)
    return update;
  else
    return scalar_math(op, element, update);
}

template <ScalarOp op, class T>
void combine_run(T* __restrict elements, const T* __restrict updates, int64_t stride, int64_t count) {
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) elements[i] = combined<op>(elements[i], updates[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) elements[i] = combined<op>(elements[i], updates[i * stride]);
  }
}

/// Threads share out the axes around the scattered one, so the updates of each element keep their order.
template <ScalarOp op, class T>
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
    const int64_t length = shape[1], inner = shape[2], count = step_.inputs[2].window.shape[1];
    const int64_t parts = ceil_div(inner, width_);
    const Rows<T> base(frame, step_.inputs[0]), updates(frame, step_.inputs[2]);
    const Rows<int64_t> indices(frame, step_.inputs[1]);
    parallel_for(threads(), shape[0] * parts, [&](int64_t task, int) {
      const int64_t outer = task / parts;
      const int64_t first = task % parts * width_;
      const int64_t width = std::min(width_, inner - first);
      T* result = frame.at<T>(step_.outputs[0]) + outer * length * inner + first;
      if (inner == 1) {
        combine_run<ScalarOp::copy>(result, base.at(outer, 0, 0), base.strides[1], length);
        for (int64_t row = 0; row < count; ++row) {
          T& element = result[*indices.at(outer, row, 0)];
          element = combined<op>(element, *updates.at(outer, row, 0));
        }
        return;
      }
      for (int64_t row = 0; row < length; ++row)
        combine_run<ScalarOp::copy>(result + row * inner, base.at(outer, row, first), base.strides[2], width);
      for (int64_t row = 0; row < count; ++row) {
        const int64_t* index = indices.at(outer, row, first);
        const T* update = updates.at(outer, row, first);
        if (indices.strides[2] == 0) {
          combine_run<op>(result + *index * inner, update, updates.strides[2], width);
          continue;
        }
        for (int64_t i = 0; i < width; ++i) {
          T& element = result[index[i * indices.strides[2]] * inner + i];
          element = combined<op>(element, update[i * updates.strides[2]]);
        }
      }
    });
  }

 private:
  const CallStep& step_;
  int64_t width_ = 0;
};

template <ScalarOp op>
std::unique_ptr<Task> make_combining(const CallStep& step, int threads) {
  switch (step.outputs[0].dtype) {
    case i32: return std::make_unique<ScatterTask<op, std::int32_t>>(step, threads);
    case i64: return std::make_unique<ScatterTask<op, int64_t>>(step, threads);
    case f64: return std::make_unique<ScatterTask<op, double>>(step, threads);
    default: return std::make_unique<ScatterTask<op, float>>(step, threads);
  }
}

std::unique_ptr<Task> make_setting(const CallStep& step, int threads) {
  switch (size_of(step.outputs[0].dtype)) {
    case 1: return std::make_unique<ScatterTask<ScalarOp::copy, std::uint8_t>>(step, threads);
    case 2: return std::make_unique<ScatterTask<ScalarOp::copy, std::uint16_t>>(step, threads);
    case 4: return std::make_unique<ScatterTask<ScalarOp::copy, std::uint32_t>>(step, threads);
    default: return std::make_unique<ScatterTask<ScalarOp::copy, std::uint64_t>>(step, threads);
  }
}

}  // namespace

std::unique_ptr<Task> make_scatter_task(const CallStep& step, int threads) {
  switch (step.attributes.has("mode") ? step.attributes.choice<ScatterMode>("mode") : ScatterMode::add) {
    case ScatterMode::set: return make_setting(step, threads);
    case ScatterMode::multiply: return make_combining<ScalarOp::multiply>(step, threads);
    case ScatterMode::min: return make_combining<ScalarOp::minimum>(step, threads);
    case ScatterMode::max: return make_combining<ScalarOp::maximum>(step, threads);
    default: return make_combining<ScalarOp::add>(step, threads);
  }
}

}  // namespace plait::detail::cpu
