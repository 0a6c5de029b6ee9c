#include <atomic>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "support.hpp"

namespace plait::testing {
namespace {

/// Long enough for work that is wrongly free to start. A pass never depends on it.
constexpr Seconds moment(0.02);

TEST(Events, OnlyRiseAndWaitsConsumeNothing) {
  const Event event;
  EXPECT_TRUE(event.wait(0, Seconds(0)));
  EXPECT_FALSE(event.wait(1, Seconds(-1)));
  const std::jthread signaller([=] { event.signal(5); });
  EXPECT_TRUE(event.wait(5, Seconds(INFINITY)));
  event.signal(2);
  event.wait(3);
  EXPECT_EQ(event.value(), 5U);
  EXPECT_FALSE(event.wait(6, moment));
  EXPECT_ERROR(event.wait(6, Seconds(NAN)), "not a number");
}

TEST(Events, CallEachCallbackOnceAndOutsideAnyLock) {
  const Event event;
  std::vector<int> calls;
  event.on_reached(9, [&] { calls.push_back(9); });
  event.on_reached(2, [&] {
    calls.push_back(2);
    event.signal(9);
  });
  event.on_reached(1, [] { throw std::runtime_error("from a callback"); });
  event.on_reached(0, [&] { calls.push_back(0); });
  EXPECT_ERROR(event.signal(3), "from a callback");
  event.signal(10);
  EXPECT_EQ(calls, (std::vector{0, 2, 9}));
}

struct Queues : ::testing::Test {
  Graph graph;
  Tensor x = graph.input("x", f32, {"n"});
  Executable twice = build({x * 2});
  Executable pick = build({gather(x, graph.input("i", i64, {}))});
  Event event;
  Queue queue;

