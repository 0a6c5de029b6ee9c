#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace fashion {

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// One line that shows an epoch's progress and mean loss. It is redrawn in place on a terminal; a file or a
/// pipe gets only the finished line.
class ProgressBar {
 public:
  ProgressBar(std::string label, std::int64_t steps);

  void advance(double loss);

 private:
  std::string label_;
  std::int64_t steps_;
  std::int64_t done_ = 0;
  double total_loss_ = 0;
  bool is_terminal_;
  Stopwatch stopwatch_;
  double next_redraw_ = 0;
};

}  // namespace fashion
