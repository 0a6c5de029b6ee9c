// Measures what this processor can do at best, for the benchmark's floors.
// Usage: peak THREADS flops | popcounts | BYTES. Prints operations, or bytes moved within BYTES, a second.

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr std::size_t vector_bytes = 64;
#elif defined(__AVX__)
constexpr std::size_t vector_bytes = 32;
#else
constexpr std::size_t vector_bytes = 16;
#endif
using Floats [[gnu::vector_size(vector_bytes)]] = float;

/// Makes the compiler produce `value` and forget what it knows about memory.
template <class T>
void keep(const T& value) {
  asm volatile("" : : "r"(&value) : "memory");
}

// Each kernel gives the amount of work that it did.

double multiply_add(std::vector<Floats>& memory) {
  constexpr int chains = 12;  // Enough to hide the latency of two pipes, and few enough for 16 registers.
  constexpr int steps = 100'000;
  Floats sums[chains];
  std::copy_n(memory.begin(), chains, sums);
  const Floats factor = memory[chains];
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 12
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  std::copy_n(sums, chains, memory.begin());
  return 2.0 * chains * steps * vector_bytes / sizeof(float);
}

double count_bits(std::vector<Floats>& /*memory*/) {
  constexpr std::uint64_t queries = 500;
  alignas(64) std::uint64_t codes[2048] = {};
  keep(codes);
  for (std::uint64_t query = 0; query < queries; ++query) {
    std::uint64_t total = 0;
#pragma GCC unroll 8
    for (const std::uint64_t code : codes) total += __builtin_popcountll(code ^ query);
    keep(total);
  }
  return queries * std::size(codes);
}

/// Reads four streams, and writes the first `written` of them back.
template <int written>
double stream(std::vector<Floats>& memory) {
  const std::size_t length = memory.size() / 4;
  Floats* const data = memory.data();
  Floats sums[4] = {};
  for (std::size_t i = 0; i < length; ++i) {
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) {
      Floats& value = data[part * length + i];
      sums[part] += value;
      if (part < written) value = -value;
    }
  }
  const Floats total = sums[0] + sums[1] + sums[2] + sums[3];
  keep(total);
  return static_cast<double>((4 + written) * length * vector_bytes);
}

/// The best of several trials of all threads together.
double best_rate(int thread_count, std::size_t bytes, double (*kernel)(std::vector<Floats>&)) {
  using Clock = std::chrono::steady_clock;
  constexpr int trials = 8;
  std::vector<std::vector<double>> rates(trials, std::vector<double>(thread_count));
  std::barrier together(thread_count);
  const auto work = [&](int thread) {
    std::vector<Floats> memory(bytes / thread_count / vector_bytes, Floats{} + 0.5F);
    for (std::vector<double>& trial : rates) {
      together.arrive_and_wait();
      const Clock::time_point start = Clock::now();
      std::chrono::duration<double> elapsed(0);
      double done = 0;
      for (; elapsed.count() < 0.02; elapsed = Clock::now() - start) done += kernel(memory);
      trial[thread] = done / elapsed.count();
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(thread_count);
    for (int thread = 0; thread < thread_count; ++thread) threads.emplace_back(work, thread);
  }
  double best = 0;
  for (const std::vector<double>& trial : rates)
    best = std::max(best, std::reduce(trial.begin(), trial.end()));
  return best;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  const int threads = std::stoi(arguments[1]);
  const std::string what = arguments[2];
  if (what == "flops" || what == "popcounts") {
    std::printf("%g\n",
                best_rate(threads, threads * vector_bytes * 16, what == "flops" ? multiply_add : count_bits));
  } else {
    const std::size_t bytes = std::stoull(what);
    std::printf("%g\n", std::max(best_rate(threads, bytes, stream<0>), best_rate(threads, bytes, stream<4>)));
  }
}
