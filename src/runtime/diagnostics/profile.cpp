// Times a plan by loading each of its steps as a program of its own, which every back end can run.
#include <algorithm>
#include <chrono>
#include <deque>

#include "plait/diagnostics.hpp"
#include "runtime/control_flow.hpp"
#include "runtime/executable_state.hpp"
#include "runtime/invocation.hpp"

namespace plait {

using namespace detail;

namespace {

class StepwiseRunner final : public Runner {
 public:
  StepwiseRunner(const Program& program, WeightStore& weights) {
    for (int step = 0; step < std::ssize(program.steps); ++step) {
      Piece& piece = pieces_.emplace_back(excerpt(program, step, step + 1));
      piece.loaded = load_program(piece.program, weights);
      piece.runner = piece.loaded->make_runner();
    }
  }

  void run(std::span<std::byte* const> addresses) override {
    using Clock = std::chrono::steady_clock;
    for (Piece& piece : pieces_) {
      const Clock::time_point start = Clock::now();
      piece.runner->run(addresses);
      piece.seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  }

  /// Leaves out the first run.
  double median_seconds(std::size_t step) const {
    std::vector<double> seconds = part(pieces_[step].seconds, 1);
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2];
  }

 private:
  struct Piece {
    explicit Piece(Program step) : program(std::move(step)) {}

    Program program;
    std::unique_ptr<LoadedProgram> loaded;
    std::unique_ptr<Runner> runner;
    std::vector<double> seconds;
  };

  std::deque<Piece> pieces_;
};

/// Adds up the work of one step.
class Estimate {
 public:
  Estimate(const Program& program, StepProfile& profile) : program_(program), profile_(profile) {}

  void operator()(const FusedStep& fused) {
    for (const Kernel& kernel : fused.kernels) add(kernel);
    const Kernel& first = fused.kernels[0];
    profile_.description = format("{} {}", first.reduced_rank == 0 ? "fused" : "reduce", first.shape);
    if (fused.kernels.size() > 1) profile_.description += format(" and {} like it", fused.kernels.size() - 1);
  }

  void operator()(const ContractionStep& product) {
    ContractionStep::for_each_kernel(product, [&](const Kernel& kernel) { add(kernel); });
    touch(product.a.buffer, product.batches() * product.rows() * product.depth(), product.dtype);
    touch(product.b.buffer, product.batches() * product.columns() * product.depth(), product.dtype);
    profile_.operations += 2.0 * product.epilogue.rows() * product.depth();
    profile_.description = format("contract {} depth {}", product.epilogue.shape, product.depth());
  }

  void operator()(const CallStep& call) {
    for (const BufferView& view : joined(call.inputs, call.outputs))
      touch(view.buffer, view.window.size(), view.dtype);
    profile_.description = format("{} {}", call.op->name(), call.outputs.at(0).window.shape);
  }

 private:
  void touch(int buffer, int64_t elements, DType dtype) {
    if (buffer >= 0)
      profile_.bytes += std::min<std::size_t>(elements * size_of(dtype), program_.buffers[buffer].bytes);
  }

  void add(const Kernel& kernel) {
    using Kind = Instruction::Kind;
    for (const Instruction& instruction : kernel.instructions) {
      const bool runs_per_row = instruction.per_row && instruction.kind != Kind::reduce;
      const int64_t count = kernel.rows() * (runs_per_row ? 1 : kernel.extent());
      if (instruction.kind == Kind::compute || instruction.kind == Kind::reduce)
        profile_.operations += count * (instruction.op == ScalarOp::fma ? 2.0 : 1.0);
      if (instruction.access < 0) continue;
      const KernelAccess& access = kernel.accesses[instruction.access];
      int64_t distinct = 1;
      for (std::size_t axis = 0; axis < kernel.shape.size(); ++axis)
        distinct *= access.strides[axis] != 0 ? kernel.shape[axis] : 1;
      touch(access.buffer, instruction.kind == Kind::gather ? count : distinct, instruction.dtype);
    }
  }

  const Program& program_;
  StepProfile& profile_;
};

}  // namespace

std::vector<StepProfile> profile(const Executable& executable, const NamedArrays& feeds,
                                 const ProfileOptions& options) {
  if (options.runs < 1) fail("profile: runs must be 1 or more, got {}", options.runs);
  Engine& engine = *Access::state(executable)->engine;
  std::vector<StepProfile> steps;
  const auto time_stage = [&](const Plan& plan, const Arguments& arguments) {
    Arena arena;
    Frame frame;
    Invocation invocation(plan, arguments, make_outputs(plan, engine.signature(), arguments), frame, arena);
    auto owned = std::make_unique<StepwiseRunner>(plan.program(), engine.weights());
    const StepwiseRunner& runner = *owned;
    frame.runner = std::move(owned);
    for (int64_t run = 0; run <= options.runs; ++run) invocation.run_locked();

    for (int index = 0; index < std::ssize(plan.program().steps); ++index) {
      const Step step = plan.program().spelled_out(index);
      StepProfile found{
          .name = step.origin->name, .site = step.origin->site, .seconds = runner.median_seconds(index)};
      std::visit(Estimate(plan.program(), found), step.work);
      steps.push_back(std::move(found));
    }
    return invocation.outputs();
  };
  Specialization progress;
  engine.run_in_stages(engine.signature().check(feeds, {}, {}), time_stage, progress);
  return steps;
}

}  // namespace plait
