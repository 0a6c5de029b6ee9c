#pragma once

#include <unordered_set>

#include "compiler/compiler.hpp"
#include "ir/graph_data.hpp"

// The stages of `make_program`, in order.
namespace plait::detail {

/// A graph with every length known and no side effects: writes have become the final values of variables.
struct Dataflow {
  struct Write {
    std::shared_ptr<Variable> variable;
    Value value;
    /// Whether an output depends on the write, so that one to part of a large variable need not wait for the
    /// run's checks.
    bool is_observed = false;
    /// In place of a variable: an input of a loop's body, which the next trip reads.
    Value input;
  };

  GraphRef graph;
  std::vector<Value> outputs;
  std::vector<Write> writes;
  /// See `Program::shape_outputs`.
  int shape_outputs = 0;
  std::optional<VaryingLoop> loop = {};
  /// See `OpenProgram`.
  std::vector<Cache> caches = {};
  Length cache_length = 0, offered_room = 0;

  /// The outputs, then the written values.
  std::vector<Value> results() const;
};

/// Gives every axis a length, which `symbols` may leave open, reads deferred attributes, chooses training or
/// evaluation, orders writes and expands gradients.
Dataflow specialize(const Source& source, const Specialization& specialization, Symbols& symbols,
                    const Target& target, const Evaluator& evaluate);

using ValueSet = std::unordered_set<Value, ValueHash>;

/// `result`, or the GELU, layer norm or attention that it completes. No value of `pinned` is bypassed.
Tensor recognize(const Tensor& result, const ValueSet& pinned, const Target& target);
/// The part of that which finds products and look-ups on quantised values.
std::optional<Tensor> recognize_quantized(const Tensor& result, const ValueSet& pinned, const Target& target);

/// The same for a norm that overflows in `f16`, or an `atan2` that is NaN at the origin. This changes more
/// than rounding, so every back end gets it.
Tensor repair(const Tensor& result, const ValueSet& pinned);

/// The gradients of `outputs`, weighted by `seeds`, with respect to `inputs`. Undefined where there is none.
std::vector<Tensor> backpropagate(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds,
                                  const std::vector<Tensor>& inputs);

/// `base` after `value` is written to `destination`, which is `base` or a chain of views on it.
Tensor write_through(const Tensor& base, const Tensor& destination, const Tensor& value);

/// The elements of a tensor that depends only on constants and lengths.
Lengths evaluate_lengths(const Tensor& tensor, const Evaluator& evaluate);

/// Finds the outputs that are inputs with more joined on. Those that `specialization` says have come back get
/// spare room.
Dataflow with_caches(Dataflow dataflow, const Specialization& specialization, Symbols& symbols);

struct Lowered : Dataflow {
  /// By node: whether it is the same on every run until a variable is set from outside.
  std::vector<bool> is_weight;
};

/// Leaves only primitives and what the target claims: simplified, folded, and each computed once. The
/// operands of an elementwise node then have its shape.
Lowered lower(const Dataflow& dataflow, const Target& target, const Evaluator& evaluate,
              const std::vector<const Variable*>& bound_variables);

/// A cheaper way to compute a primitive, if there is one. It never matches its own result.
std::optional<Tensors> simplify(const Call& call, const Target& target);

/// Cuts out the work that depends only on weights, leaving "prepared" nodes in its place.
std::vector<Preparation> extract_preparations(Lowered& lowered, const Target& target);

/// Fuses a lowered graph into steps, and gives every value a buffer.
OpenProgram schedule(const Dataflow& lowered, const Target& target);

/// A write as buffers: the one that it is for, and the one that its value is computed in.
struct Commit {
  const Dataflow::Write* write;
  int home;
  int staged;
};

/// Moves writes into their own buffers where that is safe, and copies the others there at the end.
void commit_writes(OpenProgram& program, const std::vector<Commit>& commits, const Target& target);

/// Sets `cache_copies`, unless some step does more with the input of a cache than copy it.
void put_cache_copies_first(OpenProgram& program, const std::vector<Cache>& caches);

/// Joins reductions over the same space, so that what they share is read once.
void merge_reductions(OpenProgram& program);

/// Gives products their `prologue` and `followers`.
void join_neighbours(OpenProgram& program, const Target& target);

/// Lets a large elementwise result take the buffer of an operand that nothing reads afterwards.
void overwrite_dying_operands(OpenProgram& program);

/// Joins independent kernels with equal code into one step.
void merge_like_steps(OpenProgram& program);

/// Sets each step's `like`.
void find_like_steps(OpenProgram& program);

/// Whether a specialised node gives its operand as it is.
bool only_renames(const Node& node);
const Node& behind_renaming(const Value& value);

}  // namespace plait::detail
