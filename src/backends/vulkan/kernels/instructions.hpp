#pragma once

#include "backends/vulkan/kernels/shader.hpp"

namespace plait::detail::vulkan {

/// Where a thread takes a run of neighbours along `lane_axis`.
struct Place {
  /// They must be in range, even where nothing is stored.
  Coordinates at;
  std::optional<Value> stores = {};
};

/// How many neighbours a thread should take, of at most `most`.
int64_t lanes_for(const Kernel& kernel, const StepContext& context, int64_t most = half_lanes);

/// Turns a kernel's instructions into a shader's.
class InstructionWriter {
 public:
  InstructionWriter(Shader& shader, const Kernel& kernel);

  /// The loads come first, so that they are all on their way at once. A `reduce` is the caller's business.
  void write(std::vector<int> instructions, const std::vector<Place>& places, int64_t lanes = 1);
  /// A whole kernel that reduces nothing. An epilogue has a sum for each lane of each place.
  void write_all(const std::vector<Place>& places, int64_t lanes = 1, const Values& sums = {});

  /// By instruction: one for each lane of each place, or as few as repeat.
  std::vector<Values> values;
  Value value(int instruction, std::size_t element) const {
    return instruction < 0 ? Value() : values[instruction][element % values[instruction].size()];
  }

 private:
  void write_computation(int index);
  /// For the place whose lanes start at `first`.
  void write_access(int index, Value origin, const Place& place, int64_t first, int64_t lanes);

  Shader& shader_;
  const Kernel& kernel_;
  std::vector<Shader::Stride> strides_;
};

}  // namespace plait::detail::vulkan
