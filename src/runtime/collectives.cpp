#include "runtime/collectives.hpp"

#include <algorithm>
#include <deque>

#include "backends/cuda/driver/nccl.hpp"
#include "compiler/schedule/collectives.hpp"
#include "core/process/cancellation.hpp"
#include "ir/graph_data.hpp"
#include "ranks/world.hpp"
#include "runtime/control_flow.hpp"
#include "runtime/host_relay.hpp"

namespace plait::detail {
namespace {

/// Either a collective, or other steps.
struct Piece {
  const Step* collective = nullptr;
  std::unique_ptr<LoadedProgram> work;
  /// How many collectives must be complete before the work starts.
  int awaited = 0;
  /// Whether it is too late to cancel: a variable is written, or the other ranks could no longer be told.
  bool must_finish = false;
};

Job job_for(const Step& step, Transport* transport, bool is_host) {
  const auto& call = std::get<CallStep>(step.work);
  const BufferView& source = call.inputs[0];
  const auto kind = call.attributes.choice<CollectiveKind>("kind");
  const int root = static_cast<int>(call.attributes.integer("root"));
  const std::array<std::string, 5> names = {"a sum", format("a sum for rank {}", root), "a scattered sum",
                                            "a gather", format("a broadcast from rank {}", root)};
  const std::string text = format("{} of {} on the {}", names.at(static_cast<int>(kind)),
                                  call.attributes.text("subject"), is_host ? "CPU" : "GPU");
  const int64_t count = std::min(source.window.size(), call.outputs[0].window.size());
  return {.intent = {Intent::Kind::work, text},
          .transport = transport,
          .collective = {kind, source.dtype, count, root}};
}

/// When the plan is made, so that it fails alike on every rank, and before any memory is taken.
void check_size_between_hosts(const Step& step) {
  const auto& call = std::get<CallStep>(step.work);
  const int64_t count = std::max(call.inputs[0].window.size(), call.outputs[0].window.size());
  if (const int64_t most = World::get().hosts().most_elements(); count > most)
    throw step.origin->error(format("MPI moves at most {} elements at once, got {}", most, count));
}

bool holds_collectives(const GraphData& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.is_one_of(
               {Op::all_reduce, Op::all_gather, Op::reduce_scatter, Op::broadcast_from, Op::sharded_top_k}) ||
           std::ranges::any_of(node.subgraphs,
                               [](const Subgraph& body) { return holds_collectives(*body.graph); });
  });
}

class CollectiveRunner final : public Runner {
 public:
  CollectiveRunner(const std::vector<Piece>& pieces, Transport* transport, bool is_host) : pieces_(pieces) {
    for (const Piece& piece : pieces) {
      runners_.push_back(piece.work ? piece.work->make_runner() : nullptr);
      if (piece.work) continue;
      steps_.push_back(piece.collective);
      jobs_.push_back(job_for(*piece.collective, transport, is_host));
    }
  }

  void run(std::span<std::byte* const> addresses) override {
    Batch batch;
    try {
      run_pieces(addresses, batch);
    } catch (const std::exception& error) {
      // The other ranks hear of it in place of the next collective, and fail their runs too.
      Job apology{.intent = {Intent::Kind::failure, error.what()}};
      if (batch.submitted < std::ssize(jobs_)) world_.submit(apology, batch, false);
      world_.wait(batch, batch.submitted);
      throw;
    }
    world_.wait(batch, batch.submitted);
    if (batch.error) throw steps_[batch.failed]->origin->error(*batch.error);
  }

 private:
  void run_pieces(std::span<std::byte* const> addresses, Batch& batch) {
    check_cancelled();
    for (std::size_t index = 0; index < pieces_.size(); ++index) {
      if (runners_[index]) {
        if (!world_.wait(batch, pieces_[index].awaited)) return;
        std::optional<Uncancellable> finishing;
        if (pieces_[index].must_finish) finishing.emplace();
        if (index != 0) check_cancelled();
        runners_[index]->run(addresses);
        continue;
      }
      const auto& call = std::get<CallStep>(pieces_[index].collective->work);
      Job& job = jobs_[batch.submitted];
      job.collective.source = addresses[call.inputs[0].buffer];
      job.collective.destination = addresses[call.outputs[0].buffer];
      // With nothing to do meanwhile, this thread performs it, which is sooner than waking another.
      const Piece* next = index + 1 < pieces_.size() ? &pieces_[index + 1] : nullptr;
      world_.submit(job, batch, next != nullptr && next->work && next->awaited <= batch.submitted);
    }
  }

  World& world_ = World::get();
  const std::vector<Piece>& pieces_;
  std::vector<std::unique_ptr<Runner>> runners_;
  std::vector<const Step*> steps_;
  std::vector<Job> jobs_;
};

class LoadedWithCollectives final : public LoadedProgram {
 public:
  LoadedWithCollectives(const Program& program, WeightStore& weights) : processor_(*weights.processor()) {
    const int count = static_cast<int>(program.steps.size());
    // For a collective, how many there are up to and including it.
    std::vector<int> numbers(count);
    int started = 0;
    int awaited = 0;
    int first = 0;
    const auto collectives = std::ranges::count_if(program.steps, is_collective);
    const auto cancellable = static_cast<int>(cancellable_steps(program));
    const auto end_stretch = [&](int last) {
      if (first == last) return;
      const Program& stretch = stretches_.emplace_back(excerpt(program, first, last));
      const bool is_late = started == collectives || first >= cancellable;
      pieces_.push_back({nullptr, load_program(stretch, weights), awaited,
                         is_late && std::ranges::none_of(stretch.steps, is_hosted)});
      first = last;
    };
    for (int index = 0; index < count; ++index) {
      const Step& step = program.steps[index];
      if (is_collective(step)) {
        if (!uses_nccl()) check_size_between_hosts(step);
        end_stretch(index);
        ++first;
        numbers[index] = ++started;
        pieces_.push_back({&step});
        continue;
      }
      // A collective can fail the run, and a failed run must leave the variables alone.
      const auto is_variable = [&](int buffer) {
        return program.buffers[buffer].role == Buffer::Role::variable;
      };
      int needed = std::ranges::any_of(step.writes, is_variable) ? started : awaited;
      for (const int earlier : step.after) needed = std::max(needed, numbers[earlier]);
      if (needed > awaited) end_stretch(index);
      awaited = needed;
    }
    end_stretch(count);
  }

  std::unique_ptr<Runner> make_runner() const override {
    const bool is_host = processor_.device.is_host();
    Transport& transport = is_host ? World::get().hosts()
                                   : (uses_nccl() ? cuda::nccl_transport : host_relay)(processor_.driver());
    return std::make_unique<CollectiveRunner>(pieces_, &transport, is_host);
  }

 private:
  bool uses_nccl() const { return processor_.device.name().starts_with("cuda"); }

  const Processor& processor_;
  std::deque<Program> stretches_;
  std::vector<Piece> pieces_;
};

}  // namespace

bool meets_other_ranks(const Source& source) { return holds_collectives(*source.graph); }

std::unique_ptr<LoadedProgram> load_with_collectives(const Program& program, WeightStore& weights) {
  return std::make_unique<LoadedWithCollectives>(program, weights);
}

}  // namespace plait::detail
