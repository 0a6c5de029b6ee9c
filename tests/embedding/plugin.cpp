#include <plait/plait.hpp>

using namespace plait;

namespace {

constexpr std::int64_t side = 256;

/// Large enough to be shared between threads.
Tensor square_of_input() {
  const Tensor x = Graph().input("x", f32, {side, side});
  return matmul(x, x).max();
}

bool run_on(int threads) {
  const Array ones = Array::from(std::vector<float>(side * side, 1), {side, side});
  return compile({square_of_input()}, {.threads = threads}).run({{"x", ones}})[0].item<int>() == side;
}

}  // namespace

extern "C" bool run_on_one_thread() { return run_on(1); }
extern "C" bool run_on_workers() { return run_on(2); }

/// An endless loop on a queue, and compilations that never stop coming, outlive the plug-in and `main`.
extern "C" bool leave_work_running() {
  using State = const std::vector<Tensor>&;
  const Tensor endless = while_loop(
      {Graph().input("x", f32, {side, side})}, [](State state) { return state[0].max() < 1; },
      [](State state) { return std::vector{matmul(state[0], state[0])}; })[0];
  const Run& run =
      *new Run(compile({endless}, {.threads = 2}).run_async({{"x", Array::zeros({f32, {side, side}})}}));

  static void (*const compile_again)() = [] {
    compile({square_of_input()},
            {.wait_for_completion = false, .on_compiled = [](auto&&...) { compile_again(); }});
  };
  compile_again();
  return !run.is_done();
}
