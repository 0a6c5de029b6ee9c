#include "compiler/verify.hpp"

#include <algorithm>
#include <cstdlib>

#include "compiler/control_flow.hpp"
#include "core/process/made_once.hpp"

namespace plait::detail {
namespace {

/// Runs a check, and tells where it failed.
void checking_pass(std::string_view pass, const std::function<void()>& check) {
  if (!is_verifying()) return;
  try {
    check();
  } catch (const Error& error) {
    fail_because(error, "a fault in Plait's compiler, after {}", pass);
  }
}

void require_defined(const GraphData& graph, const Value& value, int reader) {
  const Node* node = value.node;
  if (node == nullptr || node->id < 0 || node->id >= std::ssize(graph.nodes) ||
      &graph.nodes[node->id] != node)
    fail("it reads a value that is not in its graph");
  if (node->id >= reader) fail("it reads %{}, which comes later", node->id);
  if (value.index < 0 || value.index >= std::ssize(node->results))
    fail("it reads result {} of %{}, which has {}", value.index, node->id, node->results.size());
}

void verify_types(const Call& call) {
  const Node& node = call.node();
  for (const TensorType& type : node.results) {
    if (!type.is_static()) fail("its result {} has an open length", type);
  }
  // The type of a source is given, not derived.
  if (node.op->kind == OpKind::source) return;
  const Types inferred = node.op->infer(call);
  const auto is_same = [](const TensorType& a, const TensorType& b) {
    return a.dtype == b.dtype && a.shape == b.shape;
  };
  const auto show = [](const TensorType& type) { return to_string(type); };
  if (!std::ranges::equal(inferred, node.results, is_same))
    fail("it gives {}, but its operands make {}", join(node.results, ", ", show), join(inferred, ", ", show));
}

using NodeCheck = std::function<void(const Call&)>;

void verify_graph(const GraphRef& graph, const std::vector<Value>& results, const NodeCheck& check) {
  // From the last node back, so that no value is followed before it has been checked.
  std::vector<bool> is_needed(graph->nodes.size());
  const auto need = [&](const std::vector<Value>& values, int reader) {
    for (const Value& value : values) {
      require_defined(*graph, value, reader);
      is_needed[value.node->id] = true;
    }
  };
  need(results, static_cast<int>(graph->nodes.size()));
  for (int id = static_cast<int>(graph->nodes.size()); id-- > 0;) {
    if (!is_needed[id]) continue;
    const Node& node = graph->nodes[id];
    try {
      need(node.inputs, id);
      check(Call(graph, node));
      // A gradient's rule stays as it was traced until it is applied.
      if (node.is(Op::custom_gradient)) continue;
      for (const Subgraph& body : node.subgraphs) verify_graph(body.graph, body.results, check);
    } catch (const Error& error) {
      fail_because(error, "%{} = {}", id, node.op->id);
    }
  }
}

void verify_specialized(const Call& call) {
  if (call.node().is_one_of({Op::write, Op::gradients, Op::placeholder}))
    fail("it should have been resolved");
  for (const auto& [name, attribute] : call.node().attributes) {
    if (std::holds_alternative<Deferred>(attribute)) fail("its attribute {} is still deferred", quote(name));
  }
  verify_types(call);
}

void verify_dataflow(const Dataflow& dataflow, const NodeCheck& check) {
  verify_graph(dataflow.graph, dataflow.results(), check);
}

void require_within(const Program& program, int buffer, DType dtype, const Window& window) {
  if (buffer < 0 || buffer >= std::ssize(program.buffers)) fail("there is no buffer {}", buffer);
  if (window.size() == 0) return;
  int64_t first = window.offset, last = window.offset;
  for (std::size_t axis = 0; axis < window.shape.size(); ++axis)
    (window.strides[axis] < 0 ? first : last) += (window.shape[axis] - 1) * window.strides[axis];
  const std::size_t bytes = program.buffers[buffer].bytes;
  if (first < 0 || (last + 1) * size_of(dtype) > bytes)
    fail("it reaches elements {} to {} of {} in buffer {}, which has {} bytes", first, last, dtype, buffer,
         bytes);
}

void verify_kernel(const Program& program, const Step& step, const Kernel& kernel) {
  for (int position = 0; const Instruction& instruction : kernel.instructions) {
    if (std::ranges::max(instruction.operands) >= position++)
      fail("instruction {} reads a later one", position - 1);
    if (instruction.access < 0 || instruction.kind == Instruction::Kind::iota) continue;
    const KernelAccess& access = kernel.accesses.at(instruction.access);
    require_within(program, access.buffer, instruction.dtype, {kernel.shape, access.strides, access.offset});
    if (!contains(instruction.kind == Instruction::Kind::store ? step.writes : step.reads, access.buffer))
      fail("it does not list its use of buffer {}", access.buffer);
  }
}

void verify_work(const Program& program, const Step& step) {
  if (const auto* fused = std::get_if<FusedStep>(&step.work)) {
    for (const Kernel& kernel : fused->kernels) verify_kernel(program, step, kernel);
  } else if (const auto* product = std::get_if<ContractionStep>(&step.work)) {
    ContractionStep::for_each_kernel(*product,
                                     [&](const Kernel& kernel) { verify_kernel(program, step, kernel); });
  } else {
    const auto& call = std::get<CallStep>(step.work);
    for (const BufferView& view : joined(call.inputs, call.outputs)) {
      if (view.buffer >= 0) require_within(program, view.buffer, view.dtype, view.window);
    }
  }
}

/// An update, and a loop that stacks its results, may start from elements that nothing has written.
bool may_read_unwritten(const Step& step) {
  const auto* call = std::get_if<CallStep>(&step.work);
  return call != nullptr && (call->op->id == Op::update || call->op->id == Op::repeat);
}

void verify_program(const Program& program) {
  for (const Buffer& buffer : program.buffers) {
    if (buffer.role == Buffer::Role::arena && buffer.arena_offset + buffer.bytes > program.arena_bytes)
      fail("a buffer ends beyond the arena");
  }
  std::vector<bool> is_written(program.buffers.size());
  for (int position = 0; const Step& step : program.steps) {
    try {
      if (std::ranges::any_of(step.after, [&](int other) { return other >= position; }))
        fail("it waits for a later step");
      verify_work(program, program.spelled_out(position));
      for (const int buffer : step.writes) is_written.at(buffer) = true;
      for (const int index : step.reads) {
        const Buffer& buffer = program.buffers.at(index);
        if (buffer.role == Buffer::Role::arena && buffer.bytes != 0 && !is_written[index] &&
            !may_read_unwritten(step))
          fail("it reads buffer {}, which nothing has written", index);
      }
    } catch (const Error& error) {
      fail_because(error, "step {}", position);
    }
    if (const auto* call = std::get_if<CallStep>(&step.work)) {
      for (const auto& body : call->bodies) verify_program(*body);
    }
    ++position;
  }
  for (const Preparation& preparation : program.weights->prepared) verify_program(*preparation.program);
}

}  // namespace

bool is_verifying() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): Plait never sets one
  return made_once([] { return std::getenv("PLAIT_VERIFY") != nullptr; });
}

void verify(const Dataflow& dataflow, std::string_view pass) {
  checking_pass(pass, [&] { verify_dataflow(dataflow, verify_specialized); });
}

void verify_lowered(const Dataflow& lowered, const Target& target, std::string_view pass) {
  const auto check = [&](const Call& call) {
    verify_specialized(call);
    const OpKind kind = call.node().op->kind;
    const bool needs_claim = kind == OpKind::composite || kind == OpKind::contract;
    if (kind == OpKind::structural || (needs_claim && !target.claims(call)))
      fail("the back end cannot run it");
    const auto has_result_shape = [&](const Value& input) {
      return input.type().shape == call.result_type().shape;
    };
    if (kind == OpKind::elementwise && !std::ranges::all_of(call.node().inputs, has_result_shape))
      fail("an operand has not been broadcast");
  };
  checking_pass(pass, [&] { verify_dataflow(lowered, check); });
}

void verify(const Program& program, std::string_view pass) {
  checking_pass(pass, [&] { verify_program(program); });
}

}  // namespace plait::detail
