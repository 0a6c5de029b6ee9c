#include <cstring>

#include "runtime/executable_state.hpp"
#include "runtime/invocation.hpp"

namespace plait {
namespace detail {
namespace {

/// Notices when an input that decided the plan's shapes no longer holds what it held then.
class ShapeInput {
 public:
  ShapeInput(std::string name, const Array& array)
      : name_(std::move(name)),
        planned_(array.to(Device()).copy()),
        current_(Array::empty(array.descriptor())),
        fetch_(array, current_) {}

  void check() const {
    fetch_.run();
    if (std::memcmp(current_.data(), planned_.data(), planned_.resource_size()) != 0) {
      fail("input {} decides a shape and has changed since it was bound, from {} to {}: bind again",
           quote(name_), planned_.to_vector<int64_t>(), current_.to_vector<int64_t>());
    }
  }

 private:
  std::string name_;
  Array planned_;
  Array current_;
  Transfer fetch_;
};

}  // namespace

class BindingState {
 public:
  BindingState(Engine& engine, const Arguments& arguments)
      : plan_(engine.plan_for(arguments)),
        invocation_(*plan_, engine.signature(), arguments, frame_, arena_) {
    for (std::size_t index = 0; index < arguments.inputs.size(); ++index) {
      const Source::Input& input = engine.signature().inputs()[index];
      if (input.decides_shape) shape_inputs_.emplace_back(input.name, arguments.inputs[index]);
    }
    plan_->warm_up();
  }

  void run() {
    const std::unique_lock running(mutex_, std::try_to_lock);
    if (!running) fail("this binding is already running on another thread; give each thread its own");
    for (const ShapeInput& input : shape_inputs_) input.check();
    invocation_.run();
  }

  const Outputs& outputs() { return invocation_.outputs(); }

 private:
  std::shared_ptr<const Plan> plan_;
  Arena arena_;
  Frame frame_;
  Invocation invocation_;
  std::vector<ShapeInput> shape_inputs_;
  std::mutex mutex_;
};

}  // namespace detail

using namespace detail;

Binding Executable::bind(const BindOptions& options) const {
  Engine& engine = *state_->engine;
  const Arguments arguments = engine.signature().check(options.inputs, options.outputs, options.variables);
  return Access::make<Binding>(std::make_shared<BindingState>(engine, arguments));
}

void Binding::run() { state_->run(); }
const Outputs& Binding::outputs() const { return state_->outputs(); }

}  // namespace plait
