#include <cmath>

#include "support.hpp"

namespace plait::testing {
namespace {

std::size_t allocations_in(const std::function<void()>& work) {
  const std::size_t before = allocation_count();
  work();
  return allocation_count() - before;
}

/// The reference back end trades speed for plainness, and allocates.
class AllocationFree : public ::testing::Test {
  void SetUp() override {
    if (device() == Device("reference")) GTEST_SKIP();
    ASSERT_GT(allocations_in([] { counting({1}); }), 0U) << "the allocator does not count";
  }
};

TEST_F(AllocationFree, ATrainingStep) {
  const Graph graph;
  const nn::Sequential model({nn::Dense(256), relu, nn::LayerNorm(), nn::Dense(10)});
  const Tensor logits = model(graph.input("x", f32, {"batch", 300}));
  const Tensor loss = softmax_cross_entropy(logits, graph.input("y", i64, {"batch"})).mean();
  const NamedArrays inputs = {{"x", random_floats({128, 300}, 1)}, {"y", Array::zeros({i64, {128}})}};
  Binding train =
      build({loss}, {.updates = optim::Adam().minimize(loss), .threads = 2}).bind({.inputs = inputs});
  Binding evaluate = build({loss}).bind({.inputs = inputs});
  const auto step = [&] {
    train.run();
    evaluate.run();  // Prepares its weights again, since they changed.
  };
  step();
  const auto first_loss = evaluate.outputs()[0].item<float>();
  for (int turn = 0; turn < 5; ++turn) EXPECT_EQ(allocations_in(step), 0U);
  EXPECT_LT(evaluate.outputs()[0].item<float>(), first_loss);
}

TEST_F(AllocationFree, ARecurrentStepWithItsOwnState) {
  const Graph graph;
  const Tensor state = graph.variable("h", Array::zeros({f32, {1, 32}}), {.trainable = false});
  const Tensor next = nn::Gru(32)(graph.input("x", f32, {1, 1, 8}), {.init_state = state}).last_state;
  Binding stream = build({assign(state, next)})
                       .bind({.inputs = {{"x", random_floats({1, 1, 8}, 1)}},
                              .variables = {{"h", Array::zeros({f32, {1, 32}}, device())}}});
  stream.run();
  EXPECT_EQ(allocations_in([&] { stream.run(); }), 0U);
}

TEST_F(AllocationFree, StagingStridedAndMisalignedArrays) {
  const Graph graph;
  const Executable executable = build({graph.input("a", f32, {2, 3}) + graph.input("b", f32, {2, 3})});
  std::vector<std::byte> bytes(25);
  const Array misaligned = Array::wrap(bytes.data() + 1, {f32, {2, 3}});
  reshape_into(counting({6}), {2, 3}, misaligned);
  const Array result = Array::zeros({f32, {2, 6}}).slice(1, {.step = -2});
  Binding binding = executable.bind(
      {.inputs = {{"a", counting({3, 2}).transpose(0, 1)}, {"b", misaligned}}, .outputs = {{0, result}}});
  binding.run();
  EXPECT_EQ(allocations_in([&] { binding.run(); }), 0U);
  EXPECT_EQ(values_of(result), (Floats{0, 3, 6, 4, 7, 10}));
}

TEST(Bindings, ReadTheirInputsAsTheyAreNow) {
  const Graph graph;
  const Array input = floats({1, 2}).to(device());
  Binding binding = build({graph.input("x", f32, {2}) * 3}).bind({.inputs = {{"x", input}}});
  binding.run();
  reshape_into(floats({5, 6}), {2}, input);
  EXPECT_EQ(values_of(binding.outputs()[0]), (Floats{3, 6}));
  binding.run();
  EXPECT_EQ(values_of(binding.outputs()[0]), (Floats{15, 18}));
}

TEST(Bindings, OutputsMayOverlapInputs) {
  const Graph graph;
  const Tensor x = graph.input("x", f32, {4});
  const Executable executable = build({x.slice(0, {.step = -1}) + 10, x.sum()});
  const Array storage = counting({5}).to(device());
  const Array input = storage.slice(0, {0, 4});
  Binding in_place = executable.bind({.inputs = {{"x", input}}, .outputs = {{0, input}}});
  in_place.run();
  in_place.run();
  EXPECT_EQ(values_of(storage), (Floats{20, 21, 22, 23, 4}));
  EXPECT_EQ(in_place.outputs()[1].item<float>(), 46);

  executable.run({{"x", input}}, {{0, storage.slice(0, {1})}});
  EXPECT_EQ(values_of(storage), (Floats{20, 33, 32, 31, 30}));
  EXPECT_ERROR(executable.run({{"x", input}}, {{0, input}, {1, input.view({}, {})}}), "overlaps");
}

TEST(Bindings, AnEmptyProductStillWritesItsOutput) {
  const Graph graph;
  const Array result = floats(Floats(6, NAN), Shape{2, 3}).to(device());
  build({matmul(graph.input("a", f32, {2, 0}), graph.input("b", f32, {0, 3}))})
      .run({{"a", counting({2, 0})}, {"b", counting({0, 3})}}, {{0, result}});
  EXPECT_EQ(values_of(result), Floats(6, 0));
}

TEST(Bindings, EachHasItsOwnState) {
  const Graph graph;
  const Tensor total = graph.variable("total", floats({100, 100}));
  const Executable add = build({}, {.updates = {assign(total, total + graph.input("x", f32, {}))}});
  const Array totals = Array::zeros({f32, {2, 4}});
  on_threads(4, [&](int thread) {
    const Array column = totals.slice(1, {thread, thread + 1}).reshape({2});
    Binding binding = add.bind(
        {.inputs = {{"x", Array::scalar(static_cast<float>(thread))}}, .variables = {{"total", column}}});
    for (int turn = 0; turn < 50; ++turn) binding.run();
  });
  EXPECT_EQ(values_of(totals), (Floats{0, 50, 100, 150, 0, 50, 100, 150}));
  EXPECT_EQ(values_of(total.value()), (Floats{100, 100}));
}

TEST(Bindings, AVariableMayOverlapAnInput) {
  const Graph graph;
  const Tensor v = graph.variable("v", Array::zeros({f32, {3}}));
  const Tensor x = graph.input("x", f32, {3});
  const Array shared = floats({1, 2, 3}).to(device());
  Binding binding = build({assign(v, v * 10) + x.slice(0, {.step = -1})})
                        .bind({.inputs = {{"x", shared}}, .variables = {{"v", shared}}});
  binding.run();
  EXPECT_EQ(values_of(binding.outputs()[0]), (Floats{13, 22, 31}));
  EXPECT_EQ(values_of(shared), (Floats{10, 20, 30}));
}

TEST(Bindings, NothingIsPreparedFromABoundWeight) {
  const Graph graph;
  const Tensor weight = graph.variable("weight", counting({64, 64}));
  const Executable executable = build({matmul(graph.input("x", f32, {8, 64}), weight * 2).max()});
  const NamedArrays inputs = {{"x", floats(Floats(512, 1), Shape{8, 64})}};
  const Array own = Array::zeros({f32, {64, 64}}, device());
  Binding binding = executable.bind({.inputs = inputs, .variables = {{"weight", own}}});
  binding.run();
  reshape_into(floats(Floats(4096, 1)), {64, 64}, own);
  binding.run();
  EXPECT_EQ(binding.outputs()[0].item<float>(), 128);
  EXPECT_EQ(executable.run(inputs)[0].item<float>(), 2 * 64 * (63 + 4095) / 2);
}

TEST(Bindings, RefuseWrongVariables) {
  const Graph graph;
  const Tensor a = graph.variable("a", counting({2}));
  const Tensor b = graph.variable("b", counting({2}));
  const Executable swap = build({}, {.updates = {assign(a, b), assign(b, a)}});
  const Array array = counting({2});
  const Array read_only = Array::wrap(array.data(), {f32, {2}}, {.read_only = true});
  EXPECT_ERROR(swap.bind({.variables = {{"c", array}}}), "unknown variable \"c\"");
  EXPECT_ERROR(swap.bind({.variables = {{"a", counting({3})}}}), "\"a\"", "f32[2]", "f32[3]");
  EXPECT_ERROR(swap.bind({.variables = {{"a", read_only}}}), "\"a\"", "read-only");
  EXPECT_ERROR(swap.bind({.variables = {{"a", array}, {"b", array}}}), "overlap");
}

TEST(Bindings, NoticeAChangeToAnInputThatDecidesAShape) {
  const Graph graph;
  const Array k = Array::scalar<std::int64_t>(2);
  Binding binding = build({top_k(graph.input("x", f32, {5}), graph.input("k", i64, {})).values})
                        .bind({.inputs = {{"x", counting({5})}, {"k", k}}});
  k.values<std::int64_t>()[0] = 3;
  EXPECT_ERROR(binding.run(), "\"k\"", "[2] to [3]", "bind again");
  k.values<std::int64_t>()[0] = 2;
  binding.run();
  EXPECT_EQ(values_of(binding.outputs()[0]), (Floats{4, 3}));
}

}  // namespace
}  // namespace plait::testing
