// Passes over a list of steps.
#include <algorithm>
#include <bit>

#include "compiler/program/instance.hpp"
#include "compiler/schedule/fusion.hpp"
#include "ops/build.hpp"

namespace plait::detail {
namespace {

using Kind = Instruction::Kind;

std::vector<OpenKernel*> kernels_of(OpenStep& step) {
  std::vector<OpenKernel*> kernels;
  const auto add = [&](OpenKernel& kernel) { kernels.push_back(&kernel); };
  if (auto* fused = std::get_if<OpenFusedStep>(&step.work)) std::ranges::for_each(fused->kernels, add);
  if (auto* product = std::get_if<OpenContraction>(&step.work))
    OpenContraction::for_each_kernel(*product, add);
  return kernels;
}

bool is_whole_copy(const OpenStep& step, int source, int destination, const Length& bytes) {
  const auto* fused = std::get_if<OpenFusedStep>(&step.work);
  if (fused == nullptr || step.reads != std::vector{source} || step.writes != std::vector{destination})
    return false;
  const OpenKernel& kernel = fused->kernels[0];
  const auto is_in_order = [&](const OpenAccess& access) {
    return OpenWindow{kernel.shape, access.strides, access.offset}.is_whole(kernel.rows());
  };
  return kernel.instructions.size() == 2 && kernel.rows() * size_of(kernel.instructions[0].dtype) == bytes &&
         std::ranges::all_of(kernel.accesses, is_in_order);
}

/// Whether the step reads `old_buffer` only at the very elements that it is about to store to `new_buffer`.
bool overwrites_elementwise(const OpenStep& step, int old_buffer, int new_buffer) {
  const OpenKernel& kernel = std::get<OpenFusedStep>(step.work).kernels[0];
  const auto touches = [&](const Instruction& instruction, int buffer) {
    return instruction.access >= 0 && kernel.accesses[instruction.access].buffer == buffer;
  };
  const Instruction& store = *std::ranges::find_if(kernel.instructions, [&](const Instruction& any) {
    return any.kind == Kind::store && touches(any, new_buffer);
  });
  const OpenAccess& target = kernel.accesses[store.access];
  return kernel.reduced_rank == 0 && store.operands[1] < 0 &&
         std::ranges::all_of(
             kernel.instructions,
             [&](const Instruction& load) {
               return !touches(load, old_buffer) ||
                      (load.kind == Kind::load && size_of(load.dtype) == size_of(store.dtype) &&
                       kernel.accesses[load.access] == OpenAccess{old_buffer, target.strides, target.offset});
             });
}

/// After a renaming, two accesses may have become one.
void share_equal_accesses(OpenKernel& kernel) {
  std::vector<OpenAccess> distinct;
  for (Instruction& instruction : kernel.instructions) {
    if (instruction.access < 0) continue;
    const OpenAccess& access = kernel.accesses[instruction.access];
    instruction.access = static_cast<int>(std::ranges::find(distinct, access) - distinct.begin());
    if (instruction.access == std::ssize(distinct)) distinct.push_back(access);
  }
  kernel.accesses = std::move(distinct);
}

bool shares_any(const std::vector<int>& a, const std::vector<int>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

bool have_equal_code(const OpenProgram& program, const OpenStep& a, const OpenStep& b) {
  const auto* first = std::get_if<OpenFusedStep>(&a.work);
  const auto* second = std::get_if<OpenFusedStep>(&b.work);
  if (first == nullptr || second == nullptr) return false;
  const auto is_variable = [&](const OpenAccess& access) {
    return access.buffer >= 0 && program.buffers[access.buffer].role == Buffer::Role::variable;
  };
  const OpenKernel& x = first->kernels[0];
  const OpenKernel& y = second->kernels[0];
  // 0 and -0 compare equal, but are different constants.
  const auto same = [](const Instruction& p, const Instruction& q) {
    return p == q &&
           std::signbit(scalar_as<double>(p.constant)) == std::signbit(scalar_as<double>(q.constant));
  };
  return x.shape.size() == 1 && y.shape.size() == 1 &&
         std::ranges::equal(x.instructions, y.instructions, same) &&
         std::ranges::equal(x.accesses, y.accesses, [&](const OpenAccess& p, const OpenAccess& q) {
           return p.strides == q.strides && p.index_stride == q.index_stride &&
                  is_variable(p) == is_variable(q);
         });
}

/// Calls `visit(buffer, is_written)` for each mention of a buffer, which it may change.
void for_each_buffer(OpenStep& step, const std::function<void(int&, bool)>& visit) {
  const auto mention = [&](int& buffer, bool is_written) {
    if (buffer >= 0) visit(buffer, is_written);
  };
  for (OpenKernel* kernel : kernels_of(step)) {
    for (const Instruction& instruction : kernel->instructions) {
      if (instruction.access >= 0)
        mention(kernel->accesses[instruction.access].buffer, instruction.kind == Kind::store);
    }
  }
  if (auto* contraction = std::get_if<OpenContraction>(&step.work)) {
    mention(contraction->a.buffer, false);
    mention(contraction->b.buffer, false);
  } else if (auto* call = std::get_if<OpenCall>(&step.work)) {
    for (OpenView& input : call->inputs) mention(input.buffer, false);
    for (OpenView& output : call->outputs) mention(output.buffer, true);
  }
}

OpenStep copy_step(int source, int destination, const TensorType& type, const Target& target) {
  const OpenView from{source, type.dtype, OpenWindow::dense(type.lengths())};
  const OpenView to{destination, type.dtype, from.window};
  OpenStep step{.work = OpenFusedStep{{copy_kernel(from, to)}}};
  if (!target.optimizes()) step.work = OpenCall{.op = &find_op(Op::copy), .inputs = {from}, .outputs = {to}};
  summarize(step);
  return step;
}

/// The last step that starts a long stretch of work, apart from the writes themselves; or -1. A run cannot be
/// cancelled once it has written a variable, so no write may come before it.
int last_long_work(const OpenProgram& program, const std::vector<Commit>& commits, const Target& target) {
  constexpr double longest_wait_seconds = 0.25;
  // Guessing costs as much as loading the step, and a step on so little memory is over in a moment.
  constexpr int64_t least_bytes = 256 << 10;
  std::vector<bool> is_staged(program.buffers.size());
  for (const Commit& commit : commits) is_staged[commit.staged] = commit.write->variable != nullptr;
  const auto writes_variable = [&](const OpenStep& step) {
    return std::ranges::any_of(step.writes, [&](int buffer) -> bool { return is_staged[buffer]; });
  };
  const auto first_write = std::ranges::find_if(program.steps, writes_variable) - program.steps.begin();
  double seconds = 0;
  for (auto index = std::ssize(program.steps); index-- > first_write;) {
    const OpenStep& step = program.steps[index];
    const auto* fused = std::get_if<OpenFusedStep>(&step.work);
    const auto* call = std::get_if<OpenCall>(&step.work);
    const bool is_update = fused != nullptr && fused->kernels[0].reduced_rank == 0 && writes_variable(step);
    const bool is_runtimes = call != nullptr && (call->is_hosted() || call->op->id == Op::collective);
    Length bytes = 0;
    for (const int buffer : joined(step.reads, step.writes)) bytes += program.buffers[buffer].bytes;
    if (is_update || is_runtimes) continue;
    // The guess is made at this run's lengths, so the plan serves only those that are not far larger.
    const auto size_class = [](const Ints& total) {
      return std::bit_width<std::uint64_t>(total[0] >> 24) / 3;
    };
    choose({bytes}, size_class);
    if (bytes.sample() < least_bytes) continue;
    if ((seconds += target.seconds(instantiate(step))) > longest_wait_seconds) return static_cast<int>(index);
  }
  return -1;
}

}  // namespace

bool are_independent(const OpenStep& a, const OpenStep& b) {
  return !shares_any(a.writes, b.reads) && !shares_any(a.writes, b.writes) && !shares_any(a.reads, b.writes);
}

const OpenKernel* only_kernel(const OpenStep& step) {
  const auto* fused = std::get_if<OpenFusedStep>(&step.work);
  return fused != nullptr && fused->kernels.size() == 1 ? fused->kernels.data() : nullptr;
}

void summarize(OpenStep& step) {
  step.reads.clear();
  step.writes.clear();
  for_each_buffer(step, [&](int buffer, bool is_written) {
    std::vector<int>& list = is_written ? step.writes : step.reads;
    if (!contains(list, buffer)) list.push_back(buffer);
  });
  const auto* call = std::get_if<OpenCall>(&step.work);
  step.can_fail = call != nullptr && (call->check >= 0 || call->is_hosted());
  for (OpenKernel* kernel : kernels_of(step)) {
    share_equal_accesses(*kernel);
    step.can_fail |= std::ranges::any_of(
        kernel->instructions, [](const Instruction& instruction) { return instruction.check >= 0; });
  }
}

void commit_writes(OpenProgram& program, const std::vector<Commit>& commits, const Target& target) {
  std::vector<OpenStep>& steps = program.steps;
  std::vector<std::vector<int>> readers(program.buffers.size());
  std::vector<std::vector<int>> writers(program.buffers.size());
  int last_check = -1;
  int last_heavy_step = -1;
  for (int index = 0; index < std::ssize(steps); ++index) {
    for (const int buffer : steps[index].reads) readers[buffer].push_back(index);
    for (const int buffer : steps[index].writes) writers[buffer].push_back(index);
    if (steps[index].can_fail) last_check = index;
    if (!std::holds_alternative<OpenFusedStep>(steps[index].work)) last_heavy_step = index;
  }
  // A run cannot be cancelled once it has written, so in a training step small state, such as batch norm's
  // statistics, waits for the end.
  const bool trains = std::ranges::any_of(commits, [](const Commit& commit) {
    return commit.write->variable && commit.write->variable->is_parameter();
  });
  const int last_long_step = last_long_work(program, commits, target);
  const auto last_in_front_of = [&](const Commit& commit, bool is_partial) {
    const Dataflow::Write& write = *commit.write;
    if (!write.variable) return write.is_observed ? -1 : last_check;
    const bool is_small = program.buffers[commit.home].bytes <= (64 << 10);
    // Staging a write to part of a large cache would copy all of it, twice. The same run would write it
    // again.
    if (write.is_observed)
      return is_partial && !is_small ? last_long_step : std::max(last_check, last_long_step);
    const bool can_wait = trains && is_small && !write.variable->is_parameter();
    return std::max({last_check, last_long_step, can_wait ? last_heavy_step : -1});
  };

  std::vector<bool> is_dropped(steps.size());
  for (const Commit& commit : commits) {
    const Dataflow::Write* write = commit.write;
    const int home = commit.home, staged = commit.staged;
    std::span<const int> stores = writers[staged];
    // A partial write begins with a copy of the old value, which is not needed in place.
    const bool begins_with_copy =
        stores.size() > 1 && is_whole_copy(steps[stores[0]], home, staged, program.buffers[home].bytes);
    if (begins_with_copy) stores = stores.subspan(1);
    const int first = stores[0];
    const int last_read = readers[home].empty() ? -1 : readers[home].back();
    const bool is_in_place =
        std::ranges::all_of(stores,
                            [&](int index) {
                              return std::holds_alternative<OpenFusedStep>(steps[index].work) &&
                                     !steps[index].can_fail;
                            }) &&
        first > last_in_front_of(commit, begins_with_copy) &&
        (last_read < first || (last_read == first && overwrites_elementwise(steps[first], home, staged)));
    if (!is_in_place) {
      const auto origin = steps[first].origin;
      const TensorType type = write->variable ? TensorType{write->variable->descriptor().dtype,
                                                           write->variable->descriptor().shape}
                                              : write->input.type();
      steps.push_back(copy_step(staged, home, type, target));
      steps.back().origin = origin;
      continue;
    }
    if (begins_with_copy) is_dropped[writers[staged][0]] = true;
    for (const int index : joined(readers[staged], writers[staged])) {
      for_each_buffer(steps[index], [&](int& buffer, bool) { buffer = buffer == staged ? home : buffer; });
      summarize(steps[index]);
    }
  }
  is_dropped.resize(steps.size());
  std::erase_if(steps, [&](const OpenStep& step) -> bool { return is_dropped[&step - steps.data()]; });
}

void overwrite_dying_operands(OpenProgram& program) {
  // Smaller ones seldom decide the arena's size.
  constexpr int64_t least_bytes = 32 << 20;
  std::vector<std::vector<int>> users(program.buffers.size());
  for (int index = 0; const OpenStep& step : program.steps) {
    for (const int buffer : joined(step.reads, step.writes)) users[buffer].push_back(index);
    ++index;
  }
  const auto is_large = [&](int buffer) {
    const OpenProgram::OpenBuffer& found = program.buffers[buffer];
    return found.role == Buffer::Role::arena && found.bytes.is_fixed() && found.bytes >= least_bytes;
  };
  for (int index = 0; index < std::ssize(program.steps); ++index) {
    const OpenStep& step = program.steps[index];
    const OpenKernel* kernel = only_kernel(step);
    if (kernel == nullptr) continue;
    const Instruction& store = kernel->instructions.back();
    const int result = kernel->accesses[store.access].buffer;
    if (!is_large(result) || users[result].front() != index ||
        program.buffers[result].bytes != kernel->rows() * size_of(store.dtype))
      continue;
    const auto dying = std::ranges::find_if(step.reads, [&](int buffer) {
      return is_large(buffer) && users[buffer].back() == index && !contains(step.writes, buffer) &&
             program.buffers[buffer].bytes == program.buffers[result].bytes &&
             overwrites_elementwise(step, buffer, result);
    });
    if (dying == step.reads.end()) continue;
    const int taken = *dying;
    for (const int user : users[taken] = users[result]) {
      for_each_buffer(program.steps[user],
                      [&](int& buffer, bool) { buffer = buffer == result ? taken : buffer; });
      summarize(program.steps[user]);
    }
  }
}

void merge_like_steps(OpenProgram& program) {
  // The limit on kernels keeps the search for a host short.
  constexpr std::size_t look_back = 16, most_kernels = 1024;
  std::vector<OpenStep> merged;
  for (OpenStep& step : program.steps) {
    OpenStep* host = nullptr;
    const std::size_t candidates = merged.size() - std::min<std::size_t>(merged.size(), program.cache_copies);
    for (std::size_t distance = 1; distance <= std::min(look_back, candidates) && host == nullptr;
         ++distance) {
      OpenStep& earlier = merged[merged.size() - distance];
      const auto* fused = std::get_if<OpenFusedStep>(&earlier.work);
      if (fused != nullptr && fused->kernels.size() == most_kernels) break;
      if (earlier.can_fail || !are_independent(earlier, step)) break;
      if (have_equal_code(program, earlier, step)) host = &earlier;
    }
    if (host == nullptr) {
      merged.push_back(std::move(step));
      continue;
    }
    std::get<OpenFusedStep>(host->work)
        .kernels.push_back(std::move(std::get<OpenFusedStep>(step.work).kernels[0]));
    host->writes = joined(std::move(host->writes), step.writes);
    for (const int buffer : step.reads) {
      if (!contains(host->reads, buffer)) host->reads.push_back(buffer);
    }
  }
  program.steps = std::move(merged);
}

}  // namespace plait::detail
