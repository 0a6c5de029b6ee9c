#include "compiler/schedule/traits.hpp"

#include <algorithm>

#include "ops/build.hpp"

namespace plait::detail {
namespace {

bool may_be_repeated(const Node& node) {
  using enum ScalarOp;
  const Node& operand = *node.inputs[0].node;
  if (node.op->scalar == cast && is_half(node.inputs[0].type().dtype) && operand.op->kind == OpKind::source)
    return true;
  // Storing a small value costs nothing.
  return (!is_small(node.results[0].count(), 1 << 16) || operand.op->kind == OpKind::iota) &&
         contains(std::array{cast, add, subtract, multiply, equal, select}, node.op->scalar);
}

Traits traits_of_view(const Node& view, Traits inner) {
  const Length count = view.results[0].count(), inner_count = view.inputs[0].type().count();
  if (count == inner_count) return inner;
  const Lengths strides = view.attributes.lengths("strides");
  if (!contains(strides, 0))
    return {.is_given = inner.is_given, .bytes = inner.bytes, .operations = inner.operations};
  return {.reads_row_statistics =
              inner.row_length != 1 && strides.back() == 0 && count == inner_count * inner.row_length,
          .is_given = inner.is_given};
}

Traits traits_of_elementwise(const Node& node, const std::vector<Traits>& all) {
  constexpr int most_operations = 6;
  Traits own = {.operations = 1};
  bool reads_others = false;
  for (const Value& input : node.inputs) {
    const Traits& theirs = all[input.node->id];
    own.row_length = std::max(own.row_length, theirs.row_length);
    own.reads_row_statistics |= theirs.reads_row_statistics;
    own.bytes += input.node->results.size() > 1 ? size_of(input.type().dtype) : theirs.bytes;
    own.operations += theirs.operations;
    own.ends_layer |= theirs.ends_layer;
    reads_others |= !theirs.ends_layer && !theirs.is_given;
  }
  own.ends_layer &= !reads_others;
  const std::size_t size = size_of(node.results[0].dtype);
  if (own.bytes > size || own.operations > most_operations || own.row_length != 1 || !may_be_repeated(node)) {
    own.bytes = size;
    own.operations = 0;
  }
  return own;
}

}  // namespace

std::vector<Traits> find_traits(const std::vector<Node*>& nodes, std::size_t count) {
  std::vector<Traits> all(count);
  for (const Node* node : nodes) {
    const OpKind kind = node->op->kind;
    Traits& own = all[node->id];
    if (kind == OpKind::view) {
      own = traits_of_view(*node, all[node->inputs[0].node->id]);
    } else if (kind == OpKind::elementwise) {
      own = traits_of_elementwise(*node, all);
    } else if (kind != OpKind::iota && !node->results.empty()) {
      own.bytes = size_of(node->results[0].dtype);
      own.is_given = kind == OpKind::source;
      own.ends_layer = kind == OpKind::contract;
      if (kind == OpKind::reduce)
        own.row_length = node->inputs[0].type().count() / std::max<Length>(node->results[0].count(), 1);
    }
  }
  return all;
}

}  // namespace plait::detail
