#include "runtime/engine.hpp"

#include <algorithm>

#include "backends/cpu/backend.hpp"
#include "core/process/exit_guard.hpp"
#include "runtime/attempt.hpp"
#include "runtime/caches.hpp"
#include "runtime/collectives.hpp"
#include "runtime/devices.hpp"
#include "runtime/trip_runner.hpp"

namespace plait::detail {
namespace {

BackendOptions backend_options(const CompileOptions& options) {
  if (options.threads < 0) fail("compile: threads must be 0 or more, got {}", options.threads);
  return {options.threads != 0 ? options.threads : cpu::available_threads(), options.deterministic,
          options.allow_tf32};
}

std::size_t plan_capacity(const CompileOptions& options) {
  if (options.max_plans < 1) fail("compile: max_plans must be 1 or more, got {}", options.max_plans);
  return options.max_plans;
}

}  // namespace

Engine::Engine(const std::vector<Tensor>& outputs, const CompileOptions& options,
               const std::optional<std::vector<Tensor>>& frozen)
    : source_(capture(outputs, options.updates, options.training, frozen)),
      takes_turns_(meets_other_ranks(source_)),
      graph_((outputs.empty() ? options.updates : outputs).front().graph()),
      outputs_(outputs),
      options_{.updates = options.updates,
               .device = options.device,
               .threads = options.threads,
               .training = source_.training,
               .deterministic = options.deterministic,
               .allow_tf32 = options.allow_tf32,
               .max_plans = options.max_plans},
      signature_(source_, graph_, outputs),
      weights_(WeightStore::shared(options.device, backend_options(options))),
      open_plans_(source_, options_, *weights_),
      plans_(plan_capacity(options)) {
  for (const Source::Input& input : source_.inputs) inputs_.push_back(graph_.tensor(input.name));
}

void Engine::compile(std::vector<InputShapes> shapes) {
  finish_compiling(attempt([&] {
    if (shapes.empty() && signature_.is_static()) shapes.emplace_back();
    for (const InputShapes& entry : shapes) plan_ahead(entry);
  }));
}

void Engine::finish_compiling(std::optional<Error> error) {
  compilation_error_ = std::move(error);
  compiled_.signal(1);
}

bool Engine::await_compilation() const {
  if (compiled_.value() != 0) return true;
  if (generation_ != fork_generation()) return false;
  compiled_.wait(1);
  return true;
}

std::optional<Error> Engine::compilation_error() const {
  if (await_compilation()) return compilation_error_;
  return Error("compile: the process was forked during the compilation, which goes on only in the parent");
}

void Engine::reclaim() {
  arenas_.clear();
  if (const std::shared_ptr<const Plan> latest = plans_.keep_only_latest()) latest->frames().clear();
  open_plans_.keep_only_latest();
}

std::shared_ptr<const Plan> Engine::specialize(const InputShapes& shapes) {
  await_compilation();
  return plan_ahead(shapes);
}

std::shared_ptr<const Plan> Engine::plan_ahead(const InputShapes& shapes) {
  Specialization specialization{signature_.check(shapes)};
  specialization.contents.resize(source_.inputs.size());
  PlanCache::Key key;
  for (const Shape& shape : specialization.shapes) key.insert(key.end(), shape.begin(), shape.end());
  std::shared_ptr<const Plan> plan = find_or_make(key, specialization);
  if (can_run(device())) plan->warm_up();
  return plan;
}

std::shared_ptr<const Plan> Engine::plan_for(const Arguments& arguments, Specialization specialization) {
  await_compilation();
  // Ranks are fixed and shapes give the size of contents, so the parts of a key need no separators.
  PlanCache::Key key;
  key.reserve(max_rank);
  for (std::size_t index = 0; index < source_.inputs.size(); ++index) {
    const Array& input = arguments.inputs[index];
    key.insert(key.end(), input.shape().begin(), input.shape().end());
    if (!source_.inputs[index].decides_shape) continue;
    const Array contents = input.to(Device()).copy();
    key.insert(key.end(), reinterpret_cast<const std::uint8_t*>(contents.data()),
               reinterpret_cast<const std::uint8_t*>(contents.data()) + contents.resource_size());
    specialization.contents.resize(index);
    specialization.contents.emplace_back(contents);
  }
  for (const Arguments::BoundVariable& bound : arguments.variables) {
    key.push_back(reinterpret_cast<std::intptr_t>(bound.variable));
    specialization.bound_variables.push_back(bound.variable);
  }
  for (const Ints& lengths : specialization.computed_shapes) key = joined(std::move(key), Ints{-1}, lengths);
  if (!specialization.fed_back.empty())
    key = joined(std::move(key), Ints{-2, specialization.offered_room}, specialization.fed_back);
  if (std::shared_ptr<const Plan> plan = plans_.find(key)) return plan;

  for (const Array& input : arguments.inputs) specialization.shapes.push_back(input.shape());
  specialization.contents.resize(arguments.inputs.size());
  return find_or_make(key, specialization);
}

std::shared_ptr<const Plan> Engine::find_or_make(const PlanCache::Key& key,
                                                 const Specialization& specialization) {
  return plans_.find_or_make(key, [&] {
    require_usable(device());
    std::optional<ExitGuard> in_libraries;
    if (!device().is_host()) in_libraries.emplace();
    return open_plans_.instance_for(specialization);
  });
}

Outputs Engine::run(Arguments arguments, Start start) {
  Specialization specialization;
  if (weights_->processor()->backend->optimizes()) find_fed_back(arguments, device(), specialization);
  const std::shared_ptr<const Plan> plan = plan_for(arguments, specialization);
  if (plan->program().shape_outputs == 0)
    return run_with_caches(*plan, std::move(arguments), start, specialization);
  const StageRunner run_stage = [&](const Plan& stage, Arguments own) {
    return run_with_caches(stage, std::move(own), &Invocation::run_locked, specialization);
  };
  return start == &Invocation::run ? run_in_stages(std::move(arguments), run_stage, specialization)
                                   : take_stages(std::move(arguments), run_stage, specialization);
}

Outputs Engine::run_with_caches(const Plan& plan, Arguments arguments, Start start,
                                const Specialization& progress) {
  const Program& program = plan.program();
  if (program.caches.empty() || !arguments.outputs.empty())
    return run_plan(plan, std::move(arguments), start);
  if (!program.appends_in_place)
    return with_finished_caches(program, signature_, run_plan(plan, std::move(arguments), start));
  if (CacheClaim claim(program, arguments); claim.holds()) {
    claim.give_rooms(arguments);
    const Outputs outputs = run_plan(plan, std::move(arguments), start);
    claim.keep();
    return with_finished_caches(program, signature_, outputs);
  }
  Specialization copying = progress;
  copying.offered_room = no_room;
  const std::shared_ptr<const Plan> other = plan_for(arguments, std::move(copying));
  return run_with_caches(*other, std::move(arguments), start, progress);
}

Outputs Engine::run_plan(const Plan& plan, Arguments arguments, Start start) {
  // Before the loans, so that an arena that is larger than this plan needs can give way to them.
  Outputs outputs = make_outputs(plan, signature_, arguments);
  const Pool<Frame>::Loan frame(plan.frames());
  const Pool<Arena>::Loan arena(arenas_);
  // Few enough that the shapes of a loop soon get all the speed that there is.
  constexpr int passing_runs = 4;
  if (!(*frame).runner && (!signature_.is_static() || arguments.inputs.size() > inputs_.size()))
    (*frame).passing_runs = passing_runs;
  Invocation invocation(plan, std::move(arguments), std::move(outputs), *frame, *arena);
  (invocation.*start)();
  return std::move(invocation.outputs());
}

Outputs Engine::run_in_stages(Arguments arguments, const StageRunner& run_stage, Specialization& progress) {
  // The first compilation may be waiting for these locks. And which variables the last stage writes is not
  // known until it is planned.
  await_compilation();
  std::vector<Plan::SharedVariable> variables;
  for (const std::shared_ptr<Variable>& variable : source_.variables) {
    if (std::ranges::count(arguments.variables, variable.get(), &Arguments::BoundVariable::variable) == 0)
      variables.push_back({variable.get(), source_.writes});
  }
  std::ranges::sort(variables, {}, &Plan::SharedVariable::variable);
  const VariableLocks locks(variables);
  return take_stages(std::move(arguments), run_stage, progress);
}

Outputs Engine::take_stages(Arguments arguments, const StageRunner& run_stage, Specialization& progress) {
  while (true) {
    const std::shared_ptr<const Plan> plan = plan_for(arguments, progress);
    const int shape_outputs = plan->program().shape_outputs;
    if (shape_outputs == 0) return run_stage(*plan, std::move(arguments));
    const Outputs outputs = run_stage(*plan, {arguments.inputs, {}, arguments.variables});
    arguments.inputs.insert(arguments.inputs.end(), outputs.begin() + shape_outputs, outputs.end());
    const std::span<const Array> deciding(outputs.begin(), shape_outputs);
    Ints& lengths = progress.computed_shapes.emplace_back();
    if (const TripRunner* loop = plan->loop()) {
      arguments.inputs =
          joined(std::move(arguments.inputs), loop->run(deciding, arguments.variables, lengths));
    } else {
      for (const Array& output : deciding) lengths = joined(std::move(lengths), output.to_vector<int64_t>());
    }
  }
}

}  // namespace plait::detail
