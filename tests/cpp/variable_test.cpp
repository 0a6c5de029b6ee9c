#include <atomic>

#include "support.hpp"

namespace plait::testing {
namespace {

struct Variables : ::testing::Test {
  Graph graph;
  Tensor v = graph.variable("v", floats({10, 20, 30, 40}));

  Floats now() const { return values_of(v.value()); }
};

TEST_F(Variables, PersistAndAreSharedByExecutablesOnAnyDevice) {
  const Executable increment = build({}, {.updates = {assign(v, v + 1)}});
  const Executable halve = compile({}, {.updates = {assign(v, v / 2)}, .device = "reference"});
  const Executable read = build({v});
  increment.run();
  increment.run();
  halve.run();
  increment.run();
  EXPECT_EQ(values_of(read.run()[0]), (Floats{7, 12, 17, 22}));
  v.set(floats({1, 2, 3, 4}));
  increment.run();
  EXPECT_EQ(now(), (Floats{2, 3, 4, 5}));
  EXPECT_TRUE(graph.tensor("v").is(v) && graph.variables().at(0).is(v));
}

TEST_F(Variables, CopyTheirValuesInAndOut) {
  const Array given = floats({1, 2, 3, 4});
  v.set(given);
  given.values<float>()[0] = -1;
  v.value().values<float>()[1] = -1;
  EXPECT_EQ(now(), (Floats{1, 2, 3, 4}));
  EXPECT_ERROR(v.set(counting({3})), "\"v\"", "f32[4]", "f32[3]");
}

TEST_F(Variables, AWriteHappensOnlyIfListedOrNeeded) {
  const Tensor written = assign(v, v + 1);
  build({v * 2}).run();
  EXPECT_EQ(now(), (Floats{10, 20, 30, 40}));
  EXPECT_EQ(build({written.sum()}).run()[0].item<float>(), 104);
  EXPECT_EQ(now(), (Floats{11, 21, 31, 41}));
  EXPECT_THROW(build({}, {.updates = {v + 1}}), Error);
}

TEST_F(Variables, AReadSeesTheStartOfTheRunUnlessOrderedAfterWrites) {
  const Tensor written = assign(v, v * 0 + 7);
  const Outputs results = build({v + 0, v.identity({written}), v}, {.updates = {written}}).run();
  EXPECT_EQ(values_of(results[0]), (Floats{10, 20, 30, 40}));
  EXPECT_EQ(values_of(results[1]), Floats(4, 7));
  EXPECT_EQ(values_of(results[2]), (Floats{10, 20, 30, 40}));
}

TEST_F(Variables, CanBeSwapped) {
  const Tensor w = graph.variable("w", counting({4}));
  build({}, {.updates = {assign(v, w), assign(w, v)}}).run();
  EXPECT_EQ(now(), (Floats{0, 1, 2, 3}));
  EXPECT_EQ(values_of(w.value()), (Floats{10, 20, 30, 40}));
}

TEST_F(Variables, WritesToViewsBuildOnEarlierWrites) {
  const Tensor first = graph.full({3}, 1).move_to(v.slice(0, {0, 3}));
  const Tensor left_out = graph.full({4}, 9).move_to(v);
  const Tensor second = graph.constant(floats({2, 3})).move_to(v.reshape({2, 2}).transpose()[0]);
  build({}, {.updates = {second, first}}).run();
  EXPECT_EQ(now(), (Floats{2, 1, 3, 40}));
  EXPECT_ERROR(left_out.move_to(v + 1), "slice_update");
}

TEST_F(Variables, AWriteMayOverlapItsSource) {
  build({}, {.updates = {v.slice(0, {0, 3}).move_to(v.slice(0, {1, 4}))}}).run();
  EXPECT_EQ(now(), (Floats{10, 10, 20, 30}));
}

TEST_F(Variables, AMovingOffsetNeedsOnePlan) {
  const Tensor at = graph.input("at", i64, {});
  const Executable put = build({}, {.updates = {at.to(f32).reshape({1}).move_to(v.dynamic_slice(0, at, 1))}});
  for (const std::int64_t position : {3, 1}) put.run({{"at", Array::scalar(position)}});
  EXPECT_THROW(put.run({{"at", Array::scalar<std::int64_t>(4)}}), Error);
  EXPECT_EQ(now(), (Floats{10, 1, 30, 3}));
  EXPECT_EQ(put.plan_count(), 1U);
}

TEST_F(Variables, AFailedTrainingRunChangesNothing) {
  const Tensor loss = softmax_cross_entropy(v.reshape({1, 4}) / 10, graph.input("label", i64, {1})).mean();
  const Executable train = build({loss}, {.updates = optim::Adam({.learning_rate = 1}).minimize(loss)});
  const auto snapshot = [&] {
    std::vector<Floats> values;
    for (const Tensor& variable : graph.variables()) values.push_back(values_of(variable.value()));
    return values;
  };
  const std::vector<Floats> before = snapshot();
  EXPECT_ERROR(train.run({{"label", Array::from(Ints{4})}}), "4");
  EXPECT_EQ(snapshot(), before);
  train.run({{"label", Array::from(Ints{0})}});
  EXPECT_TRUE(is_near(v.value(), {11, 19, 29, 39}, 1e-4));
}

TEST_F(Variables, PreparedWeightsFollowTheirVariable) {
  const Tensor weight = graph.variable("weight", Array::zeros({f32, {64, 64}}));
  const Executable apply = build({matmul(graph.input("x", f32, {"n", 64}), weight.transpose() + 1).max()});
  const Executable increment = build({}, {.updates = {assign(weight, weight + 1)}});
  const auto result = [&](std::int64_t rows) {
    return apply.run({{"x", floats(Floats(rows * 64, 1), Shape{rows, 64})}})[0].item<float>();
  };
  EXPECT_EQ(result(8), 64);
  increment.run();
  EXPECT_EQ(result(9), 128);
  EXPECT_EQ(result(8), 128);
  weight.set(floats(Floats(4096, 4), Shape{64, 64}));
  EXPECT_EQ(result(8), 320);
  EXPECT_EQ(result(9), 320);
}

TEST_F(Variables, WritersAreSerialisedAndReadersSeeWholeRuns) {
  const Tensor up = graph.variable("up", Array::zeros({f32, {32, 32}}));
  const Tensor down = graph.variable("down", Array::zeros({f32, {32, 32}}));
  const std::vector<Executable> writers = {
      build({}, {.updates = {assign(up, up + 1), assign(down, down - 1)}}),
      build({}, {.updates = {assign(down, down - 1), assign(up, up + 1)}})};
  const Tensor x = graph.input("x", f32, {8, 32});
  const Executable balance = build({(matmul(x, up) + matmul(x, down)).abs().max()});
  std::atomic<int> writing = 2;
  on_threads(6, [&](int thread) {
    if (thread < 2) {
      for (int turn = 0; turn < 100; ++turn) writers[thread].run();
      --writing;
    }
    // Readers that never pause must not starve the writers.
    while (thread >= 2 && writing > 0) EXPECT_EQ(balance.run({{"x", counting({8, 32})}})[0].item<float>(), 0);
  });
  EXPECT_EQ(values_of(up.value()), Floats(1024, 200));
}

}  // namespace
}  // namespace plait::testing
