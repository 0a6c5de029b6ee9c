#pragma once

#include "compiler/passes.hpp"

namespace plait::detail {

/// One use of a value. The views on the way to the value are folded into the window.
struct Read {
  Value value;
  /// Row-major positions in `value`: one for each index of the group's space, unless `from_memory`.
  OpenWindow window;
  /// Whether the reader addresses the elements itself, as a gather or a matrix product does.
  bool from_memory = false;
  bool needs_dense = false;
  /// The offset of an update, which is checked and stored before the update starts.
  bool is_offset = false;
  /// The member of the same group that computes the value, or -1 if it is loaded.
  int member = -1;
};

struct Member {
  const Node* node;
  Value result;
  /// Where in its result the member is, at each index of the space.
  OpenWindow position;
  /// For each operand, an index into the group's reads.
  std::vector<int> reads;
  /// For a gather: where in the source it is, before the index is added.
  OpenWindow source;
  bool is_stored = false;
};

/// Nodes that become one step.
struct Group {
  /// Whether it is one node that the back end implements by hand. It then has no space.
  bool is_call = false;
  Lengths space;
  std::vector<bool> is_reduced;
  /// Every reader comes before what it reads; the first is the root.
  std::vector<Member> members;
  std::vector<Read> reads;
  bool has_contraction = false;
  /// Whether the root is the new value of a variable.
  bool commits = false;

  bool reduces() const { return contains(is_reduced, true); }
};

/// Partitions the nodes behind `dataflow.results()`, none of which may be a view or a source, into groups
/// that can run in the order given.
std::vector<Group> fuse(const Dataflow& dataflow, const Target& target);

/// The shapes and strides of a contraction whose factors are read through these windows.
OpenContraction describe_contraction(const Node& node, const OpenWindow& a, const OpenWindow& b);

/// What a kernel needs from the program around it.
class KernelContext {
 public:
  virtual ~KernelContext() = default;
  virtual int buffer_of(const Value& value) = 0;
  virtual int add_check(const Node& node) = 0;
  /// Whether a constant of one element should be part of the code, rather than loaded.
  virtual bool is_literal(const Node& constant) const = 0;
};

/// The instructions of a group. With a contraction its space is ordered as the product's elements are.
OpenKernel build_kernel(const Group& group, KernelContext& context);
/// A kernel that copies between two windows of one shape. `source` may be a constant instead.
OpenKernel copy_kernel(const OpenView& source, const OpenView& destination,
                       const std::optional<Scalar>& constant = {});
/// The same kernel over `shape`, if each access can be expressed there.
std::optional<OpenKernel> with_space(OpenKernel kernel, const Lengths& shape);

/// Sets `reads`, `writes` and `can_fail` from the work.
void summarize(OpenStep& step);
/// Whether the two may run in either order.
bool are_independent(const OpenStep& a, const OpenStep& b);
/// Null unless the step is one fused kernel.
const OpenKernel* only_kernel(const OpenStep& step);

}  // namespace plait::detail
