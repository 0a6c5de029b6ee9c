#include "backends/gpu/launch.hpp"

#include <algorithm>

#include "backends/gpu/convolution.hpp"

namespace plait::detail::gpu {

Word Word::number(const Scalar& value, DType dtype) {
  int64_t bits = 0;
  store_scalar(value, dtype, &bits);
  store_scalar(load_scalar(dtype, &bits), held_as(dtype), &bits);
  return {bits};
}

// Granlund and Montgomery's method.
Word Word::reciprocal(int64_t length) {
  const auto narrow = static_cast<std::uint64_t>(std::min(length, largest_narrow_index));
  const std::uint64_t shift = std::bit_width(narrow - 1);
  const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - narrow) << 32) / narrow + 1;
  return {static_cast<int64_t>(multiplier | shift << 32)};
}

int64_t Word::resolve(const Addresses& addresses) const {
  if (buffer == no_buffer) return value;
  return value +
         std::bit_cast<int64_t>(buffer == status_buffer ? addresses.status : addresses.buffers[buffer]);
}

int64_t reach(const Shape& shape, const Strides& strides) {
  const auto [low, high] = Window{shape, strides}.bounds();
  return high - low;
}

int64_t largest_index(const Kernel& kernel) {
  int64_t largest = element_count(kernel.shape);
  for (const KernelAccess& access : kernel.accesses)
    largest = std::max(largest, reach(kernel.shape, access.strides));
  return largest;
}

int64_t largest_contraction_index(const ContractionStep& step) {
  int64_t largest = std::max(largest_index(step.epilogue), step.depth());
  if (step.form) {
    const Convolution convolution = Convolution::of(*step.form);
    return std::max(
        {largest, element_count(convolution.filter), 2 * element_count(convolution.padded_image())});
  }
  if (step.packing) largest = std::max(largest, (step.columns() + 1024) * round_up(step.depth(), 256));
  for (const ContractionStep::Factor* each : {&step.a, &step.b}) {
    largest = std::max(largest, reach(joined(each->batch.shape, each->free.shape, each->depth.shape),
                                      joined(each->batch.strides, each->free.strides, each->depth.strides)));
  }
  return largest;
}

Word origin_of(const Kernel& kernel, const Instruction& instruction) {
  const KernelAccess& access = kernel.accesses[instruction.access];
  if (instruction.kind == Instruction::Kind::iota) return {access.offset};
  return Word::address(access.buffer, instruction.dtype, access.offset);
}

bool is_worth_a_literal(const Kernel& kernel, int value) {
  return std::ranges::any_of(kernel.instructions, [&](const Instruction& user) {
    if (user.kind != Instruction::Kind::compute || user.operands[1] != value) return false;
    const bool divides = user.op == ScalarOp::divide || user.op == ScalarOp::modulo;
    return user.op == ScalarOp::power || (divides && is_integer(user.dtype));
  });
}

std::vector<int> guarded_buffers(const Program& program, const Step& step) {
  std::vector<int> guarded;
  std::ranges::copy_if(step.writes, std::back_inserter(guarded), [&](int buffer) {
    return !program.checks.empty() && program.buffers[buffer].role == Buffer::Role::variable;
  });
  return guarded;
}

Kernel clear_kernel(int buffer, int64_t first, int64_t bytes) {
  return {.shape = {bytes},
          .accesses = {{buffer, {1}, first}},
          .instructions = {
              {.kind = Instruction::Kind::constant, .dtype = u8},
              {.kind = Instruction::Kind::store, .dtype = u8, .operands = {0, -1, -1}, .access = 0}}};
}

Kernel copy_kernel(const BufferView& from, const BufferView& to) {
  Kernel kernel{
      .accesses = {{from.buffer, {}, from.window.offset}, {to.buffer, {}, to.window.offset}},
      .instructions = {
          {.kind = Instruction::Kind::load, .dtype = from.dtype, .access = 0},
          {.kind = Instruction::Kind::store, .dtype = to.dtype, .operands = {0, -1, -1}, .access = 1}}};
  Strides& source = kernel.accesses[0].strides;
  Strides& destination = kernel.accesses[1].strides;
  for (const int64_t axis : to.window.memory_order()) {
    const int64_t length = to.window.shape[axis];
    if (length == 1) continue;
    if (kernel.shape.empty() || source.back() != length * from.window.strides[axis] ||
        destination.back() != length * to.window.strides[axis]) {
      kernel.shape.push_back(1);
      source.emplace_back();
      destination.emplace_back();
    }
    kernel.shape.back() *= length;
    source.back() = from.window.strides[axis];
    destination.back() = to.window.strides[axis];
  }
  if (kernel.shape.empty()) kernel.shape = source = destination = {1};
  return kernel;
}

}  // namespace plait::detail::gpu
