// From groups of nodes to steps on buffers.
#include <algorithm>

#include "compiler/control_flow.hpp"
#include "compiler/schedule/collectives.hpp"
#include "compiler/schedule/fusion.hpp"
#include "core/process/cancellation.hpp"
#include "ops/build.hpp"

namespace plait::detail {
namespace {

using Kind = Instruction::Kind;
using Role = Buffer::Role;

Length bytes_of(const TensorType& type) { return type.count() * size_of(type.dtype); }

/// Gives every result a computed value of its own, which can then live in the result's buffer.
Dataflow with_distinct_results(Dataflow dataflow, const Target& target) {
  ValueSet taken;
  const auto make_distinct = [&](Value& value) {
    while (target.optimizes() && value.node->op->kind == OpKind::view &&
           window_of(*value.node).is_whole(value.node->inputs[0].type().count())) {
      value = value.node->inputs[0];
    }
    const OpKind kind = value.node->op->kind;
    if (value.type().count() == 0 ||
        (kind != OpKind::source && kind != OpKind::view && taken.insert(value).second))
      return;
    const Node copy{
        .op = &find_op(Op::copy), .inputs = {value}, .results = {value.type()}, .origin = value.node->origin};
    value = value_of(append_node(dataflow.graph, copy)[0]);
  };
  std::erase_if(dataflow.writes,
                [](const Dataflow::Write& write) { return write.value.type().count() == 0; });
  for (Dataflow::Write& write : dataflow.writes) make_distinct(write.value);
  for (Value& output : dataflow.outputs) make_distinct(output);
  return dataflow;
}

/// Where each layer has numbers of its own, such as a quantiser's scales, those are data. The layers' steps
/// are then alike, and share their drafts and kernels.
std::unordered_set<const Node*> particular_numbers(const std::vector<Group>& groups) {
  constexpr int most_readers = 6;
  constexpr std::size_t least_numbers = 32;
  std::unordered_map<const Node*, int> readers;
  for (const Group& group : groups) {
    for (const Read& read : group.reads) {
      if (read.value.node->is(Op::constant) && read.value.type().count() == 1) ++readers[read.value.node];
    }
  }
  std::unordered_set<const Node*> particular;
  for (const auto& [node, count] : readers) {
    const Array& number = node->attributes.array();
    // Back ends look for a ReLU's 0, and wider integers are positions.
    const bool may_vary =
        is_floating(number.dtype()) ? number.item<double>() != 0 : size_of(number.dtype()) <= 4;
    if (count <= most_readers && may_vary) particular.insert(node);
  }
  return particular.size() >= least_numbers ? particular : decltype(particular)();
}

class Scheduler final : KernelContext {
 public:
  Scheduler(const Dataflow& dataflow, const Target& target) : dataflow_(dataflow), target_(target) {}

  OpenProgram run() {
    const std::vector<Group> groups = fuse(dataflow_, target_);
    for (const Group& group : groups) {
      for (const Read& read : group.reads) last_reader_[read.value] = &group;
    }
    particular_ = particular_numbers(groups);
    for (const Value& result : dataflow_.results()) last_reader_[result] = nullptr;
    for (const Group& group : groups) {
      check_cancelled();
      group.is_call ? emit_call(group) : emit_fused(group);
    }

    for (int index = 0; const Value& output : dataflow_.outputs) {
      if (output.type().count() != 0)
        program_.buffers[buffer_of(output)] = {Role::output, index, bytes_of(output.type())};
      ++index;
    }
    std::vector<Commit> commits;
    for (const Dataflow::Write& write : dataflow_.writes) {
      const int home = write.variable ? variable_buffer(write.variable) : buffer_of(write.input);
      commits.push_back({&write, home, buffer_of(write.value)});
      if (write.variable) program_.weights->variables[program_.buffers[home].index].is_written = true;
    }
    if (target_.optimizes()) merge_reductions(program_);
    hasten_collectives(program_);
    commit_writes(program_, commits, target_);
    if (dataflow_.cache_length != 0) put_cache_copies_first(program_, dataflow_.caches);
    join_neighbours(program_, target_);
    if (target_.optimizes()) overwrite_dying_operands(program_);
    merge_like_steps(program_);
    for (OpenStep& step : program_.steps) {
      step.is_open = std::ranges::any_of(joined(step.reads, step.writes), [&](int buffer) {
        return !program_.buffers[buffer].bytes.is_fixed();
      });
    }
    if (target_.optimizes()) find_like_steps(program_);
    return std::move(program_);
  }

 private:
  int add_buffer(Role role, std::size_t index, const Length& bytes) {
    program_.buffers.push_back({role, static_cast<int>(index), bytes});
    return static_cast<int>(program_.buffers.size()) - 1;
  }

  int variable_buffer(const std::shared_ptr<Variable>& variable) {
    const auto [entry, is_new] = variable_buffers_.try_emplace(variable.get());
    if (is_new) {
      entry->second =
          add_buffer(Role::variable, program_.weights->variables.size(), variable->descriptor().byte_size());
      program_.weights->variables.push_back({variable});
    }
    return entry->second;
  }

  int buffer_of(const Value& value) override {
    const Node& node = *value.node;
    if (node.is(Op::none)) return -1;
    if (node.variable) return variable_buffer(node.variable);
    const auto [entry, is_new] = buffers_.try_emplace(value);
    if (!is_new) return entry->second;
    const Length bytes = bytes_of(value.type());
    if (node.op->tabulate != nullptr) {
      program_.tables.push_back({node.op, node.attributes});
      return entry->second = add_buffer(Role::table, program_.tables.size() - 1, bytes);
    }
    if (node.is(Op::constant)) {
      program_.weights->constants.push_back(node.attributes.array());
      return entry->second = add_buffer(Role::constant, program_.weights->constants.size() - 1, bytes);
    }
    if (node.is(Op::input) || node.is(Op::prepared)) {
      return entry->second = add_buffer(node.is(Op::input) ? Role::input : Role::prepared,
                                        node.attributes.integer("position"), bytes);
    }
    return entry->second = add_buffer(Role::arena, 0, bytes);
  }