  static NamedArrays picking(std::int64_t index) {
    return {{"x", counting({4})}, {"i", Array::scalar(index)}};
  }
};

TEST_F(Queues, ABufferRunsOnceAndOnlyAfterCommit) {
  const CommandBuffer buffer = queue.command_buffer();
  const Array source = counting({2, 3}).to(device());
  const Array flat = buffer.reshape(source.transpose(0, 1), {6});
  const plait::Run run = buffer.run(twice, {{"x", flat}});
  reshape_into(floats({1, 2, 3, 4, 5, 6}), {2, 3}, source);
  EXPECT_EQ(buffer.status(), CommandStatus::recording);
  EXPECT_ERROR(buffer.wait_until_completed(), "never committed");
  EXPECT_ERROR(run.wait(), "never committed");

  buffer.commit();
  EXPECT_EQ(values_of(run.wait()[0]), (Floats{2, 8, 4, 10, 6, 12}));
  EXPECT_EQ(buffer.status(), CommandStatus::completed);
  EXPECT_ERROR(buffer.commit(), "already committed");
  EXPECT_ERROR(buffer.signal(event, 1), "already committed");
  EXPECT_ERROR(buffer.reshape(source, {6}), "already committed");
}

TEST_F(Queues, BuffersRunInTheOrderOfTheirCommits) {
  const Array value = floats({1}).to(device());
  const Array seen = floats({0});
  const CommandBuffer second = queue.command_buffer();
  second.copy(value, seen);
  const CommandBuffer first = queue.command_buffer();
  first.wait(event, 1);
  const Binding doubling = twice.bind({.inputs = {{"x", value}}, .outputs = {{0, value}}});
  for (int turn = 0; turn < 3; ++turn) first.run(doubling);
  first.commit();
  second.commit();
  EXPECT_FALSE(second.wait_until_completed(moment));
  EXPECT_EQ(second.status(), CommandStatus::committed);
  event.signal(1);
  second.wait_until_completed();
  EXPECT_EQ(values_of(seen), Floats{8});
}

TEST_F(Queues, MistakesAreCaughtAtSubmission) {
  const CommandBuffer buffer = queue.command_buffer();
  EXPECT_ERROR(twice.run_async({}, {.wait = {{event, 1}}}), "missing", "\"x\"");
  EXPECT_ERROR(twice.run_async({{"x", counting({2})}}, {.outputs = {{0, counting({3})}}}), "f32[2]",
               "f32[3]");
  EXPECT_ERROR(buffer.run(twice, {{"x", counting({2, 2})}}), "f32[2,2]");
  EXPECT_ERROR(buffer.reshape_into(counting({4}), {2, 2}, counting({4})), "f32[2,2]");
  EXPECT_ERROR(buffer.copy(counting({4}), counting({2, 2})), "copy", "f32[4]");
  buffer.commit();
  buffer.wait_until_completed();
}

TEST_F(Queues, NoFeedIsReadBeforeTheWaitsAreMet) {
  const Executable largest = build({top_k(x, graph.input("k", i64, {})).values});
  const Array values = floats({0, 0, 0});
  const Array k = Array::scalar<std::int64_t>(-1);
  const Event other;
  const plait::Run run = largest.run_async({{"x", values}, {"k", k}}, {.wait = {{event, 2}, {other, 1}}});
  event.signal(2);
  EXPECT_FALSE(run.wait(moment));
  reshape_into(floats({5, 9, 7}), {3}, values);
  k.values<std::int64_t>()[0] = 2;
  other.signal(1);
  EXPECT_EQ(values_of(run.wait()[0]), (Floats{9, 7}));
}

TEST_F(Queues, QueuedWorkKeepsItsArraysAndExecutableAliveAndThenLetsGo) {
  auto memory = std::make_shared<Floats>(Floats{1, 2, 3});
  const std::weak_ptr<Floats> watcher = memory;
  const plait::Run run = build({x * 2}).run_async(
      {{"x", Array::wrap(memory->data(), {f32, {3}}, {.owner = memory})}}, {.wait = {{event, 1}}});
  memory.reset();
  const Array newcomer = floats({-1, -1, -1});
  EXPECT_FALSE(watcher.expired());
  event.signal(1);
  EXPECT_EQ(values_of(run.wait()[0]), (Floats{2, 4, 6}));
  EXPECT_TRUE(watcher.expired());
}

TEST_F(Queues, EventsChainRunsAcrossQueuesAndDevices) {
  const Executable increment = compile({x + 1}, {.device = "reference"});
  const Array middle = Array::zeros({f32, {2}}, device());
  const plait::Run later = increment.run_async({{"x", middle}}, {.wait = {{event, 1}}});
  twice.run_async({{"x", floats({1, 2})}},
                  {.signal = {{event, 1}}, .outputs = {{0, middle}}, .queue = queue});
  EXPECT_EQ(values_of(later.wait()[0]), (Floats{3, 5}));
}

TEST_F(Queues, ResultsComeFirstThenSignalsThenTheHandler) {
  const Array result = floats({0});
  std::vector<std::string> order;
  event.on_reached(1,
                   [&] { order.emplace_back(values_of(result) == Floats{6} ? "signal" : "early signal"); });
  const CommandBuffer buffer = queue.command_buffer();
  buffer.on_completed([&](const std::optional<Error>& error) {
    order.emplace_back(error ? "failed" : "completed");
    buffer.wait_until_completed();
  });
  buffer.on_scheduled([&] { order.emplace_back(values_of(result) == Floats{0} ? "scheduled" : "late"); });
  buffer.run(twice, {{"x", floats({3})}}, {{0, result}});
  buffer.signal(event, 1);
  buffer.commit();
  buffer.wait_until_completed();
  EXPECT_EQ(order, (std::vector<std::string>{"scheduled", "signal", "completed"}));
}

TEST_F(Queues, AFailedRunSignalsAndTellsItsHandlerAndItsWaiter) {
  std::string told;
  const plait::Run failing = pick.run_async(
      picking(77), {.signal = {{event, 1}}, .on_completed = [&](const Outputs& outputs, const auto& error) {
                      EXPECT_EQ(outputs.size(), 0U);
                      told = error ? error->what() : "";
                    }});
  const plait::Run following = pick.run_async(picking(2), {.wait = {{event, 1}}});
  EXPECT_EQ(following.wait()[0].item<float>(), 2);
  EXPECT_ERROR(failing.wait(), "77");
  EXPECT_NE(told.find("77"), std::string::npos);
}

TEST_F(Queues, AFailureSkipsTheRestOfItsBuffer) {
  const Array untouched = floats({0});
  const CommandBuffer buffer = queue.command_buffer();
  buffer.run(pick, picking(77));
  buffer.copy(floats({1}), untouched);
  buffer.commit();
  EXPECT_ERROR(buffer.wait_until_completed(), "77");
  EXPECT_EQ(buffer.status(), CommandStatus::failed);
  EXPECT_EQ(values_of(untouched), Floats{0});
}

TEST_F(Queues, AHandlerMaySubmitButNotWaitOnItsOwnQueue) {
  std::optional<plait::Run> inner;
  const plait::Run outer =
      twice.run_async({{"x", floats({1})}}, {.on_completed = [&](const Outputs& results, const auto&) {
                        inner = twice.run_async({{"x", results[0]}});
                        inner->wait();
                      }});
  EXPECT_ERROR(outer.wait(), "its own queue");
  EXPECT_EQ(inner ? values_of(inner->wait()[0]) : Floats(), Floats{4});
}

TEST_F(Queues, DestroyingOneFinishesWhatItCanAndCancelsTheRest) {
  const Event never;
  const NamedArrays feeds = {{"x", floats({1})}};
  const plait::Run free = twice.run_async(feeds, {.queue = queue});
  const plait::Run blocked =
      twice.run_async(feeds, {.wait = {{never, 1}}, .signal = {{event, 1}}, .queue = queue});
  const plait::Run behind = twice.run_async(feeds, {.queue = queue});
  const CommandBuffer late = queue.command_buffer();
  queue = Queue();
  EXPECT_TRUE(free.is_done() && blocked.is_done() && behind.is_done());
  EXPECT_EQ(values_of(free.wait()[0]), Floats{2});
  EXPECT_ERROR(blocked.wait(), "cancelled");
  EXPECT_ERROR(behind.wait(), "cancelled");
  EXPECT_EQ(event.value(), 1U);
  EXPECT_ERROR(late.commit(), "destroyed");
}

TEST_F(Queues, AHandlerMayHoldTheLastHandle) {
  const CommandBuffer buffer = queue.command_buffer();
  buffer.wait(event, 1);
  buffer.on_completed([last = std::exchange(queue, Queue())](const auto&) {});
  buffer.commit();
  event.signal(1);
  buffer.wait_until_completed();
  EXPECT_EQ(buffer.status(), CommandStatus::completed);
}

/// Jobs wait for random earlier jobs and host gates, on queues that threads fill at the same time. Some fail,
/// and some queues are destroyed early. Every job must end exactly once, after all that it waited for.
class Storm {
 public:
  Storm(Executable executable, unsigned seed) : executable_(std::move(executable)), random_(seed) {
    for (int id = 0; id < job_count; ++id) {
      Job& job = jobs_[id];
      job.lane = below(lane_count);
      job.fails = below(6) == 0;
      job.gate = below(gate_count);
      for (int count = id == 0 ? 0 : below(3); count > 0; --count) job.after.push_back(below(id));
    }
  }

