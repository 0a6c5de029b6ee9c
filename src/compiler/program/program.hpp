#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compiler/program/kernel.hpp"
#include "ir/operation.hpp"

namespace plait::detail {

/// Memory that a program's steps use. The runtime supplies an address for each one that is not empty.
/// Buffers are dense, aligned to `Backend::alignment`, and do not overlap unless both are only read, or both
/// are in the arena at different times.
struct Buffer {
  enum class Role : std::uint8_t { input, output, variable, constant, prepared, table, arena };

  Role role = Role::arena;
  /// The position in `Source::inputs`, in the outputs, in a list of `Weights`, or in `Program::tables`.
  int index = 0;
  std::size_t bytes = 0;
  /// Where an arena buffer starts in the arena; a multiple of 256.
  std::size_t arena_offset = 0;
  /// By any step of its program.
  bool is_written = false;
};

/// An operand of a step: a window on the elements of a buffer.
template <class Int>
struct BasicBufferView {
  /// -1 for an optional operand that was left out, or an optional result that nothing reads.
  int buffer = -1;
  DType dtype = f32;
  BasicWindow<Int> window;
};
using BufferView = BasicBufferView<int64_t>;

/// Kernels that do not depend on each other and have equal instructions, such as an optimiser's. When there
/// are several, each has one axis and reduces nothing, and they differ only in length, buffers and offsets.
template <class Int>
struct BasicFusedStep {
  std::vector<BasicKernel<Int>> kernels;
};
using FusedStep = BasicFusedStep<int64_t>;

/// `product[batch, row, column] = sum over depth of a[batch, row, depth] * b[batch, depth, column]`,
/// accumulated in `compute_type(dtype)`. Each of the four indices runs row-major over the axes of its
/// windows, which are coalesced and have at least one axis.
template <class Int>
struct BasicContractionStep {
  struct Factor {
    int buffer = -1;
    Int offset = 0;
    BasicWindow<Int> batch;
    /// The rows of `a`, or the columns of `b`.
    BasicWindow<Int> free;
    BasicWindow<Int> depth;
  };

  DType dtype = f32;
  Factor a;
  Factor b;
  /// Non-zero when `b` was packed by the back end, dense, as `[batch, ceil(columns / width), depth, width]`.
  int64_t packed_width = 0;
  /// For packed weights of another type than the sums: the attributes that say how the back end laid them
  /// out.
  std::optional<Attributes> packing = {};
  /// The attributes of a back end's own kind of contraction, such as a convolution that pads as it reads.
  /// They include "space" and "depth". The factors are then whole, dense buffers that only they describe.
  std::optional<Attributes> form = {};
  /// Stores the results. Its space is exactly `[batch, rows, columns]`, it reduces nothing, and it stores to
  /// no buffer that the step reads. With nothing fused it is a `product` and a `store`.
  BasicKernel<Int> epilogue;
  /// Where a target `joins_neighbours`: at most one kernel that runs first and makes the one row of `a`.
  /// Nothing else reads that row, and the rest of the step reads nothing else that the kernel stores.
  std::vector<BasicKernel<Int>> prologue = {};
  /// And independent kernels that run last, and reduce nothing. Each element of one reads a result that the
  /// epilogue stored, and at most its partner. Runs of `pair_distance` columns alternate with their partners.
  std::vector<BasicKernel<Int>> followers = {};
  int64_t pair_distance = 0;

  Int batches() const { return epilogue.shape[0]; }
  Int rows() const { return epilogue.shape[1]; }
  Int columns() const { return epilogue.shape[2]; }
  Int depth() const { return a.depth.size(); }

  /// Visits the kernels of a step, which may be constant, in the order that they run.
  static void for_each_kernel(auto& step, const auto& visit) {
    for (auto& kernel : step.prologue) visit(kernel);
    visit(step.epilogue);
    for (auto& kernel : step.followers) visit(kernel);
  }
};
using ContractionStep = BasicContractionStep<int64_t>;

struct Program;
struct OpenProgram;

/// One operation that the back end implements by hand. Outputs are whole, dense buffers that no input
/// overlaps. Inputs are dense and whole too, unless the operation `takes_strides`.
template <class Int>
struct BasicCallStep {
  const OpDef* op = nullptr;
  Attributes attributes;
  std::vector<BasicBufferView<Int>> inputs;
  std::vector<BasicBufferView<Int>> outputs;
  /// An index into `Program::checks` if the node has a "limit" attribute, else -1.
  int check = -1;
  /// For a branch or a loop, which the runtime drives: no back end sees such a step.
  std::vector<std::shared_ptr<const std::conditional_t<std::same_as<Int, Length>, OpenProgram, Program>>>
      bodies;

