#include <algorithm>

#include "backends/cuda/steps.hpp"
#include "ops/kernel_ops.hpp"

// `kernels/gru_team.cu` explains teams, cells and slices.
namespace plait::detail::cuda {
namespace {

/// Leaves each thread 255 registers, of which the weights should take the first number and may take the
/// second.
constexpr int64_t block_threads = 256;
constexpr int64_t preferred_weight_registers = 96;
constexpr int64_t max_weight_registers = 192;
constexpr int64_t max_cluster_blocks = 8;
constexpr int64_t max_cells_per_thread = 4;
constexpr int64_t counter_bytes = 128;

enum class Reach : std::uint8_t { block, cluster, grid };

/// How one direction's weights are spread over a team.
struct TeamShape {
  DType dtype;
  int64_t hidden;
  int64_t units;

  /// Slices times units, which is also the most units in a block.
  int64_t tiles() const { return is_half(dtype) ? block_threads / warp_size * 16 : block_threads; }
  int64_t slices() const { return tiles() / units; }
  int64_t slice_depth() const { return round_up(ceil_div(hidden, slices()), is_half(dtype) ? 32 : 4); }
  int64_t weight_registers() const { return 3 * slice_depth() / (is_half(dtype) ? 4 : 1); }
  int64_t blocks() const { return ceil_div(hidden, units); }
  int64_t sequence_multiple() const { return is_half(dtype) ? 8 : 1; }
  /// The lengths of a row of the mailbox and of the sums, padded so that fragments avoid bank conflicts.
  int64_t pitch() const {
    return round_up(std::max(slices() * slice_depth(), blocks() * units), 64) + (is_half(dtype) ? 32 : 0);
  }
  int64_t sum_pitch() const { return units + (is_half(dtype) ? 4 : 0); }

