#include "ir/scalar_op.hpp"

#include <array>

namespace plait::detail {

std::string to_string(ScalarOp op) {
  static constexpr auto names = std::to_array<const char*>({"copy",          "cast",
                                                            "negate",        "abs",
                                                            "exp",           "log",
                                                            "sqrt",          "sin",
                                                            "cos",           "tanh",
                                                            "erf",           "floor",
                                                            "ceil",          "rint",
                                                            "truncate",      "popcount",
                                                            "checked_index", "sigmoid",
                                                            "gelu",          "gelu_tanh",
                                                            "add",           "subtract",
                                                            "multiply",      "divide",
                                                            "modulo",        "power",
                                                            "minimum",       "maximum",
                                                            "equal",         "not_equal",
                                                            "less",          "less_equal",
                                                            "bitwise_and",   "bitwise_or",
                                                            "bitwise_xor",   "left_shift",
                                                            "right_shift",   "keep_if_positive",
                                                            "select",        "fma",
                                                            "philox"});
  static_assert(names.size() == scalar_op_count);
  return names.at(static_cast<std::size_t>(op));
}

}  // namespace plait::detail
