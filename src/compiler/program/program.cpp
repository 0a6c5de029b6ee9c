#include "compiler/program/program.hpp"

#include <algorithm>
#include <utility>

#include "ir/operation.hpp"

namespace plait::detail {
namespace {

using Kind = Instruction::Kind;

std::string buffer_name(const Program& program, int index) {
  if (index < 0) return "none";
  const Buffer& buffer = program.buffers[index];
  switch (buffer.role) {
    case Buffer::Role::input: return format("input{}", buffer.index);
    case Buffer::Role::output: return format("output{}", buffer.index);
    case Buffer::Role::variable: return quote(program.weights->variables[buffer.index].variable->name());
    case Buffer::Role::constant: return format("constant{}", buffer.index);
    case Buffer::Role::prepared: return format("prepared{}", buffer.index);
    case Buffer::Role::table: return format("table{}", buffer.index);
    case Buffer::Role::arena: break;
  }
  return format("t{}", index);
}

std::string show(const Program& program, const Kernel& kernel) {
  static constexpr std::array kind_names = {"constant", "iota", "load",   "gather",
                                            "product",  "",     "reduce", "store"};
  std::string text;
  for (int index = 0; const Instruction& instruction : kernel.instructions) {
    std::vector<std::string> words = {kind_names.at(static_cast<std::size_t>(instruction.kind))};
    if (instruction.kind == Kind::compute) words.clear();
    if (instruction.kind == Kind::compute || instruction.kind == Kind::reduce)
      words.push_back(to_string(instruction.op));
    if (instruction.kind == Kind::constant) words.push_back(to_string(instruction.constant));
    for (const int operand : instruction.operands) {
      if (operand >= 0) words.push_back(format("%{}", operand));
    }
    if (instruction.access >= 0) {
      const KernelAccess& access = kernel.accesses[instruction.access];
      words.push_back(format("{}{}{}", access.buffer >= 0 ? buffer_name(program, access.buffer) : "",
                             access.strides, access.offset != 0 ? format("+{}", access.offset) : ""));
    }
    text += format("    %{} {} = {}{}\n", index++, instruction.dtype, join(words, " "),
                   instruction.per_row ? " (per row)" : "");
  }
  return text;
}

std::string space_of(const Kernel& kernel) {
  return format(
      "{}{}", part(kernel.shape, 0, kernel.kept_rank()),
      kernel.reduced_rank == 0 ? "" : format(" reducing {}", part(kernel.shape, kernel.kept_rank())));
}

std::string show(const Program& program, const Step& step) {
  if (const auto* fused = std::get_if<FusedStep>(&step.work)) {
    const Kernel& kernel = fused->kernels[0];
    const std::string others =
        fused->kernels.size() == 1 ? "" : format(" and {} like it", fused->kernels.size() - 1);
    return format("fused {}{}\n{}", space_of(kernel), others, show(program, kernel));
  }
  if (const auto* product = std::get_if<ContractionStep>(&step.work)) {
    std::string text =
        format("contract {} depth {}: {} @ {}{}\n{}", product->epilogue.shape, product->depth(),
               buffer_name(program, product->a.buffer), buffer_name(program, product->b.buffer),
               product->packed_width != 0 ? " (packed)" : "", show(program, product->epilogue));
    for (const Kernel& kernel : product->prologue)
      text += format("  first {}\n{}", space_of(kernel), show(program, kernel));
    for (const Kernel& kernel : product->followers)
      text += format("  then {}\n{}", space_of(kernel), show(program, kernel));
    return text;
  }
  const auto& call = std::get<CallStep>(step.work);
  const auto operand = [&](const BufferView& view) {
    return view.buffer < 0
               ? "none"
               : format("{} {}{}", buffer_name(program, view.buffer), view.dtype, view.window.shape);
  };
  std::string text = format("{}({}) -> {}\n", call.op->name(), join(call.inputs, ", ", operand),
                            join(call.outputs, ", ", operand));
  for (const std::shared_ptr<const Program>& body : call.bodies) {
    for (const char letter : to_string(*body))
      text += (text.back() == '\n' ? "  | " : "") + std::string{letter};
  }
  return text;
}

}  // namespace

int counterpart(const Step& first, const Step& step, int buffer) {
  if (buffer < 0) return buffer;
  if (buffer == first.scratch) return step.scratch;
  const auto read = std::ranges::find(first.reads, buffer);
  return read != first.reads.end()
             ? step.reads[read - first.reads.begin()]
             : step.writes.at(std::ranges::find(first.writes, buffer) - first.writes.begin());
}

void for_each_named_buffer(Step& step, const std::function<void(int&)>& visit) {
  const auto visit_all = [&](auto& operands) {
    for (auto& operand : operands) visit(operand.buffer);
  };
  if (auto* fused = std::get_if<FusedStep>(&step.work)) {
    for (Kernel& kernel : fused->kernels) visit_all(kernel.accesses);
  } else if (auto* product = std::get_if<ContractionStep>(&step.work)) {
    visit(product->a.buffer);
    visit(product->b.buffer);
    ContractionStep::for_each_kernel(*product, [&](Kernel& kernel) { visit_all(kernel.accesses); });
  } else {
    visit_all(std::get<CallStep>(step.work).inputs);
    visit_all(std::get<CallStep>(step.work).outputs);
  }
}

Step Program::spelled_out(int step) const {
  Step own = steps[step];
  if (own.like < 0) return own;
  const Step& first = steps[std::exchange(own.like, -1)];
  own.work = first.work;
  for_each_named_buffer(own, [&](int& buffer) { buffer = counterpart(first, own, buffer); });
  return own;
}

void Program::mark_written_buffers() {
  for (Buffer& buffer : buffers) buffer.is_written = false;
  for (const Step& step : steps) {
    for (const int buffer : step.writes) buffers[buffer].is_written = true;
  }
}

Check Check::of(const Node& node) {
  return {node.attributes.integer("lowest"), node.attributes.integer("limit"), node.attributes.text("noun"),
          node.origin};
}

std::string Check::message(int64_t index) const {
  if (const auto gap = noun.find("{}"); gap != std::string::npos)
    return std::string(noun).replace(gap, 2, std::to_string(index));
  return format("{} {} is out of range: it must be from {} to {}", noun, index, lowest, limit - 1);
}

Error Check::error(int64_t index) const { return origin->error(message(index)); }

std::string to_string(const Program& program) {
  std::string text = format("{} steps, {} prepared values, {} arena bytes\n", program.steps.size(),
                            program.weights->prepared.size(), program.arena_bytes);
  for (int index = 0; index < std::ssize(program.steps); ++index) {
    const Step step = program.spelled_out(index);
    text += format("{} {}: {}", index, quote(step.origin->name), show(program, step));
  }
  return text;
}

}  // namespace plait::detail
