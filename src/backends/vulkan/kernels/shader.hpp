#pragma once

#include "backends/vulkan/spirv/numbers.hpp"

namespace plait::detail::vulkan {

/// The threads of a group. Only the kernels with matrices may have fewer, or depend on the size of a
/// subgroup.
inline constexpr int group_threads = 256;

/// The first check of a run to fail.
struct Status {
  std::uint32_t has_failed, check;
  int64_t index;
};

/// One launch of one shader, complete but for the addresses.
struct Launch {
  Spirv code;
  bool uses_f64 = false, uses_matrices = false;
  std::vector<Word> words;
  int64_t groups = 1;
  /// A rough count of one group's operations, by which long launches are cut up.
  int64_t group_work = 1;
  /// Whether it need not wait for the launches since the last that did.
  bool is_beside_last = false;
};

/// What a step's shaders depend on, besides the step.
struct StepContext {
  Abilities abilities = {};
  /// Whether the buffers start on whole vectors.
  bool is_aligned = false;
  std::span<const Check> checks = {};
  std::vector<int> guarded_buffers = {};
  int scratch = -1;
  /// Whether other lengths will come, so that it should keep to a few variants.
  bool is_open = false;
};

using Coordinates = Values;

/// Writes a shader and its parameters together. Sizes, strides and constants are parameters, so a new shape
/// reuses it.
class Shader : public Module {
 public:
  /// Gives a row-major position as coordinates.
  using Unravel = std::function<Coordinates(Value)>;
  /// Gives the distance that coordinates reach. Those that are left out at the end count as 0.
  using Stride = std::function<Value(const Coordinates&)>;

  /// `largest_index` decides whether indices have 32 or 64 bits. One that uses matrices says how many
  /// `subgroups` it has.
  Shader(const StepContext& context, int64_t largest_index, int subgroups = 0);

  /// As a value of `type`, from the low bits.
  Value word(const Word& given, DType type = u64);
  Value index(int64_t value) { return word({value}, index_type_); }
  Value as_index(Value value) const { return value.to(index_type_); }
  /// This thread's number among all.
  Value global_thread() const { return as_index(group()) * group_threads + as_index(thread()); }

  Unravel unraveller(std::span<const int64_t> lengths);
  Stride strider(const Strides& strides);
  /// From a row-major position in `window` to the distance from its first element.
  std::function<Value(Value)> locator(const Window& window);

  Value start_of(const BufferView& view) {
    return word(Word::address(view.buffer, view.dtype, view.window.offset));
  }
  /// `distance` counts elements.
  static Value address(Value origin, Value distance, DType dtype);
  static Value read(Value origin, Value distance, DType dtype) {
    return load_element(address(origin, distance, dtype), dtype);
  }
  /// It leaves a guarded buffer as it is once a check has failed.
  void write(int buffer, Value origin, Value distance, const Values& values, DType dtype);
  /// While `body` runs, `divert` gets each write: its buffer, address and values, and what would store them.
  using Diversion = std::function<void(int, Value, const Values&, const std::function<void()>&)>;
  void diverting_writes(Diversion divert, const std::function<void()>& body);
  Value checked_index(Value index, int check);

  /// Variables that start as 0.
  std::vector<Slot> zeros(int64_t count, DType type);

  Launch launch(int64_t groups, int64_t group_work);
  /// For a shader that has a thread for each of `count` elements.
  Launch launch_each(int64_t count, int64_t work, const std::function<void(Value)>& body);

 private:
  const StepContext& context_;
  DType index_type_;
  std::vector<Word> words_;
  std::optional<Slot> has_failed_;
  Diversion divert_;
};

}  // namespace plait::detail::vulkan
