#pragma once

#include <bit>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/driver/libraries.hpp"
#include "backends/gpu/vectors.hpp"
#include "core/text.hpp"

namespace plait::detail::cuda {

using namespace gpu;

inline constexpr int warp_size = 32;

/// A translation unit with one kernel.
struct KernelSource {
  std::string name;
  std::string text;
  /// Dynamic shared memory. It must follow from `text`.
  unsigned shared_bytes = 0;
  /// Whether it leaves the processor's shared memory at its largest, so that the next kernel fits beside it.
  bool leaves_room = false;
};

/// One launch of one kernel, complete but for the addresses.
struct KernelLaunch {
  KernelSource source;
  unsigned blocks = 1;
  unsigned threads = 1;
  bool has_clusters = false;
  /// Whether its blocks wait for each other, so that all must be resident at once.
  bool cooperative = false;
  /// Whether it has few blocks that each keep a processor busy for long. Started early, they would crowd onto
  /// the first processors to fall idle.
  bool needs_free_processors = false;
  /// Whether it waits only for what the launch before it waits for, and so may run beside that one.
  bool is_beside_last = false;
  std::vector<Word> words;
  /// The first word of each parameter.
  std::vector<std::size_t> parameters;
  /// The first word of each `TileMap`. Until the address is known, its words are those of `tile_map`.
  std::vector<std::size_t> tile_maps;
  /// Set once the source is compiled.
  Handle function = nullptr;

  /// A copy that has the compiled function in place of the text.
  KernelLaunch compiled(Handle loaded) const;
};

/// A launch's parameters as the driver takes them. Reusing one avoids allocation.
class ParameterBlock {
 public:
  /// Valid until the next call.
  KernelNode fill(const KernelLaunch& launch, const Addresses& addresses);
  /// Starts the kernel on this thread's stream.
  void start(const KernelLaunch& launch, const Addresses& addresses);

 private:
  std::vector<int64_t> values_;
  std::vector<void*> pointers_;
};

/// Writes a kernel's source and its arguments together, so that they cannot disagree.
///
/// Sizes, strides and constants go in as parameters, which cost no more than literals and let a new shape
/// reuse a kernel. The functions that add a parameter return its name.
class KernelWriter {
 public:
  /// `file` is the one in `kernels/` to include. `largest_index` decides whether `Index` has 32 or 64 bits.
  KernelWriter(std::string name, std::string_view file, int64_t largest_index);

  std::string parameter(std::string_view type, std::span<const Word> words);
  std::string parameter(std::string_view type, std::initializer_list<Word> words) {
    return parameter(type, std::span(words));
  }
  std::string index(int64_t value) { return parameter("Index", {{value}}); }
  std::string integer(int64_t value) { return parameter("i64", {{value}}); }
  /// As the type that arithmetic on `dtype` happens in.
  std::string number(const Scalar& value, DType dtype);
  /// For memory that the kernel never writes. The compiler may move a load of what `is_settled` anywhere,
  /// even ahead of the wait for earlier kernels.
  std::string input(int buffer, DType dtype, int64_t offset = 0, bool is_settled = false);
  std::string input(const BufferView& view) { return input(view.buffer, view.dtype, view.window.offset); }
  std::string output(int buffer, DType dtype, int64_t offset = 0);
  std::string output(const BufferView& view) { return output(view.buffer, view.dtype, view.window.offset); }
  std::string status();
  /// A `TileMap` of `lines` of `depth` 16-bit elements, which are `pitch` apart.
  std::string tile_map(const Word& address, int64_t lines, int64_t pitch, int64_t depth, int64_t tile_lines);
  /// A `Divisor`.
  std::string divisor(int64_t length);

  /// Statements that split the row-major position `linear` into coordinates named from `c<first_axis>` on.
  std::string unravel(std::string_view linear, std::span<const int64_t> lengths, int first_axis = 0);
  /// An expression for each stride. With `has_literals`, 0 and 1 are part of the source.
  std::vector<std::string> strides(const Strides& strides, bool has_literals = true);
  /// A lambda from a row-major position in `window` to the distance from its first element.
  std::string locator(const Window& window, bool has_literals = true);

  /// Adds a line of the kernel's body.
  template <class... Arguments>
  void line(std::string_view pattern, const Arguments&... arguments) {
    append_formatted(body_, pattern, arguments...);
    body_.push_back('\n');
  }
  /// Adds text before the kernel.
  void declare(std::string_view text) { declarations_.append(text).push_back('\n'); }
  /// Adds a call of `function`. The braces of `arguments` fix the order in which parameters are made.
  void call(std::string_view function, const std::vector<std::string>& arguments);

  /// The body calls `await_earlier_kernels`, in every thread, instead of starting with it.
  void awaits_by_itself() { awaits_by_itself_ = true; }
  bool may_load_early() const { return awaits_by_itself_; }
  /// Bounds the registers so that this many blocks fit on a processor.
  void keep_resident(int64_t blocks) { resident_blocks_ = blocks; }

  /// `cluster` blocks share their shared memory.
  KernelLaunch finish(int64_t blocks, int64_t threads, int64_t cluster = 1);

 private:
  KernelLaunch launch_;
  std::string declarations_;
  std::string signature_;
  std::string body_;
  std::string status_;
  bool awaits_by_itself_ = false;
  int64_t resident_blocks_ = 0;
};

/// The sum of coordinates `c0`, `c1` ... times the result of `KernelWriter::strides`, up to axis `count`.
std::string position(const std::vector<std::string>& strides, std::size_t count);
/// The types that hold `dtype` in memory, and in registers.
std::string stored_type(DType dtype);
std::string wide_type(DType dtype);

}  // namespace plait::detail::cuda
