#include "backends/cuda/codegen/instructions.hpp"

#include <algorithm>
#include <cmath>

namespace plait::detail::cuda {
namespace {

using enum Instruction::Kind;

bool writes_buffer(const Kernel& kernel, int buffer) {
  return std::ranges::any_of(kernel.instructions, [&](const Instruction& instruction) {
    return instruction.kind == store && kernel.accesses[instruction.access].buffer == buffer;
  });
}

/// Whether a value is rounded to 16 bits with only multiplications on the way, which keep its error small.
bool only_scales_half(const Kernel& kernel, int index) {
  if (kernel.instructions[index].dtype != f32) return is_half(kernel.instructions[index].dtype);
  for (int user = index + 1; user < std::ssize(kernel.instructions); ++user) {
    const Instruction& instruction = kernel.instructions[user];
    if (contains(instruction.operands, index) &&
        (instruction.kind != compute ||
         (instruction.op != ScalarOp::multiply && instruction.op != ScalarOp::cast) ||
         !only_scales_half(kernel, user)))
      return false;
  }
  return true;
}

}  // namespace

InstructionWriter::InstructionWriter(KernelWriter& out, std::span<const Kernel> kernels,
                                     const StepContext& context,
                                     const std::function<std::string(const std::vector<Word>&)>& varying)
    : out_(out), kernels_(kernels), kernel_(kernels.front()), context_(context) {
  for (const KernelAccess& access : kernel_.accesses) {
    const auto first = std::ranges::find(kernel_.accesses, access.strides, &KernelAccess::strides);
    strides_.push_back(&*first == &access ? out.strides(access.strides)
                                          : strides_[first - kernel_.accesses.begin()]);
  }
  out.line("bool failed = {};", context.guarded_buffers.empty() ? "false" : out.status() + "->failed != 0");
  for (int index = 0; const Instruction& instruction : kernel_.instructions) {
    std::string argument;
    if (instruction.kind == Instruction::Kind::constant) {
      argument = constant(index);
    } else if (instruction.kind == iota || touches_memory(instruction)) {
      argument = origin(instruction, varying);
    } else if (instruction.kind == compute && instruction.op == ScalarOp::checked_index) {
      const Check& check = context.checks[instruction.check];
      argument = join({out.status(), out.integer(instruction.check), out.integer(check.lowest),
                       out.integer(check.limit)});
    }
    if (instruction.kind == gather) {
      out.line("const i64 index_stride{} = {};", index,
               out.integer(kernel_.accesses[instruction.access].index_stride));
    }
    arguments_.push_back(std::move(argument));
    ++index;
  }
}

std::string InstructionWriter::origin(const Instruction& instruction,
                                      const std::function<std::string(const std::vector<Word>&)>& varying) {
  std::vector<Word> origins;
  for (const Kernel& kernel : kernels_) origins.push_back(origin_of(kernel, instruction));
  if (std::ranges::count(origins, origins.front()) != std::ssize(origins)) {
    const std::string word = varying(origins);
    return instruction.kind == iota ? word
                                    : format("global_pointer<{}>({})", stored_type(instruction.dtype), word);
  }
  const KernelAccess& access = kernel_.accesses[instruction.access];
  if (instruction.kind == iota) return out_.integer(access.offset);
  return writes_buffer(kernel_, access.buffer)
             ? out_.output(access.buffer, instruction.dtype, access.offset)
             : out_.input(access.buffer, instruction.dtype, access.offset,
                          out_.may_load_early() && context_.is_settled(access.buffer));
}

std::string InstructionWriter::constant(int index) {
  const Instruction& instruction = kernel_.instructions[index];
  if (!is_worth_a_literal(kernel_, index)) return out_.number(instruction.constant, instruction.dtype);
  std::uint64_t bits = 0;
  store_scalar(instruction.constant, instruction.dtype, &bits);
  return format("widen(from_bits<{}>({:#x}ull))", stored_type(instruction.dtype), bits);
}

std::string InstructionWriter::distance(const Instruction& instruction, bool in_lane) const {
  const std::vector<std::string>& strides = strides_[instruction.access];
  const std::string first = position(strides, instruction.per_row ? kernel_.kept_rank() : strides.size());
  return in_lane ? format("{} + lane * {}", first, strides[lane_axis(kernel_)]) : first;
}

std::string InstructionWriter::computation(int index) const {
  const Instruction& instruction = kernel_.instructions[index];
  const std::string operands = join(std::span(instruction.operands).first(arity(instruction.op)), ", ",
                                    [](int operand) { return format("v{}", operand); });
  switch (instruction.op) {
    case ScalarOp::copy:
    case ScalarOp::cast: return operands;
    case ScalarOp::checked_index: return format("checked_index({}, {}, failed)", operands, arguments_[index]);
    case ScalarOp::gelu:
      return format("op::gelu{}({})", is_half(instruction.dtype) ? "_of_half" : "", operands);
    case ScalarOp::sigmoid:
      return format("op::sigmoid{}({})", only_scales_half(kernel_, index) ? "_of_half" : "", operands);
    default: return format("op::{}({})", instruction.op, operands);
  }
}

std::string InstructionWriter::store_condition(const Instruction& instruction,
                                               std::string_view condition) const {
  const bool is_guarded = std::ranges::any_of(kernels_, [&](const Kernel& kernel) {
    return contains(context_.guarded_buffers, kernel.accesses[instruction.access].buffer);
  });
  const bool is_shared = local_buffer_ >= 0 && kernel_.accesses[instruction.access].buffer != local_buffer_;
  return format("{}{}{}", condition, is_guarded ? " && !failed" : "", is_shared ? " && blockIdx.x == 0" : "");
}

bool InstructionWriter::moves_vectors(const Instruction& instruction, const Tile& tile) const {
  if (instruction.kind != load && (instruction.kind != store || instruction.operands[1] >= 0)) return false;
  return std::ranges::all_of(kernels_, [&](const Kernel& kernel) {
    return is_packed(kernel.accesses[instruction.access], tile.lanes, lane_axis(kernel));
  });
}

void InstructionWriter::write_instruction(int index, std::string_view condition, bool in_lane) {
  const Instruction& instruction = kernel_.instructions[index];
  const std::string& argument = arguments_[index];
  const auto [first, second, third] = instruction.operands;
  const auto define = [&](const std::string& value) {
    out_.line("const auto s{0} = convert<{1}>({2}); const auto v{0} = widen(s{0});", index,
              stored_type(instruction.dtype), value);
  };
  switch (instruction.kind) {
    case Instruction::Kind::constant: return out_.line("const auto v{} = {};", index, argument);
    case iota: return define(format("{} + {}", argument, distance(instruction, in_lane)));
    case load:
      return define(in_lane ? format("loaded{}[chunk].lanes[lane]", index)
                            : format("{}[{}]", argument, distance(instruction, false)));
    case gather:
      return define(
          format("{}[{} + v{} * index_stride{}]", argument, distance(instruction, in_lane), first, index));
    case product: return define(in_lane ? "products[chunk].lanes[lane]" : "product");
    case compute: return define(computation(index));
    case reduce:
      return out_.line("if (is_inside) v{} = fold::{}{{}}(v{}, v{});", index, instruction.op, index, first);
    case store:
      return out_.line("if ({}) {}[{}{}] = convert<{}>(v{});", store_condition(instruction, condition),
                       argument, distance(instruction, in_lane), second >= 0 ? format(" + v{}", second) : "",
                       stored_type(instruction.dtype), first);
  }
}

void InstructionWriter::write_once(const std::vector<int>& instructions, std::string_view condition) {
  for (const int index : instructions) write_instruction(index, condition, false);
}

void InstructionWriter::keep(int index, const Tile& tile) {
  if (contains(kept_, index)) return;
  kept_.push_back(index);
  const Instruction& instruction = kernel_.instructions[index];
  out_.line("{} kept{}[{}][{}];", wide_type(instruction.dtype), index, instruction.per_row ? 1 : tile.chunks,
            tile.lanes);
}

void InstructionWriter::load_ahead(const std::vector<int>& instructions, const Tile& tile, bool settled) {
  for (const int index : instructions) {
    const Instruction& instruction = kernel_.instructions[index];
    if (instruction.kind != load ||
        context_.is_settled(kernel_.accesses[instruction.access].buffer) != settled)
      continue;
    if (settled) arguments_[index] = format("in_order({})", arguments_[index]);
    write_loads({index}, tile);
    loaded_.push_back(index);
  }
}

void InstructionWriter::localize(int buffer, const std::string& array) {
  local_buffer_ = buffer;
  for (std::size_t index = 0; index < arguments_.size(); ++index) {
    const int access = kernel_.instructions[index].access;
    if (access >= 0 && kernel_.accesses[access].buffer == buffer)
      arguments_[index] = format("({} + {})", array, kernel_.accesses[access].offset);
  }
}

void InstructionWriter::write_loads(const std::vector<int>& instructions, const Tile& tile) {
  for (const int index : instructions) {
    const Instruction& instruction = kernel_.instructions[index];
    if (instruction.kind != load || contains(loaded_, index)) continue;
    const std::string address = format("{} + {}", arguments_[index], distance(instruction, false));
    out_.line("Pack<{}, {}> loaded{}[{}];", stored_type(instruction.dtype), tile.lanes, index, tile.chunks);
    out_.line("UNROLL for (int chunk = 0; chunk < {}; ++chunk) {{\n{}", tile.chunks, tile.locate);
    out_.line(
        "loaded{}[chunk] = load<{}>({}{});\n}}", index, tile.lanes, address,
        moves_vectors(instruction, tile) ? "" : ", " + strides_[instruction.access][lane_axis(kernel_)]);
  }
}

void InstructionWriter::write_lane(const std::vector<int>& instructions, const std::vector<int>& paired,
                                   const Tile& tile) {
  for (const int index : kept_) {
    const Instruction& instruction = kernel_.instructions[index];
    if (!contains(instructions, index) || instruction.kind == reduce)
      out_.line("auto& v{0} = kept{0}[{1}][lane];", index, instruction.per_row ? "0" : "chunk");
  }
  for (const int index : instructions) {
    const Instruction& instruction = kernel_.instructions[index];
    if (instruction.kind == store && moves_vectors(instruction, tile)) {
      // The compiler would round a value that it has just widened.
      const int source = instruction.operands[0];
      const bool is_fresh = kernel_.instructions[source].kind == compute && contains(instructions, source);
      out_.line("stored{}.lanes[lane] = convert<{}>({}{});", index, stored_type(instruction.dtype),
                is_fresh ? "s" : "v", source);
    } else if (instruction.kind == compute && contains(paired, index)) {
      out_.line("const auto s{0} = paired{0}.lanes[lane]; const auto v{0} = widen(s{0});", index);
    } else {
      write_instruction(index, "valid", true);
    }
    if (contains(kept_, index) && instruction.kind != reduce)
      out_.line("kept{0}[chunk][lane] = v{0};", index);
  }
}

std::vector<int> InstructionWriter::in_pairs(const std::vector<int>& instructions, const Tile& tile) const {
  std::vector<int> paired;
  if (tile.lanes % 2 != 0) return paired;
  std::ranges::copy_if(instructions, std::back_inserter(paired), [&](int index) {
    const Instruction& instruction = kernel_.instructions[index];
    const auto is_ready = [&](int operand) {
      return operand < 0 ||
             (contains(paired, operand) && kernel_.instructions[operand].dtype == instruction.dtype);
    };
    if (!is_half(instruction.dtype) || instruction.per_row ||
        !std::ranges::all_of(instruction.operands, is_ready))
      return false;
    if (instruction.kind != compute)
      return contains(std::array{load, product, Instruction::Kind::constant}, instruction.kind);
    // The paired maximum tells the two zeros apart, which agrees with the other only beside a bound from +0
    // up.
    const Instruction& second = kernel_.instructions[std::max(instruction.operands[1], 0)];
    if (instruction.op == ScalarOp::maximum)
      return second.kind == Instruction::Kind::constant && !std::signbit(scalar_as<double>(second.constant));
    return contains(std::array{ScalarOp::add, ScalarOp::subtract, ScalarOp::multiply}, instruction.op);
  });
  return paired;
}

void InstructionWriter::write_pair(const std::vector<int>& instructions) {
  for (const int index : instructions) {
    const Instruction& instruction = kernel_.instructions[index];
    const auto [first, second, third] = instruction.operands;
    const auto define = [&](const std::string& value) {
      out_.line("const Pair<{}> v{} = {};", instruction.dtype, index, value);
    };
    switch (instruction.kind) {
      case load: define(format("pair_at(loaded{}[chunk], lane)", index)); break;
      case product: define("pair_at(products[chunk], lane)"); break;
      case compute:
        define(format("v{}.{}(v{})", first, instruction.op, second));
        out_.line("set_pair(paired{0}, lane, v{0});", index);
        break;
      default: define(format("{{round_pair<{0}>({1}, {1})}}", instruction.dtype, arguments_[index]));
    }
  }
}

void InstructionWriter::write_tile(const std::vector<int>& instructions, const Tile& tile) {
  std::vector<int> vector_stores;
  std::ranges::copy_if(instructions, std::back_inserter(vector_stores), [&](int index) {
    return kernel_.instructions[index].kind == store && moves_vectors(kernel_.instructions[index], tile);
  });
  write_loads(instructions, tile);
  out_.line("{}", tile.after_loads);
  out_.line("UNROLL for (int chunk = 0; chunk < {}; ++chunk) {{\n{}", tile.chunks, tile.locate);
  for (const int index : vector_stores) {
    out_.line("Pack<{}, {}> stored{};", stored_type(kernel_.instructions[index].dtype), tile.lanes, index);
  }
  const std::vector<int> paired = in_pairs(instructions, tile);
  for (const int index : paired) {
    if (kernel_.instructions[index].kind == compute)
      out_.line("Pack<{}, {}> paired{};", kernel_.instructions[index].dtype, tile.lanes, index);
  }
  if (!paired.empty()) {
    out_.line("UNROLL for (int lane = 0; lane < {}; lane += 2) {{", tile.lanes);
    write_pair(paired);
    out_.line("}}");
  }
  out_.line("UNROLL for (int lane = 0; lane < {}; ++lane) {{", tile.lanes);
  write_lane(instructions, paired, tile);
  out_.line("}}");
  for (const int index : vector_stores) {
    const Instruction& instruction = kernel_.instructions[index];
    out_.line("if ({}) store({} + {}, stored{});", store_condition(instruction, "valid"), arguments_[index],
              distance(instruction, false), index);
  }
  out_.line("}}");
}

}  // namespace plait::detail::cuda
