#include <algorithm>

#include "backends/vulkan/kernels/instructions.hpp"
#include "backends/vulkan/kernels/steps.hpp"

namespace plait::detail::vulkan {
namespace {

/// A column sum gives this many neighbouring columns to neighbouring threads.
constexpr int64_t most_columns = 32;
/// A thread takes several runs at once only while its shader stays this short.
constexpr int64_t most_instructions = 1024;

/// A pass over memory, or a function, costs about as much as this many sums.
int64_t work_of(const Kernel& kernel) { return 8 * std::ssize(kernel.instructions); }

Launch elementwise_launch(const Kernel& kernel, const StepContext& context) {
  Shader shader(context, largest_index(kernel));
  const int64_t lanes = lanes_for(kernel, context), runs = kernel.rows() / lanes;
  // One load for each thread does not keep the memory busy.
  const int64_t chunks =
      runs >= 1 << 19 && 2 * lanes * std::ssize(kernel.instructions) <= most_instructions ? 2 : 1;
  const Value first =
      shader.as_index(shader.group()) * (chunks * group_threads) + shader.as_index(shader.thread());
  const Value count = shader.index(runs);
  const Shader::Unravel unravel = shader.unraveller(kernel.shape);
  shader.when(first < count, [&] {
    std::vector<Place> places = {{unravel(first * lanes)}};
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      const Value run = first + chunk * group_threads;
      places.push_back({unravel(pick(run < count, run, first) * lanes), run < count});
    }
    InstructionWriter(shader, kernel).write_all(places, lanes);
  });
  return shader.launch(ceil_div(runs, chunks * group_threads),
                       chunks * lanes * group_threads * work_of(kernel));
}

/// A group takes some rows, and `members` of its threads share each. In a column sum, a thread's lanes are
/// rows of their own.
class Reduction {
 public:
  Reduction(Shader& shader, const Kernel& kernel, const StepContext& context, bool is_in_each_group)
      : kernel_(kernel),
        shader_(shader),
        lanes_(lanes_for(kernel, context, kernel.columns_are_contiguous ? 4 : half_lanes)),
        row_lanes_(kernel.columns_are_contiguous ? lanes_ : 1),
        runs_(kernel.extent() * row_lanes_ / lanes_) {
    const int64_t columns =
        std::min(power_of_two_above(kernel.rows() / lanes_), most_columns / (lanes_ > 1 ? 2 : 1));
    const int64_t most = group_threads / (kernel.columns_are_contiguous ? columns : 1);
    // What a thread should fold by itself, before it is worth another thread and a barrier.
    const int64_t own_runs = lanes_ > row_lanes_ ? 4 : 16;
    // Powers of four make half as many variants.
    while (members_ < most && members_ * own_runs < runs_) members_ = std::min(4 * members_, most);
    if (is_in_each_group) members_ = group_threads;
    teams_ = group_threads / members_;
    if (lanes_ > 1) {
      const int64_t room = most_instructions / lanes_ / std::ssize(kernel.instructions);
      chunks_ = std::clamp<int64_t>(std::min(ceil_div(runs_, members_), room), 1, 4);
    }
  }

  int64_t group_rows() const { return teams_ * row_lanes_; }

  /// Gives the number of passes.
  int64_t write(Value group) {
    const Value thread = shader_.thread();
    member_ = kernel_.columns_are_contiguous ? thread / teams_ : thread & (members_ - 1);
    const Value team = kernel_.columns_are_contiguous ? thread & (teams_ - 1) : thread / members_;
    const Value row = (shader_.as_index(group) * teams_ + shader_.as_index(team)) * row_lanes_;
    // Threads past the last row repeat the first, since they must reach the same barriers and pass its
    // checks.
    has_row_ = row < shader_.index(kernel_.rows());
    const Coordinates at =
        shader_.unraveller(std::span(kernel_.shape).first(kernel_.kept_rank()))(pick(has_row_, row, 0));
    const std::vector<Phase> phases = split_into_phases(kernel_, !holds_row());
    for (const Phase& phase : phases) {
      writer_.write(phase.row_instructions, {{at, has_row_ & same(member_, 0)}}, row_lanes_);
      if (!phase.element_instructions.empty()) write_pass(phase.element_instructions, at);
    }
    return std::ssize(phases);
  }

 private:
  /// Whether a row stays in its members' registers from pass to pass.
  bool holds_row() const { return lanes_ > 1 && chunks_ * members_ >= runs_; }

