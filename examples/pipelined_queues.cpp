// Two queues form a pipeline: the CPU prepares frame n + 1 while the device measures frame n. They share two
// slots, and two events say how many frames have been written to those and read from them.
#include <array>
#include <cstdio>
#include <plait/plait.hpp>

using namespace plait;

int main(int argc, char** argv) try {
  constexpr int frames = 10;
  constexpr int pixels = 4096;
  const Device device = argc > 1 ? argv[1] : "cpu";

  const Graph graph;
  const Tensor brightness = graph.input("brightness", f32, {});
  const Tensor frame = graph.input("frame", f32, {pixels});
  const Executable prepare = compile({graph.full({pixels}, 0.5) * brightness}, {.device = "cpu"});
  const Executable measure = compile({frame.sum()}, {.device = device});

  const Queue first;
  const Queue second;
  const Event written;
  const Event read;
  const std::array slots = {Array::empty({f32, {pixels}}), Array::empty({f32, {pixels}})};

  // Submitting never blocks, so the whole pipeline is laid out before most of it has run.
  std::vector<Run> measurements;
  for (std::uint64_t n = 0; n < frames; ++n) {
    const Array& slot = slots.at(n % 2);
    const std::uint64_t slot_is_free = n < 2 ? 0 : n - 1;
    prepare.run_async({{"brightness", Array::scalar(static_cast<float>(n))}}, {.wait = {{read, slot_is_free}},
                                                                               .signal = {{written, n + 1}},
                                                                               .outputs = {{0, slot}},
                                                                               .queue = first});
    measurements.push_back(measure.run_async(
        {{"frame", slot}}, {.wait = {{written, n + 1}}, .signal = {{read, n + 1}}, .queue = second}));
  }

  bool is_right = true;
  for (int n = 0; n < frames; ++n) {
    const auto sum = measurements[n].wait()[0].item<double>();
    std::printf("frame %d sums to %g\n", n, sum);
    is_right = is_right && sum == 0.5 * n * pixels;
  }
  return is_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
