// Reshaping an array is free where a view will do. Where it needs a copy, a command buffer makes that copy in
// order with the other work on its queue.
#include <cstdio>
#include <plait/plait.hpp>

using namespace plait;

int main(int argc, char** argv) try {
  const Device device = argc > 1 ? argv[1] : "cpu";
  const Array matrix = Array::zeros({i32, {2, 3}}, device);
  const Array transposed = matrix.transpose(0, 1);
  const bool needs_a_copy = matrix.try_reshape({6}) && !transposed.try_reshape({6});

  const Queue queue;
  const Event filled;
  const CommandBuffer buffer = queue.command_buffer();
  buffer.wait(filled, 1);
  const Array flat = buffer.reshape(transposed, {-1});  // Here at once, and valid when the buffer has run.
  const Array on_host = Array::empty({i32, {2, 3}});
  buffer.reshape_into(flat, {2, 3}, on_host);
  buffer.commit();

  // Nothing has been read yet, so the matrix can still be filled.
  reshape_into(Array::from({1, 2, 3, 4, 5, 6}), {2, 3}, matrix);
  filled.signal(1);
  buffer.wait_until_completed();

  for (const int value : on_host.values<const int>()) std::printf("%d ", value);
  std::printf("\n");
  return needs_a_copy && on_host.to_vector<int>() == std::vector{1, 4, 2, 5, 3, 6} ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
