// Branches and loops whose course is known at import are built in place.
#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

bool is_true(const Op& op, const Tensor& condition) {
  return op.require_known(condition, "the condition").item<bool>();
}

/// Where the condition is data, both branches run and it picks between their results.
Tensors translate_if(const Op& op) {
  op.ignore({"then_branch", "else_branch"});
  if (op.known(op[0])) return op.call(is_true(op, op[0]) ? "then_branch" : "else_branch", {});
  Tensors results = op.call("then_branch", {});
  const std::vector<Tensor> others = op.call("else_branch", {});
  if (others.size() != results.size()) fail("the branches give different numbers of outputs");
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].shape() != others[i].shape() || contains(others[i].shape(), Dim())) {
      fail("the condition depends on the feeds, so the branches must give one shape, but give {} and {}",
           results[i], others[i]);
    }
    results[i] = where(op[0].reshape(Dims()), results[i], others[i]);
  }
  return results;
}

/// The state of a loop, and what each step has given besides.
struct Unrolled {
  std::vector<Tensor> state;
  std::vector<std::vector<Tensor>> collected = {};

  void add_step(const std::vector<Tensor>& results) {
    if (results.size() < state.size()) fail("the body has too few outputs");
    state = part(results, 0, std::ssize(state));
    collected.resize(results.size() - state.size());
    for (std::size_t i = 0; i < collected.size(); ++i) collected[i].push_back(results[state.size() + i]);
  }
};

Tensors translate_loop(const Op& op) {
  op.ignore({"body"});
  if (!op.has(0) && !op.has(1)) fail("the loop never ends");
  const int64_t count = op.has(0) ? op.require_known(op[0], "the trip count").item<int64_t>()
                                  : std::numeric_limits<int64_t>::max();
  Unrolled loop{joined(std::vector{op.has(1) ? op[1] : op.graph().full({}, true, boolean)}, op.operands(2))};
  for (int64_t step = 0; step < count && (!op.has(1) || is_true(op, loop.state[0])); ++step)
    loop.add_step(op.call("body", joined(std::vector{op.graph().full({}, step, i64)}, loop.state)));
  Tensors results = part(loop.state, 1);
  for (const std::vector<Tensor>& steps : loop.collected) results.push_back(stack(steps));
  return results;
}

Tensors translate_scan(const Op& op) {
  if (op.opset() < 9) fail("the form with a batch axis, from before opset 9, is not supported");
  const std::vector<Tensor> operands = op.operands();
  const int64_t count = op.integer("num_scan_inputs");
  if (count < 1 || count > op.size()) fail("num_scan_inputs cannot be {}", count);
  const auto setting = [&](std::string_view name, std::size_t position) {
    const Ints values = op.ints(name, Ints());
    return position < values.size() ? values[position] : 0;
  };
  const auto directed = [&](const Tensor& x, std::string_view directions, std::size_t position) {
    return setting(directions, position) != 0 ? x.slice(0, {.step = -1}) : x;
  };

  std::vector<Tensor> sequences = part(operands, op.size() - count);
  for (std::size_t i = 0; Tensor & x : sequences) {
    const int axis = normalize_axis(setting("scan_input_axes", i), x.rank());
    x = x.permute(joined(Ints{axis}, sequence(0, axis), sequence(axis + 1, x.rank())));
    x = directed(x, "scan_input_directions", i++);
    if (x.dim(0).size() < 1 || x.dim(0) != sequences[0].dim(0))
      fail("the scanned axes must have one known length that is not 0");
  }
  Unrolled scan{part(operands, 0, op.size() - count)};
  for (int64_t step = 0; step < sequences[0].dim(0).size(); ++step) {
    std::vector<Tensor> arguments = scan.state;
    for (const Tensor& x : sequences) arguments.push_back(x[step]);
    scan.add_step(op.call("body", arguments));
  }
  op.ignore({"scan_output_axes", "scan_output_directions"});
  Tensors results = scan.state;
  for (std::size_t i = 0; std::vector<Tensor> & steps : scan.collected) {
    if (setting("scan_output_directions", i) != 0) std::ranges::reverse(steps);
    results.push_back(stack(steps, setting("scan_output_axes", i++)));
  }
  return results;
}

}  // namespace

Operators control_flow_operators() {
  return {{"If", translate_if}, {"Loop", translate_loop}, {"Scan", translate_scan}};
}

}  // namespace plait::detail::onnx
