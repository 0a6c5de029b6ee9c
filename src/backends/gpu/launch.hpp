#pragma once

#include <bit>
#include <limits>
#include <span>

#include "compiler/program/program.hpp"

// What a launch is made of on any GPU.
namespace plait::detail::gpu {

/// Leaves room for the threads that a launch has beyond its last element.
inline constexpr int64_t largest_narrow_index = std::numeric_limits<std::int32_t>::max() - (1 << 20);

/// The type of a register that holds `dtype`.
inline DType held_as(DType dtype) { return dtype == boolean ? u32 : compute_type(dtype); }
inline int64_t bytes_in(DType dtype) { return static_cast<int64_t>(size_of(dtype)); }
/// The least power of two that is not below `count`.
inline int64_t power_of_two_above(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(count)));
}

/// Where a run's memory is.
struct Addresses {
  std::span<std::byte* const> buffers;
  /// The runner's `Status`, if the program has checks.
  std::byte* status = nullptr;
};

/// Eight bytes of a kernel's parameters: `value`, plus the address of `buffer` if there is one.
struct Word {
  static constexpr int no_buffer = -1;
  static constexpr int status_buffer = -2;

  int64_t value = 0;
  int buffer = no_buffer;

  /// The address of element `offset` of a buffer. Null when there is no buffer.
  static Word address(int buffer, DType dtype, int64_t offset = 0) {
    return buffer < 0 ? Word{} : Word{offset * bytes_in(dtype), buffer};
  }
  /// As the type that `dtype` is held in.
  static Word number(const Scalar& value, DType dtype);
  /// For a 32-bit index `n`: a multiplier `m` and above it a shift `s`, so that `n / length` is `(n * m /
  /// 2^32 + n) >> s`.
  static Word reciprocal(int64_t length);
  int64_t resolve(const Addresses& addresses) const;
  bool operator==(const Word&) const = default;
};

/// A bound on the distance between any two elements that strides reach.
int64_t reach(const Shape& shape, const Strides& strides);
/// A bound on the indices of a kernel.
int64_t largest_index(const Kernel& kernel);
int64_t largest_contraction_index(const ContractionStep& step);
/// Where an instruction's access starts: an address, or for `iota` a number.
Word origin_of(const Kernel& kernel, const Instruction& instruction);
/// Whether the compiler makes much better code when it knows this constant: an exponent or an integer
/// divisor.
bool is_worth_a_literal(const Kernel& kernel, int value);
/// The variables that a step must not write once a check has failed.
std::vector<int> guarded_buffers(const Program& program, const Step& step);

/// Copies between windows of one shape, converting the type.
Kernel copy_kernel(const BufferView& from, const BufferView& to);
Kernel clear_kernel(int buffer, int64_t first, int64_t bytes);

}  // namespace plait::detail::gpu
