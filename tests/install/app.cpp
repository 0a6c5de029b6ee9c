// A user's program. It leans on what a library's boundary can break: exceptions, virtual functions, and parts
// that nothing but a table refers to.
#include <plait/plait.hpp>

namespace {

class Doubler : public plait::nn::Layer {
 public:
  Doubler() : Layer("doubler") {}

 protected:
  plait::Tensor forward(const plait::Tensor& x) const override { return x * 2; }
};

bool refuses_a_missing_model() {
  try {
    plait::onnx::load("missing.onnx");
  } catch (const plait::Error& error) {
    return std::string_view(error.what()).find("missing.onnx") != std::string_view::npos;
  }
  return false;
}

}  // namespace

int main() {
  const plait::Graph graph;
  const plait::nn::Sequential model({Doubler(), plait::relu});
  plait::compile({model(graph.input("x", plait::f32, {2}))}).save("doubler.plait");
  const plait::Outputs outputs = plait::load("doubler.plait").run({{"x", plait::Array::from({-1.0F, 2.5F})}});
  return outputs[0].to_vector<float>() == std::vector{0.0F, 5.0F} && refuses_a_missing_model() ? 0 : 1;
}
