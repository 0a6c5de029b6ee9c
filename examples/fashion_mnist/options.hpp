#pragma once

#include <cstdint>
#include <string>

namespace fashion {

struct Options {
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::string device = "auto";
  std::string model = "gru";
  std::string picture = "neighbours.png";
  int epochs = 3;
  int threads = 0;
  std::uint64_t seed = 0;
};

/// Ends the program on `--help` or a mistake.
Options parse_options(int argc, char** argv);

}  // namespace fashion
