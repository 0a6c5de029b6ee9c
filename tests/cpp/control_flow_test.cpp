#include "support.hpp"

namespace plait::testing {
namespace {

using State = const std::vector<Tensor>&;

/// The number of steps that the Collatz sequence takes from `start` to 1, and its peak.
std::vector<Tensor> collatz(const Tensor& start) {
  const auto step = [](State state) {
    const Tensor& n = state[0];
    const Tensor next = if_else(
        n % 2 == 0, [&] { return std::vector{floor_divide(n, 2)}; },
        [&] { return std::vector{3 * n + 1}; })[0];
    return std::vector{next, state[1] + 1, maximum(state[2], next)};
  };
  const std::vector<Tensor> last =
      while_loop({start, full_like(start, 0), start}, [](State state) { return state[0] > 1; }, step);
  return {last[1], last[2]};
}

TEST(ControlFlow, ALoopOfBranchesAllocatesNothing) {
  const Graph graph;
  Binding binding = build(collatz(graph.input("start", i64, {})))
                        .bind({.inputs = {{"start", Array::from(Ints{27}).reshape({})}}});
  binding.run();
  const std::size_t before = allocation_count();
  binding.run();
  EXPECT_TRUE(allocation_count() == before || device() == Device("reference"));
  EXPECT_EQ(binding.outputs()[0].item<std::int64_t>(), 111);
  EXPECT_EQ(binding.outputs()[1].item<std::int64_t>(), 9232);
}

TEST(ControlFlow, ThreadsShareALoopAndItsStages) {
  const Graph graph;
  const Tensor count = graph.input("count", i64, {});
  const Tensor squares =
      for_loop(count, {}, [](const Tensor& index, State) { return std::vector{index * index}; })[0];
  const Executable executable = build({compress(squares, squares % 2 == 1).sum()});
  on_threads(4, [&](int thread) {
    for (std::int64_t odd = thread; odd < 12; ++odd) {
      const Outputs sum = executable.run({{"count", Array::from(Ints{2 * odd}).reshape({})}});
      EXPECT_EQ(sum[0].item<std::int64_t>(), odd * (4 * odd * odd - 1) / 3);
    }
  });
}

TEST(ControlFlow, AnEmptyFunctionOrAnUndefinedTensorIsAnError) {
  const Graph graph;
  const Tensor x = graph.input("x", f32, {2});
  EXPECT_ERROR(for_loop(2, {x}, nullptr), "the function is empty", "control_flow_test.cpp");
  EXPECT_ERROR(for_loop(2, {x}, [](const Tensor&, State) { return std::vector<Tensor>(1); }), "undefined");
  EXPECT_ERROR(scan({}, {Tensor()}, [](State state, State) { return state; }), "undefined");
  EXPECT_ERROR(non_zero(Tensor()), "non_zero", "undefined");
}

}  // namespace
}  // namespace plait::testing