  int add_check(const Node& node) override {
    const Attributes& attributes = node.attributes;
    program_.checks.push_back(
        {attributes.length("lowest"), attributes.length("limit"), attributes.text("noun"), node.origin});
    return static_cast<int>(program_.checks.size()) - 1;
  }

  bool is_literal(const Node& constant) const override { return !particular_.contains(&constant); }

  OpenView view_of(const Read& read) { return {buffer_of(read.value), read.value.type().dtype, read.window}; }

  OpenView temporary(DType dtype, const Lengths& shape) {
    return {add_buffer(Role::arena, 0, bytes_of({dtype, shape})), dtype, OpenWindow::dense(shape)};
  }

  void add_step(decltype(OpenStep::work) work, const Node& node) {
    summarize(program_.steps.emplace_back(OpenStep{.work = std::move(work), .origin = node.origin}));
  }

  void emit_call(const Group& group) {
    const Member& member = group.members[0];
    const Node& node = *member.node;
    OpenCall call{.op = node.op,
                  .attributes = node.attributes,
                  .check = node.attributes.has("limit") ? add_check(node) : -1,
                  .bodies = schedule_bodies(node, target_)};
    for (const Read& read : group.reads) call.inputs.push_back(view_of(read));
    for (int i = 0; i < std::ssize(node.results); ++i) {
      const Value result{member.result.node, i};
      const bool is_skipped = node.op->has_optional_results && !last_reader_.contains(result);
      call.outputs.push_back({is_skipped ? -1 : buffer_of(result), result.type().dtype,
                              OpenWindow::dense(result.type().lengths())});
    }
    add_step(std::move(call), node);
  }

  void emit_fused(const Group& group) {
    const Member& root = group.members[0];
    if (root.node->op->kind != OpKind::update) return emit_kernel(group);

    // An update takes over its base's buffer if nothing reads the base afterwards. Otherwise it starts from a
    // copy.
    const Read& base = group.reads[root.reads[0]];
    const Node& producer = *base.value.node;
    const bool is_whole = base.window.is_whole(base.value.type().count());
    const bool takes_over =
        is_whole && producer.op->kind != OpKind::source && last_reader_[base.value] == &group;
    if (takes_over) buffers_[root.result] = buffer_of(base.value);
    const OpenView whole{buffer_of(root.result), root.result.type().dtype,
                         OpenWindow::dense(base.window.shape)};

    if (!takes_over && !producer.is(Op::empty)) {
      const bool is_fill = producer.is(Op::constant) && base.value.type().count() == 1;
      const OpenKernel copy =
          is_fill ? copy_kernel(whole, whole, load_scalar(whole.dtype, producer.attributes.array().data()))
                  : copy_kernel(view_of(base), whole);
      add_step(OpenFusedStep{{copy}}, *root.node);
    }
    emit_kernel(group);
  }

  void emit_kernel(const Group& group) {
    OpenKernel kernel = build_kernel(group, *this);
    const Node& root = *group.members[0].node;
    if (!group.has_contraction) return add_step(OpenFusedStep{{std::move(kernel)}}, root);

    const Member& member = *std::ranges::find(group.members, OpKind::contract,
                                              [](const Member& any) { return any.node->op->kind; });
    const OpenView a = view_of(group.reads[member.reads[0]]);
    const OpenView b = view_of(group.reads[member.reads[1]]);
    OpenContraction step = describe_contraction(*member.node, a.window, b.window);
    step.a.buffer = a.buffer;
    step.b.buffer = b.buffer;
    if (std::optional<OpenKernel> epilogue = with_space(kernel, step.epilogue.shape)) {
      step.epilogue = *std::move(epilogue);
      return add_step(std::move(step), *member.node);
    }

    // Some operand does not run along rows and columns, so the product is stored and the rest reads it back.
    const OpenView product = temporary(step.dtype, step.epilogue.shape);
    step.epilogue.accesses = {{product.buffer, product.window.strides}};
    step.epilogue.instructions = {
        {.kind = Kind::product, .dtype = step.dtype},
        {.kind = Kind::store, .dtype = step.dtype, .operands = {0, -1, -1}, .access = 0}};
    add_step(std::move(step), *member.node);
    Instruction& load = *std::ranges::find(kernel.instructions, Kind::product, &Instruction::kind);
    load.kind = Kind::load;
    load.access = static_cast<int>(kernel.accesses.size());
    kernel.accesses.push_back({product.buffer, OpenWindow::dense(kernel.shape).strides});
    add_step(OpenFusedStep{{std::move(kernel)}}, root);
  }

  const Dataflow& dataflow_;
  const Target& target_;
  OpenProgram program_;
  std::unordered_set<const Node*> particular_;
  ValueMap<int> buffers_;
  std::unordered_map<const Variable*, int> variable_buffers_;
  /// Null for a result, which is read after the last step.
  ValueMap<const Group*> last_reader_;
};

}  // namespace

OpenProgram schedule(const Dataflow& lowered, const Target& target) {
  OpenProgram program = Scheduler(with_distinct_results(lowered, target), target).run();
  for (const Value& output : lowered.outputs) program.outputs.push_back(output.type());
  return program;
}

}  // namespace plait::detail
