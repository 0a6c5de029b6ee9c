// A small convolutional network learns to tell a horizontal stroke from a vertical one in noisy images.
#include <cstdio>
#include <plait/plait.hpp>
#include <random>

using namespace plait;

namespace {

constexpr int side = 12;

/// Layers state only their output size; the first input decides the rest.
class Network : public nn::Layer {
 protected:
  Tensor forward(const Tensor& images) const override {
    const Tensor edges = pool_(norm_(first_(images)).relu());
    const Tensor strokes = second_(edges).relu().mean({2, 3});
    return head_(dropout(strokes, 0.1));
  }

 private:
  nn::Convolution first_{8, {.kernel = {3}, .padding_style = PaddingStyle::same_upper, .bias = false}};
  nn::BatchNorm norm_;
  nn::MaxPool pool_;
  nn::Convolution second_{16, {.kernel = {3}}};
  nn::Dense head_{2};
};

NamedArrays draw_examples(int count, std::mt19937& random) {
  const Array images = nn::normal(0, 0.3)({f32, {count, 1, side, side}}, random());
  const Array labels = Array::empty({i64, {count}});
  const std::span<float> pixels = images.values<float>();
  for (int example = 0; example < count; ++example) {
    const bool is_vertical = random() % 2 == 1;
    const auto position = static_cast<int>(random() % side);
    labels.values<std::int64_t>()[example] = is_vertical ? 1 : 0;
    for (int i = 0; i < side; ++i) {
      pixels[example * side * side + (is_vertical ? i * side + position : position * side + i)] += 1;
    }
  }
  return {{"images", images}, {"labels", labels}};
}

}  // namespace

int main(int argc, char** argv) try {
  const Device device = argc > 1 ? argv[1] : "cpu";
  const Graph graph;
  const Tensor images = graph.input("images", f32, {"batch", 1, side, side});
  const Tensor labels = graph.input("labels", i64, {"batch"});
  const Tensor logits = Network()(images);
  const Tensor loss = softmax_cross_entropy(logits, labels).mean();

  // An optimiser's writes put dropout and batch norm in training mode; without them they evaluate.
  const optim::Adam adam({.learning_rate = 0.01});
  const Executable train = compile({loss}, {.updates = adam.minimize(loss), .device = device});
  const Executable score = compile({(logits.argmax(-1) == labels).to(f32).mean()}, {.device = device});

  std::mt19937 random(1);
  for (int step = 0; step < 100; ++step) train.run(draw_examples(32, random));
  const auto accuracy = score.run(draw_examples(500, random))[0].item<double>();
  std::printf("accuracy on new images %.3f\n", accuracy);
  return accuracy > 0.95 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
