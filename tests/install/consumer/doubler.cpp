#include <plait/plait.hpp>

int main() {
  const plait::Graph graph;
  const plait::Tensor x = graph.input("x", plait::f32, {2});
  const plait::Outputs outputs = plait::compile({x * 2}).run({{"x", plait::Array::from({1.0f, 2.5f})}});
  return outputs[0].to_vector<float>() == std::vector{2.0f, 5.0f} ? 0 : 1;
}
