#pragma once

#include "compiler/passes.hpp"

namespace plait::detail {

/// Reads formulas out of a specialised graph.
class Matcher {
 public:
  Matcher(const GraphRef& graph, const ValueSet& pinned) : graph_(graph), pinned_(pinned) {}

 protected:
  /// What made `x`, unless a gradient is asked of `x`, which must then stay on the way to the loss.
  std::optional<Call> producer(const Tensor& x, std::optional<Op> op = {}) const;
  /// The value behind any identities.
  Value resolve(const Tensor& x) const;
  /// The number that a constant of one element holds.
  std::optional<double> number_in(const Tensor& x) const;
  /// The `x` for which `result` is `x` to the power of `exponent`.
  std::optional<Tensor> base_of(const Tensor& result, double exponent) const;

  const GraphRef& graph_;
  const ValueSet& pinned_;

 private:
  /// The one fixed length that `part` takes of a shape.
  std::optional<double> listed_number(const Call& part) const;
};

}  // namespace plait::detail