  /// Whether it is such a step, or calls a user's function.
  bool is_hosted() const { return !bodies.empty() || op->id == Op::host_call; }
};
using CallStep = BasicCallStep<int64_t>;

template <class Int>
struct BasicStep {
  /// Empty in an instance if the step is `like` another.
  std::variant<BasicFusedStep<Int>, BasicContractionStep<Int>, BasicCallStep<Int>> work;
  /// Every buffer that it reads or writes, but for `scratch`.
  std::vector<int> reads;
  std::vector<int> writes;
  /// An arena buffer of `Draft::scratch_bytes` for this step alone, or -1.
  int scratch = -1;
  /// Whether it holds a check that can fail the run.
  bool can_fail = false;
  /// Where steps may overlap: the earlier ones that must be complete first, reuse of the arena included. A
  /// step that writes a variable follows every earlier step that can fail, and must store nothing to a
  /// variable once one has failed.
  std::vector<int> after;
  std::shared_ptr<const Origin> origin;
  /// An earlier step whose work differs only in its buffers, as a model's layers do; or -1.
  int like = -1;
  /// Whether its lengths differ between the instances of its plan.
  bool is_open = false;
};
using Step = BasicStep<int64_t>;

/// The buffer that `step` uses where `first`, which it is like, uses `buffer`.
int counterpart(const Step& first, const Step& step, int buffer);
/// Calls `visit` once for each place where a step's work names a buffer, which it may change.
void for_each_named_buffer(Step& step, const std::function<void(int&)>& visit);

/// What a back end has worked out for a step. It may refer to the step.
struct Draft {
  virtual ~Draft() = default;
  virtual std::size_t scratch_bytes() const = 0;
};

/// A test of indices. They must lie from `lowest` to `limit - 1`; a negative one has `limit` added.
struct Check {
  int64_t lowest = 0;
  int64_t limit = 0;
  /// What is counted, such as "index" or "label"; or a whole message, with "{}" for the index.
  std::string noun;
  std::shared_ptr<const Origin> origin;

  /// From the attributes "lowest", "limit" and "noun".
  static Check of(const Node& node);
  std::string message(int64_t index) const;
  /// The error of a run that met `index`.
  Error error(int64_t index) const;
};

/// A value that depends only on constants and on variables that the program does not write, such as packed
/// weights. The runtime computes it once, shares it between plans, and remakes it when such a variable
/// changes.
struct Preparation {
  /// Equal keys within one executable mean equal values.
  std::string key;
  /// It has one output, no inputs, no writes and no preparations of its own.
  std::shared_ptr<const Program> program;
};

/// What a program reads that is the same at every length.
struct Weights {
  struct UsedVariable {
    std::shared_ptr<Variable> variable;
    bool is_written = false;
  };

  /// Those that the steps use. The ones behind `prepared` are listed in their own programs.
  std::vector<UsedVariable> variables;
  /// Dense and on the host. Plans that share a large constant hold the same address.
  std::vector<Array> constants;
  std::vector<Preparation> prepared;
};

/// An output that is an input with more joined on, as a decoder's keys and values are.
struct Cache {
  int input, output, axis;
};

/// The work of one run at fixed shapes. Running the steps in order is always right.
struct Program {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  /// By step, or empty. Null for one that is like another, and where a back end makes none.
  std::vector<std::unique_ptr<const Draft>> drafts;
  std::vector<Check> checks;
  std::vector<ArrayDescriptor> outputs;
  std::shared_ptr<const Weights> weights;
  /// Constants that follow from this run's lengths.
  std::vector<Array> tables;
  std::size_t arena_bytes = 0;
  /// Not 0 for a stage that another follows. That many outputs then decide the next one's shapes, or are the
  /// operands of a loop between the two, and the rest are further inputs. Only the last stage writes
  /// variables.
  int shape_outputs = 0;

  std::vector<Cache> caches;
  /// Not 0 if the outputs of `caches` have spare room: they are filled only this far.
  int64_t cache_length = 0;
  /// Whether those outputs must hold their inputs already.
  bool appends_in_place = false;

  /// With work of its own, whether or not it is like another.
  Step spelled_out(int step) const;
  /// Sets `Buffer::is_written`.
  void mark_written_buffers();
};

std::string to_string(const Program& program);

}  // namespace plait::detail
