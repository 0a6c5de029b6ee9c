#include "backends/cpu/reinterpret.hpp"

#include <cstring>

namespace plait::detail::cpu {
namespace {

class ReinterpretTask final : public Task {
 public:
  explicit ReinterpretTask(const CallStep& step) : from_(step.inputs[0]), to_(step.outputs[0]) {}

  void run(const Frame& frame) const override {
    std::memcpy(frame.addresses[to_.buffer], frame.addresses[from_.buffer],
                to_.window.size() * size_of(to_.dtype));
  }

 private:
  const BufferView& from_;
  const BufferView& to_;
};

}  // namespace

std::unique_ptr<Task> make_reinterpret_task(const CallStep& step) {
  return std::make_unique<ReinterpretTask>(step);
}

}  // namespace plait::detail::cpu
