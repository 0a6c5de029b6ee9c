#pragma once

#include "compiler/passes.hpp"

namespace plait::detail {

/// What fusion knows of a value from the nodes behind it.
struct Traits {
  /// The extent of the reduction that it comes from, one element a row. Otherwise 1.
  Length row_length = 1;
  /// Whether each element takes a statistic of its row, which runs along the last axis.
  bool reads_row_statistics = false;
  /// Whether it is a source, or a view of one.
  bool is_given = false;
  /// Whether it is a product, or made elementwise from products and what is given.
  bool ends_layer = false;
  /// What an element costs to make again: the bytes that are loaded, and the operations.
  std::size_t bytes = 0;
  int operations = 0;

  /// Whether each reader should make it for itself, since that reads no more than it would take in memory. A
  /// widened value is so, and what a norm makes of one.
  bool is_light() const { return operations > 0; }
};

/// By node, for `nodes` in order, of a graph that has `count`.
std::vector<Traits> find_traits(const std::vector<Node*>& nodes, std::size_t count);

}  // namespace plait::detail
