#pragma once

#include <cstdint>
#include <string>

namespace plait::detail {

/// The arithmetic of elementwise nodes and of fused kernels. `scalar_math.hpp` defines each one.
/// Logic on `bool` is spelled with `minimum`, `maximum`, `equal` and `not_equal`.
enum class ScalarOp : std::uint8_t {
  // One operand
  copy,
  cast,
  negate,
  abs,
  exp,
  log,
  sqrt,
  sin,
  cos,
  tanh,
  erf,
  floor,
  ceil,
  rint,
  truncate,
  popcount,       ///< Unsigned operands only.
  checked_index,  ///< An `i64` index, wrapped if negative. Out of its check's range it fails the run and
                  ///< gives 0.
  sigmoid,
  gelu,
  gelu_tanh,
  // Two operands
  add,
  subtract,
  multiply,
  divide,  ///< Truncates integers.
  modulo,  ///< Has the sign of the dividend.
  power,
  minimum,
  maximum,
  equal,
  not_equal,
  less,
  less_equal,
  bitwise_and,
  bitwise_or,
  bitwise_xor,
  left_shift,
  right_shift,
  keep_if_positive,  ///< `a > 0 ? b : 0`: the gradient of ReLU.
  // Three operands
  select,
  fma,     ///< `a * b + c`. Only the fuser makes it, where the product has no other reader.
  philox,  ///< `u64` key, stream and position to a `u32`.
};

inline constexpr int scalar_op_count = static_cast<int>(ScalarOp::philox) + 1;

constexpr int arity(ScalarOp op) { return op < ScalarOp::add ? 1 : op < ScalarOp::select ? 2 : 3; }
constexpr bool is_comparison(ScalarOp op) { return op >= ScalarOp::equal && op <= ScalarOp::less_equal; }

/// The enumerator's name.
std::string to_string(ScalarOp op);

}  // namespace plait::detail
