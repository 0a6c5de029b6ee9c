#include <atomic>

#include "core/executables.hpp"
#include "core/process/spare_threads.hpp"
#include "ranks/turn.hpp"
#include "runtime/attempt.hpp"
#include "runtime/executable_state.hpp"
#include "runtime/plans/shape_range.hpp"

namespace plait {

using namespace detail;

namespace {

/// The task that an executor is given. Whether the executor calls it once, twice or never, the compilation
/// ends once and its handler is told.
class Compilation {
 public:
  /// What the caller of `compile` keeps. It does not keep the task alive.
  struct Outcome {
    Event done;
    std::optional<Error> handler_error;
  };

  Compilation(Executable executable, const CompileOptions& options, std::shared_ptr<Outcome> outcome)
      : executable_(std::move(executable)),
        shapes_(options.shapes),
        handler_(options.on_compiled),
        outcome_(std::move(outcome)) {}
  ~Compilation() { abandon(error_saying("compile: the executor dropped its task without running it")); }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;

  void run() {
    if (is_taken_.exchange(true)) return;
    engine().compile(std::move(shapes_));
    report();
  }

  void abandon(const Error& error) {
    if (is_taken_.exchange(true)) return;
    engine().finish_compiling(error);
    report();
  }

 private:
  Engine& engine() const { return *Access::state(executable_)->engine; }

  void report() {
    // Moved out, so that an executor that holds on to the task holds on to nothing of the caller's.
    outcome_->handler_error = attempt([&] {
      const std::optional<Error> error = engine().compilation_error();
      const Executable executable = std::move(executable_);
      if (const auto handler = std::exchange(handler_, nullptr)) handler(executable, error);
    });
    outcome_->done.signal(1);
  }

  Executable executable_;
  std::vector<InputShapes> shapes_;
  decltype(CompileOptions::on_compiled) handler_;
  std::shared_ptr<Outcome> outcome_;
  std::atomic<bool> is_taken_ = false;
};

void start(const std::shared_ptr<Compilation>& compilation, const CompileOptions& options) {
  const std::optional<Error> error = attempt([&] {
    try {
      const std::function<void()> task = [compilation] { compilation->run(); };
      if (options.executor) return options.executor(task);
      if (options.wait_for_completion) return task();
      start_on_spare_thread("compiling", task);
    } catch (const std::exception& thrown) {
      fail_because(thrown, "compile: could not start the task");
    }
  });
  if (error) compilation->abandon(*error);
}

}  // namespace

Executable compile(const std::vector<Tensor>& outputs, const CompileOptions& options) {
  return compile_with_frozen(outputs, options, std::nullopt);
}

const std::vector<Tensor>& detail::frozen_variables(const Executable& executable) {
  return Access::state(executable)->engine->frozen();
}

Executable detail::compile_with_frozen(const std::vector<Tensor>& outputs, const CompileOptions& options,
                                       const std::optional<std::vector<Tensor>>& frozen) {
  return only_errors([&] {
    const auto engine = std::make_shared<Engine>(outputs, options, frozen);
    offer_memory(Access::driver(options.device), engine);
    auto executable =
        Access::make<Executable>(std::make_shared<ExecutableState>(ExecutableState{engine, Queue()}));
    const auto outcome = std::make_shared<Compilation::Outcome>();
    start(std::make_shared<Compilation>(executable, options, outcome), options);
    if (options.wait_for_completion) {
      outcome->done.wait(1);
      executable.wait_until_compiled();
      if (const std::optional<Error>& error = outcome->handler_error) throw Error(*error);
    }
    return executable;
  });
}

Outputs Executable::run(const NamedArrays& feeds, const OutputArrays& outputs) const {
  Engine& engine = *state_->engine;
  const TurnScope turn(engine.takes_turns());
  return only_errors([&] { return engine.run(engine.signature().check(feeds, outputs, {})); });
}

PlanSummary Executable::specialize(const InputShapes& shapes) const {
  return only_errors([&] {
    const std::shared_ptr<const Plan> plan = state_->engine->specialize(shapes);
    const Program& program = plan->program();
    if (program.shape_outputs != 0)
      fail("specialize: a shape depends on computed data, so shapes alone give no plan: run it instead");
    return PlanSummary{program.outputs, program.arena_bytes, program.steps.size(), to_string(program)};
  });
}

void Executable::specialize_range(const InputShapes& smallest, const InputShapes& largest) const {
  only_errors([&] {
    const std::vector<InputShapes> all = shapes_between(state_->engine->signature(), smallest, largest);
    specialize(smallest);
    specialize(largest);
    for (const InputShapes& shapes : all) {
      // The graph may not fit some of them, as when a length must be even.
      const std::optional<Error> error = attempt([&] { state_->engine->specialize(shapes); });
      if (error && error->kind() != ErrorKind::failed) throw Error(*error);
    }
  });
}

void Executable::wait_until_compiled() const {
  if (const std::optional<Error> error = state_->engine->compilation_error()) throw Error(*error);
}

std::size_t Executable::plan_count() const { return state_->engine->plan_count(); }
Graph Executable::graph() const { return state_->engine->graph(); }
const std::vector<Tensor>& Executable::inputs() const { return state_->engine->inputs(); }
const std::vector<Tensor>& Executable::outputs() const { return state_->engine->outputs(); }
const std::vector<Tensor>& Executable::updates() const { return state_->engine->options().updates; }
bool Executable::is_training() const { return *state_->engine->options().training; }
Device Executable::device() const { return state_->engine->device(); }

const Array& Outputs::operator[](std::size_t position) const {
  if (position >= size()) fail("there is no output {}: the run gave {}", position, size());
  return arrays_[position];
}

const Array& Outputs::operator[](std::string_view name) const {
  if (names_ == nullptr) fail("there is no output {}: the run gave 0", quote(name));
  return arrays_[find_output(*names_, name)];
}

}  // namespace plait
