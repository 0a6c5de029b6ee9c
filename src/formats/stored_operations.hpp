#pragma once

#include <span>

#include "ir/operation.hpp"

// What a .plait file may hold: the operations that public builders make, and no primitive that trusts its
// operands. Every name here is promised, so entries may be added but never changed.
namespace plait::detail {

struct StoredAttribute {
  enum class Type : std::uint8_t { integer, flag, real, integers, shape, dtype, choice };

  std::string_view name;
  Type type;
  bool is_optional = false;
  /// Whether a further operand may supply it instead.
  bool may_be_operand = false;
  /// For a choice: the name of each enumerator, with its number in this build.
  std::span<const std::pair<std::string_view, int64_t>> choices = {};
};

struct StoredOperation {
  static constexpr int any_number = 1 << 30;

  /// Operations that are stored alike.
  std::vector<std::string_view> names;
  /// Those that are left out count, and those that supply an attribute do not.
  int least_operands = 1;
  int most_operands = least_operands;
  std::vector<StoredAttribute> attributes = {};
  /// What the builder guarantees and the shape rule takes for granted.
  void (*check)(const Attributes& attributes, const std::vector<Tensor>& operands) = nullptr;
};

/// Every operation but "input", "variable" and "constant", which have no operands and fields of their own.
const StoredOperation& stored_operation(std::string_view name);

}  // namespace plait::detail