  Reach reach(const Hardware& hardware) const {
    if (blocks() == 1) return Reach::block;
    return hardware.has_clusters() && blocks() <= max_cluster_blocks ? Reach::cluster : Reach::grid;
  }
  /// Bounded by registers, and by the 99 KB of shared memory that every supported GPU gives a block.
  int64_t most_sequences(const Hardware& hardware) const {
    const int64_t in_shared_memory = is_half(dtype) ? 32 : reach(hardware) == Reach::cluster ? 12 : 16;
    return std::min(max_cells_per_thread * block_threads / units, in_shared_memory);
  }
  int64_t resident_teams(const Hardware& hardware) const {
    // Clusters cannot use the processors that are left over in each group of them.
    return hardware.processors * (reach(hardware) == Reach::cluster ? 7 : 8) / 8 / blocks();
  }
};

/// The fewest blocks whose registers hold the weights, or else as many as can be resident.
TeamShape choose_team(DType dtype, int64_t hidden, int64_t directions, const Hardware& hardware) {
  TeamShape team = {dtype, hidden, is_half(dtype) ? 16 : 8};
  while (team.units < std::min(team.tiles(), hidden)) {
    const TeamShape wider = {dtype, hidden, 2 * team.units};
    const bool is_too_many = team.blocks() * directions > hardware.processors;
    if (wider.weight_registers() > preferred_weight_registers && !is_too_many) break;
    team = wider;
  }
  return team;
}

/// Spreads a small team over more processors while `count` sequences leave them idle, which shortens a step.
TeamShape spread(TeamShape team, int64_t count, int64_t directions, const Hardware& hardware) {
  const int64_t most_teams = ceil_div(count, team.sequence_multiple()) * directions;
  while (team.units > warp_size && 2 * team.weight_registers() > preferred_weight_registers) {
    const TeamShape narrower = {team.dtype, team.hidden, team.units / 2};
    if (narrower.reach(hardware) != Reach::cluster || most_teams > narrower.resident_teams(hardware)) break;
    team = narrower;
  }
  return team;
}

std::string plan_source(const TeamShape& team, int64_t sequences, Reach reach, const GruCell& cell) {
  return format(
      "struct Plan {{\nusing T = {};\n"
      "static constexpr int hidden = {}, units = {}, blocks = {}, sequences = {}, slices = {}, slice_depth = "
      "{};\n"
      "static constexpr int pitch = {}, sum_pitch = {}, threads = {}, update_gate = {};\n"
      "static constexpr bool resident = {}, reverse = {}, reset_after = {}, flip_z = {};\n"
      "static constexpr Reach reach = Reach({});\n"
      "static constexpr Activation update = Activation({}), reset = Activation({}), output = "
      "Activation({});\n}};",
      team.dtype, team.hidden, team.units, team.blocks(), sequences, team.slices(), team.slice_depth(),
      team.pitch(), team.sum_pitch(), block_threads, cell.update_block(),
      team.weight_registers() <= max_weight_registers, cell.reverse, cell.reset_after, cell.flip_z,
      static_cast<int>(reach), static_cast<int>(cell.update), static_cast<int>(cell.reset),
      static_cast<int>(cell.output));
}

/// `timeline` is an operand that starts `[T,N,D]`. The last of the operation's `operands` is the lengths.
Launches loop_launches(const CallStep& step, const StepContext& context, const BufferView& timeline,
                       const BufferView& recurrent, std::size_t operands, bool is_gradient) {
  const int64_t count = timeline.window.shape[1];
  const int64_t directions = recurrent.window.shape[0];
  const TeamShape team =
      spread(choose_team(recurrent.dtype, recurrent.window.shape[2], directions, context.hardware), count,
             directions, context.hardware);
  const Reach reach = team.reach(context.hardware);

  const int64_t resident_teams = std::max<int64_t>(team.resident_teams(context.hardware) / directions, 1);
  const int64_t most_sequences = team.most_sequences(context.hardware);
  const int64_t waves = ceil_div(count, resident_teams * most_sequences);
  const int64_t sequences = round_up(ceil_div(count, resident_teams * waves), team.sequence_multiple());
  const int64_t teams = std::min(ceil_div(count, sequences), resident_teams) * directions;
  const int64_t mailbox_bytes = (is_gradient ? 6 : 2) * sequences * team.pitch() * bytes_in(team.dtype);
  const int64_t sums_bytes =
      (is_gradient ? 1 : 3) * team.slices() * sequences * team.sum_pitch() * bytes_in(f32);

  std::vector<BufferView> inputs = step.inputs;
  inputs.resize(operands);
  const std::string name(step.op->name);
  KernelWriter out(name, "gru.cu", std::max(3 * timeline.window.size(), recurrent.window.size()));
  out.declare(plan_source(team, sequences, reach, GruCell::of(step.attributes)));
  const std::string shape = join({out.index(timeline.window.shape[0]), out.index(count),
                                  std::to_string(directions), out.input(inputs.back().buffer, i64)});
  std::vector<std::string> arguments = {"{" + shape + "}", out.output(context.scratch, u8)};
  inputs.pop_back();
  for (const BufferView& input : inputs)
    arguments.push_back(input.buffer < 0 ? "Absent{}" : out.input(input));
  for (const BufferView& output : step.outputs)
    arguments.push_back(output.buffer < 0 ? "Absent{}" : out.output(output));
  out.call(name + "<Plan>", arguments);

  KernelLaunch loop =
      out.finish(teams * team.blocks(), block_threads, reach == Reach::cluster ? team.blocks() : 1);
  loop.cooperative = reach == Reach::grid;
  loop.source.shared_bytes = static_cast<unsigned>(sums_bytes + (loop.cooperative ? 0 : mailbox_bytes));
  if (!loop.cooperative) return {{std::move(loop)}};
  const int64_t scratch_bytes = teams * (counter_bytes + mailbox_bytes);
  return {{clear_launch(context.scratch, scratch_bytes, context.hardware), std::move(loop)}, scratch_bytes};
}

}  // namespace

bool has_gru_kernel(DType dtype, const Shape& recurrent, const Hardware& hardware) {
  return dtype != f64 && choose_team(dtype, recurrent[2], recurrent[0], hardware).blocks() * recurrent[0] <=
                             hardware.processors;
}

Launches gru_launches(const CallStep& step, const StepContext& context) {
  return loop_launches(step, context, step.inputs[0], step.inputs[1], 6, false);
}

Launches gru_gradient_launches(const CallStep& step, const StepContext& context) {
  return loop_launches(step, context, step.inputs[1], step.inputs[0], 8, true);
}

}  // namespace plait::detail::cuda
