// Trains a classifier on Fashion-MNIST, then uses the signs of its features as a 128-bit code of each image
// and finds every test image's nearest training images by Hamming distance. Under mpirun the ranks share
// each batch, and each searches a part of the training images.
#include <cmath>
#include <cstdio>
#include <numbers>
#include <numeric>
#include <plait/plait.hpp>
#include <random>

#include "dataset.hpp"
#include "options.hpp"
#include "picture.hpp"
#include "progress_bar.hpp"

namespace fashion {
namespace {

using namespace plait;
using std::int64_t;

constexpr int units = 128;
constexpr int code_words = units / 64;

struct Classifier {
  /// From `u8[batch,28,28]` to `f32[batch,units]`.
  nn::Model encoder;
  double peak_rate;
  nn::Dense head{classes};
};

/// To about zero mean and unit variance over the training images.
Tensor normalize(const Tensor& images) { return (images.to(f32) - 73) / 90; }

Classifier make_classifier(const std::string& kind) {
  if (kind == "mlp") {
    const nn::Sequential layers({normalize, nn::Flatten(), nn::Dense(256), relu, nn::Dense(units), relu});
    return {nn::Model(layers), 0.003};
  }
  const nn::Gru gru(units);
  const auto read_rows = [=](const Tensor& images) {
    return gru(normalize(images).transpose(0, 1)).last_state;
  };
  return {nn::Model(read_rows), 0.01};
}

/// Rises from 1/25 to 1 over the first 30% of training, then falls to 0, along half cosines.
double one_cycle(double progress) {
  const auto ease = [](double fraction) { return (1 - std::cos(std::numbers::pi * fraction)) / 2; };
  return progress < 0.3 ? std::lerp(0.04, 1.0, ease(progress / 0.3)) : 1 - ease((progress - 0.3) / 0.7);
}

struct Part {
  int64_t first;
  int64_t count;
};

/// This rank's share of `total` things.
Part own_part(int64_t total) {
  const int64_t ranks = distributed::rank_count();
  if (total < ranks)
    throw Error("there are more ranks than the " + std::to_string(total) + " images to share");
  const int64_t first = total * distributed::rank() / ranks;
  return {first, total * (distributed::rank() + 1) / ranks - first};
}

/// The data set stays on the device: a step is fed only the positions of its examples.
void train(const Graph& graph, const Classifier& model, const Dataset& data, const Options& options) {
  const int64_t batch_size = std::min<int64_t>(128, data.size());
  const auto [first, count] = own_part(batch_size);
  const Tensor chosen = graph.input("chosen", i64, {count});
  const Tensor images = gather(graph.input("all_images", u8, data.images.shape()), chosen);
  const Tensor labels = gather(graph.input("all_labels", i64, data.labels.shape()), chosen);
  const Tensor loss = softmax_cross_entropy(model.head(model.encoder(images)), labels).mean();

  const optim::Adam adam({.data_parallel = distributed::rank_count() > 1});
  const Executable step =
      compile({loss}, {.updates = adam.minimize(loss), .device = options.device, .threads = options.threads});
  const Array batch = Array::empty({i64, {count}});
  Binding binding =
      step.bind({.inputs = {{"all_images", data.images}, {"all_labels", data.labels}, {"chosen", batch}}});

  std::vector<int64_t> order(data.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937_64 random(options.seed);
  const int64_t steps = data.size() / batch_size;
  for (int epoch = 0; epoch < options.epochs; ++epoch) {
    std::ranges::shuffle(order, random);
    ProgressBar bar("epoch " + std::to_string(epoch + 1) + "/" + std::to_string(options.epochs), steps);
    for (int64_t i = 0; i < steps; ++i) {
      const double epochs_done = epoch + static_cast<double>(i) / static_cast<double>(steps);
      adam.set_learning_rate(model.peak_rate * one_cycle(epochs_done / options.epochs));
      std::copy_n(order.begin() + i * batch_size + first, count, batch.values<int64_t>().begin());
      binding.run();
      bar.advance(binding.outputs()[0].item<double>());
    }
  }
}

/// Gives each image's predicted class and its code, from the variables that training left.
Executable compile_reader(const Graph& graph, const Classifier& model, const Options& options) {
  const Tensor features = model.encoder(graph.input("images", u8, {"batch", side, side}));
  const Tensor bits = (features > 0).to(u64).reshape({-1, code_words, 64});
  const Tensor code = left_shift(bits, graph.iota({64}, 0, u64)).sum(-1);
  return compile({model.head(features).argmax(-1), code},
                 {.device = options.device, .threads = options.threads});
}

struct Reading {
  Array predictions;
  Array codes;
};

Reading read(const Executable& reader, const Dataset& data) {
  constexpr int64_t batch_size = 500;
  Reading all{Array::empty({i64, {data.size()}}), Array::empty({u64, {data.size(), code_words}})};
  for (int64_t start = 0; start < data.size(); start += batch_size) {
    const Slice rows{start, start + batch_size};
    reader.run({{"images", data.images.slice(0, rows)}},
               {{0, all.predictions.slice(0, rows)}, {1, all.codes.slice(0, rows)}});
  }
  return all;
}

/// The positions of the `k` nearest codes for each query, in all ranks' parts of the library. The distances
/// are never stored.
Array search(const Array& queries, const Array& library, int64_t k, const Options& options) {
  const Graph graph;
  const Tensor distances = hamming_distance(graph.input("queries", u64, queries.shape()),
                                            graph.input("library", u64, library.shape()));
  const bool is_shared = distributed::rank_count() > 1;
  const Tensor nearest = (is_shared ? distributed::bottom_k(distances, k) : bottom_k(distances, k)).indices;
  return compile({nearest}, {.device = options.device, .threads = options.threads})
      .run({{"queries", queries}, {"library", library}})[0];
}

/// The share of `guesses`, one or several an example, that are that example's label.
double share_right(const std::vector<int64_t>& guesses, const Dataset& data) {
  const std::span<const int64_t> labels = data.labels.values<const int64_t>();
  const std::size_t per_example = guesses.size() / labels.size();
  double right = 0;
  for (std::size_t i = 0; i < guesses.size(); ++i) right += guesses[i] == labels[i / per_example] ? 1 : 0;
  return right / static_cast<double>(guesses.size());
}

/// Among several ranks, "auto" means a GPU for each, or else the CPU.
std::string choose_device(const std::string& name) {
  if (name != "auto" || distributed::rank_count() == 1) return name;
  const std::vector<Device> all = devices();
  return std::ssize(all) > distributed::rank_count() ? all[1 + distributed::local_rank()].name() : "cpu";
}

void run(Options options) {
  const bool speaks = distributed::rank() == 0;
  if (!speaks && std::freopen("/dev/null", "w", stdout) == nullptr) throw Error("cannot open /dev/null");
  options.device = choose_device(options.device);
  const Device device = options.device;
  if (distributed::rank_count() > 1) std::printf("%d ranks\n", distributed::rank_count());
  std::printf("device %s (%s)\n", device.name().c_str(), device.description().c_str());
  const Dataset training = load_dataset(options.data, "train");
  const Dataset test = load_dataset(options.data, "t10k");
  std::printf("training the %s on %s images\n", options.model == "gru" ? "GRU" : "MLP",
              std::to_string(training.size()).c_str());
  std::fflush(stdout);

  const Graph graph({.seed = options.seed});
  const Classifier model = make_classifier(options.model);
  const Stopwatch training_time;
  train(graph, model, training.to(device), options);
  std::printf("trained in %.1f s, compilation included\n", training_time.seconds());

  const Executable reader = compile_reader(graph, model, options);
  const Reading queries = read(reader, test);
  std::printf("test accuracy %.3f\n", share_right(queries.predictions.to_vector<int64_t>(), test));
  std::fflush(stdout);

  const auto [first, count] = own_part(training.size());
  const Slice shard{first, first + count};
  const Reading library = read(reader, {training.images.slice(0, shard), training.labels.slice(0, shard)});
  const int k = static_cast<int>(std::min<int64_t>(10, training.size()));
  const Stopwatch search_time;
  const Array neighbours = search(queries.codes, library.codes, k, options);
  std::printf("found each test image's %d nearest training images by %d-bit code in %.2f s\n", k, units,
              search_time.seconds());

  std::vector<int64_t> found_labels = neighbours.to_vector<int64_t>();
  for (int64_t& found : found_labels) found = training.labels.values<const int64_t>()[found];
  std::printf("search precision %.3f\n", share_right(found_labels, test));
  if (speaks) draw_neighbours(options.picture, test, training, neighbours);
  std::printf("wrote %s\n", std::filesystem::absolute(options.picture).c_str());
}

}  // namespace
}  // namespace fashion

int main(int argc, char** argv) try {
  fashion::run(fashion::parse_options(argc, argv));
  return 0;
} catch (const std::exception& error) {
  std::fflush(stdout);
  std::fprintf(stderr, "fashion_mnist: %s\n", error.what());
  return 1;
}