  void write_pass(const std::vector<int>& instructions, const Coordinates& row) {
    std::map<int, std::vector<Slot>> totals;
    for (const int index : instructions) {
      const Instruction& own = kernel_.instructions[index];
      for (int64_t lane = 0; own.kind == Instruction::Kind::reduce && lane < row_lanes_; ++lane)
        totals[index].push_back(
            shader_.variable(shader_.constant(reduction_identity(own.op, own.dtype), held_as(own.dtype))));
    }
    const Value count = shader_.index(runs_);
    const auto take_runs = [&](Value first) {
      const Shader::Unravel unravel = shader_.unraveller(std::span(kernel_.shape).last(kernel_.reduced_rank));
      std::vector<Place> places;
      Values are_inside;
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const Value run = first + chunk * members_, is_inside = are_inside.emplace_back(run < count);
        places.push_back(
            {joined(row, unravel(pick(is_inside, run, 0) * (lanes_ / row_lanes_))), has_row_ & is_inside});
      }
      writer_.write(instructions, places, lanes_);
      for (const auto& [index, sums] : totals) accumulate(kernel_.instructions[index], sums, are_inside);
    };
    if (holds_row()) {
      take_runs(shader_.as_index(member_));
    } else {
      shader_.for_range(shader_.as_index(member_), count, chunks_ * members_, take_runs);
    }
    for (const auto& [index, sums] : totals)
      writer_.values[index] = fold_members(kernel_.instructions[index], sums);
  }

  static Value fold(const Instruction& reduction, Value a, Value b) {
    return compute(reduction.op, a.type, a, b);
  }

  void accumulate(const Instruction& reduction, const std::vector<Slot>& sums,
                  const Values& are_inside) const {
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (int64_t row = 0; row < row_lanes_; ++row) {
        const Value before = sums[row].get();
        Value total = before;
        for (int64_t lane = row; lane < lanes_; lane += row_lanes_)
          total = fold(reduction, total, writer_.value(reduction.operands[0], chunk * lanes_ + lane));
        sums[row].set(pick(are_inside[chunk], total, before));
      }
    }
  }

  /// Every member gets the same results, in at most two rounds of sixteen.
  Values fold_members(const Instruction& reduction, const std::vector<Slot>& sums) {
    const int64_t apart = kernel_.columns_are_contiguous ? teams_ : 1;
    const DType type = sums[0].type, bits = unsigned_type(type);
    Values totals = values_of(sums);
    for (int64_t done = 1; done < members_; done *= 16) {
      if (!shared_.contains(bits))
        shared_.emplace(bits, shader_.array(bits, row_lanes_ * group_threads, true));
      const auto slot = [&](int64_t row, Value thread) {
        return shared_.at(bits)[thread + row * group_threads];
      };
      for (int64_t row = 0; row < row_lanes_; ++row) slot(row, shader_.thread()).set(totals[row].as(bits));
      shader_.barrier();
      const int64_t count = std::min<int64_t>(16, members_ / done);
      const Value first = shader_.thread() & ~((count - 1) * done * apart);
      for (int64_t row = 0; row < row_lanes_; ++row) {
        totals[row] = slot(row, first).get().as(type);
        for (int64_t i = 1; i < count; ++i)
          totals[row] = fold(reduction, totals[row], slot(row, first + i * done * apart).get().as(type));
      }
      shader_.barrier();
    }
    for (Value& total : totals) total = rounded(total, reduction.dtype);
    return totals;
  }

  const Kernel& kernel_;
  Shader& shader_;
  InstructionWriter writer_{shader_, kernel_};
  /// A row is `runs_` runs of lanes, of which a member takes `chunks_` at a time.
  int64_t lanes_, row_lanes_, runs_, chunks_ = 1, members_ = 1, teams_ = 0;
  Value member_, has_row_;
  std::map<DType, Slot> shared_;
};

}  // namespace

Launch fused_launch(const Kernel& kernel, const StepContext& context) {
  if (kernel.reduced_rank == 0) return elementwise_launch(kernel, context);
  Shader shader(context, largest_index(kernel));
  Reduction reduction(shader, kernel, context, false);
  const int64_t passes = reduction.write(shader.group()), rows = reduction.group_rows();
  return shader.launch(ceil_div(kernel.rows(), rows), rows * kernel.extent() * work_of(kernel) * passes);
}

void write_in_each_group(Shader& shader, const Kernel& kernel, const StepContext& context) {
  if (kernel.reduced_rank > 0) {
    Reduction(shader, kernel, context, true).write(shader.constant(0.0, i32));
    return;
  }
  const int64_t lanes = lanes_for(kernel, context);
  shader.for_range(
      shader.as_index(shader.thread()) * lanes, shader.index(kernel.rows()), group_threads * lanes,
      [&](Value first) {
        InstructionWriter(shader, kernel).write_all({{shader.unraveller(kernel.shape)(first)}}, lanes);
      });
}

int64_t reduction_parts(int64_t rows, int64_t extent, bool columns_are_contiguous) {
  constexpr int64_t groups_to_fill = 256, longest_loop = 1024;
  const int64_t columns = columns_are_contiguous ? std::min(rows, most_columns) : 1,
                members = group_threads / columns;
  if (extent <= 256 * members) return 1;
  return std::max(ceil_div(extent, longest_loop * members),
                  std::min(groups_to_fill / ceil_div(rows, columns), extent / (64 * members)));
}

}  // namespace plait::detail::vulkan