  void run() {
    std::vector<std::optional<Queue>> lanes(lane_count);
    const int doomed = below(2 * lane_count);
    on_threads(lane_count + 1, [&](int lane) {
      if (lane == lane_count) return open_gates();
      const Queue& queue = lanes[lane].emplace();
      for (int id = 0; id < job_count; ++id) {
        if (jobs_[id].lane == lane) submit(id, queue);
      }
      if (lane == doomed) lanes[lane].reset();
    });
    for (int id = 0; id < job_count; ++id) check(id, doomed);
  }

 private:
  static constexpr int job_count = 60;
  static constexpr int lane_count = 4;
  static constexpr int gate_count = 8;

  struct Job {
    int lane = 0;
    bool fails = false;
    int gate = 0;
    std::vector<int> after;
    Event done;
    std::optional<plait::Run> run;
    std::atomic<int> endings = 0;
  };

  int below(int limit) { return static_cast<int>(random_() % limit); }

  void open_gates() {
    std::vector<int> order(gate_count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    for (const int gate : order) {
      std::this_thread::sleep_for(std::chrono::microseconds(below(300)));
      gates_[gate].signal(1);
    }
  }

  void submit(int id, const Queue& queue) {
    Job& job = jobs_[id];
    RunOptions options{.wait = {{gates_[job.gate], 1}}, .signal = {{job.done, 1}}, .queue = queue};
    for (const int earlier : job.after) options.wait.push_back({jobs_[earlier].done, 1});
    options.on_completed = [&job, waits = options.wait](const Outputs&, const std::optional<Error>& error) {
      ++job.endings;
      EXPECT_EQ(job.done.value(), 1U);
      for (const EventWait& wait : waits) EXPECT_TRUE(error || wait.event.value() == 1);
    };
    const auto index = Array::scalar<std::int64_t>(job.fails ? 1000 : id);
    job.run = executable_.run_async({{"x", counting({job_count})}, {"i", index}}, options);
  }

  void check(int id, int doomed) {
    const Job& job = jobs_[id];
    try {
      EXPECT_EQ(job.run ? job.run->wait()[0].item<int>() : -1, id);
      EXPECT_FALSE(job.fails);
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("cancelled") ? job.lane == doomed : job.fails);
    }
    EXPECT_EQ(job.endings, 1);
  }

  Executable executable_;
  std::mt19937 random_;
  std::vector<Job> jobs_{job_count};
  std::vector<Event> gates_{gate_count};
};

TEST_F(Queues, SurviveRandomWaitsSignalsFailuresAndDestruction) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    SCOPED_TRACE(seed);
    Storm(pick, seed).run();
  }
}

}  // namespace
}  // namespace plait::testing
