#include "progress_bar.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace fashion {
namespace {

/// mpirun always looks like a terminal, so whoever starts it must say when it is not.
bool can_redraw() {
  const char* terminal = std::getenv("TERM");  // NOLINT(concurrency-mt-unsafe)
  return isatty(STDOUT_FILENO) == 1 && terminal != nullptr && std::string_view(terminal) != "dumb";
}

}  // namespace

ProgressBar::ProgressBar(std::string label, std::int64_t steps)
    : label_(std::move(label)), steps_(steps), is_terminal_(can_redraw()) {}

void ProgressBar::advance(double loss) {
  constexpr int width = 30;
  total_loss_ += loss;
  const bool is_finished = ++done_ == steps_;
  const double seconds = stopwatch_.seconds();
  if (!is_finished && (!is_terminal_ || seconds < next_redraw_)) return;
  next_redraw_ = seconds + 0.1;

  const std::string filled(width * done_ / steps_, '=');
  std::printf("%s%s [%-*s] %3d%%  loss %.3f  %.1f s%s", is_terminal_ ? "\r" : "", label_.c_str(), width,
              filled.c_str(), static_cast<int>(100 * done_ / steps_),
              total_loss_ / static_cast<double>(done_), seconds, is_finished ? "\n" : "");
  std::fflush(stdout);
}

}  // namespace fashion
