#include "options.hpp"

#include <CLI/CLI.hpp>

namespace fashion {

Options parse_options(int argc, char** argv) {
  Options options;
  CLI::App app("Trains a classifier on Fashion-MNIST, then finds similar images by Hamming distance.");
  app.footer("To share the work among N processes, start it with mpirun, or give ./dev demo --ranks N.");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", options.data, "The folder of the four IDX files, gzipped or not")
      ->type_name("DIR");
  app.add_option("--device", options.device, "auto, cpu, cuda, cuda:<number>, vulkan or reference");
  app.add_option("--model", options.model, "A GRU over each image's rows, or an MLP over its pixels")
      ->check(CLI::IsMember({"gru", "mlp"}));
  app.add_option("--epochs", options.epochs, "Passes over the training images")->check(CLI::Range(1, 1000));
  app.add_option("--threads", options.threads, "CPU threads; 0 for every core")->check(CLI::Range(0, 1024));
  app.add_option("--seed", options.seed, "Seeds the first weights and the order of the images");
  app.add_option("--picture", options.picture, "Where to write a PNG of some searches")->type_name("FILE");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error));
  }
  return options;
}

}  // namespace fashion
