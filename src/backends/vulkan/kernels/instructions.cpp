#include "backends/vulkan/kernels/instructions.hpp"

#include <algorithm>

namespace plait::detail::vulkan {

using Kind = Instruction::Kind;

int64_t lanes_for(const Kernel& kernel, const StepContext& context, int64_t most) {
  // In a small kernel, lanes only make more to compile.
  if (!context.is_aligned || element_count(kernel.shape) < (context.is_open ? 1 << 16 : 512)) return 1;
  return std::gcd(std::min(most, preferred_lanes(kernel)), kernel.shape[lane_axis(kernel)]);
}

InstructionWriter::InstructionWriter(Shader& shader, const Kernel& kernel)
    : values(kernel.instructions.size()), shader_(shader), kernel_(kernel) {
  for (const KernelAccess& access : kernel.accesses) {
    const auto first = std::ranges::find(kernel.accesses, access.strides, &KernelAccess::strides);
    strides_.push_back(&*first == &access ? shader.strider(access.strides)
                                          : strides_[first - kernel.accesses.begin()]);
  }
}

void InstructionWriter::write(std::vector<int> instructions, const std::vector<Place>& places,
                              int64_t lanes) {
  std::ranges::stable_partition(instructions,
                                [&](int index) { return kernel_.instructions[index].kind == Kind::load; });
  for (const int index : instructions) {
    const Instruction& own = kernel_.instructions[index];
    if (own.kind == Kind::product || own.kind == Kind::reduce) continue;
    values[index].clear();
    if (own.kind == Kind::compute) {
      write_computation(index);
    } else if (own.kind == Kind::constant) {
      values[index] = {is_worth_a_literal(kernel_, index)
                           ? rounded(shader_.constant(own.constant, held_as(own.dtype)), own.dtype)
                           : shader_.word(Word::number(own.constant, own.dtype), held_as(own.dtype))};
    } else {
      const Value origin = shader_.word(origin_of(kernel_, own));
      for (int64_t i = 0; const Place& place : places) write_access(index, origin, place, lanes * i++, lanes);
    }
  }
}

void InstructionWriter::write_all(const std::vector<Place>& places, int64_t lanes, const Values& sums) {
  for (std::size_t index = 0; index < values.size(); ++index) {
    if (kernel_.instructions[index].kind != Kind::product) continue;
    values[index] = sums;
    for (Value& sum : values[index]) sum = rounded(sum, kernel_.instructions[index].dtype);
  }
  write(split_into_phases(kernel_, false).front().element_instructions, places, lanes);
}

void InstructionWriter::write_computation(int index) {
  using enum ScalarOp;
  const Instruction& own = kernel_.instructions[index];
  std::size_t count = 1;
  for (const int operand : own.operands) count = std::max(count, operand < 0 ? 1 : values[operand].size());
  const bool is_exact =
      is_half(own.dtype) && contains(std::array{minimum, maximum, select, negate, keep_if_positive}, own.op);
  const auto is_f16 = [&](int operand) { return kernel_.instructions[operand].dtype == f16; };
  const bool stays_narrow = own.dtype == f16 && shader_.abilities().rounds_f16 &&
                            contains(std::array{add, subtract, multiply, minimum, maximum}, own.op) &&
                            is_f16(own.operands[0]) && is_f16(own.operands[1]);
  for (std::size_t i = 0; i < count; ++i) {
    const Value a = value(own.operands[0], i);
    if (stays_narrow) {
      const Value first = shader_.narrowed(a), second = shader_.narrowed(value(own.operands[1], i));
      values[index].push_back(shader_.widened(compute(own.op, f16, first, second, second)));
      continue;
    }
    const Value result = own.op == checked_index ? shader_.checked_index(a, own.check)
                                                 : compute(own.op, own.dtype, a, value(own.operands[1], i),
                                                           value(own.operands[2], i));
    values[index].push_back(is_exact ? result : rounded(result, own.dtype));
  }
}

void InstructionWriter::write_access(int index, Value origin, const Place& place, int64_t first,
                                     int64_t lanes) {
  const Instruction& own = kernel_.instructions[index];
  const KernelAccess& access = kernel_.accesses[own.access];
  const int64_t axis = lane_axis(kernel_);
  const auto distance = [&](int64_t lane) {
    Coordinates at = place.at;
    if (lane > 0 && access.strides[axis] != 0) at[axis] = at[axis] + lane;
    return strides_[own.access](at);
  };
  const int64_t run = is_packed(access, lanes, axis) && own.operands[1] < 0 ? lanes : 1;
  Values& results = values[index];
  if (own.kind == Kind::store) {
    Values stored;
    const bool is_ready = kernel_.instructions[own.operands[0]].dtype == own.dtype;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const Value given = value(own.operands[0], first + lane);
      stored.push_back(is_ready ? given : rounded(given, own.dtype));
    }
    const auto store = [&] {
      for (int64_t lane = 0; lane < lanes; lane += run) {
        const Value at = own.operands[1] < 0 ? distance(lane)
                                             : distance(lane).to(i64) + value(own.operands[1], first + lane);
        shader_.write(access.buffer, origin, at, part(stored, lane, lane + run), own.dtype);
      }
    };
    return place.stores ? shader_.when(*place.stores, store) : store();
  }
  for (int64_t lane = 0; lane < lanes; lane += own.kind == Kind::load ? run : 1) {
    if (own.kind == Kind::iota) {
      results.push_back(rounded(origin.as(i64) + distance(lane).to(i64), own.dtype));
    } else if (own.kind == Kind::gather) {
      const Value further = value(own.operands[0], first + lane) * shader_.word({access.index_stride}, i64);
      results.push_back(Shader::read(origin, distance(lane).to(i64) + further, own.dtype));
    } else if (lane > 0 && access.strides[axis] == 0) {
      results.push_back(results.back());
    } else {
      results =
          joined(results, load_elements(Shader::address(origin, distance(lane), own.dtype), own.dtype, run));
    }
  }
}

}  // namespace plait::detail::vulkan
