#include "backends/cpu/epilogue.hpp"

#include "backends/cpu/machine.hpp"

namespace plait::detail::cpu {

Epilogue::Epilogue(const Kernel& kernel, TileShape largest, int64_t stride)
    : kernel_(kernel), stride_(stride) {
  const Instruction& last = kernel.instructions.back();
  if (kernel.instructions.size() == 2 &&
      (kernel.accesses[last.access].strides[2] == 1 || kernel.shape[2] == 1)) {
    if (kernel.rows() * int64_t{sizeof(float)} > l2_bytes() / 2) fetched_ = {last.access};
    return;
  }
  program_.emplace(kernel,
                   Tiling{.row_axis = 1, .column_axis = 2, .shape = largest, .product_stride = stride});
  for (const Instruction& instruction : kernel.instructions) {
    if (instruction.access < 0 || instruction.dtype != f32) continue;
    const Strides& strides = kernel.accesses[instruction.access].strides;
    const bool is_transposed =
        strides[1] == 1 && strides[2] > 1 && kernel.rows() * int64_t{sizeof(float)} > l2_bytes();
    if ((strides[1] != 0 && strides[2] == 1) || is_transposed) fetched_.push_back(instruction.access);
  }
}

float* Epilogue::result(const Frame& frame, const Index& index) const {
  const KernelAccess& access = kernel_.accesses[0];
  return reinterpret_cast<float*>(frame.addresses[access.buffer]) + access.offset +
         index[0] * access.strides[0] + index[1] * access.strides[1] + index[2];
}

Epilogue::Run::Run(const Epilogue& epilogue, const Frame& frame, std::byte* scratch)
    : epilogue_(epilogue), frame_(frame) {
  if (epilogue.program_) epilogue.program_->prepare(slots_, scratch);
}

std::span<const Upcoming> Epilogue::Run::aim(const Index& index) {
  if (!epilogue_.program_) {
    upcoming_[0] = {epilogue_.result(frame_, index), epilogue_.result_stride()};
    return std::span(upcoming_).first(epilogue_.fetched_.size());
  }
  epilogue_.program_->aim(slots_, epilogue_.kernel_, frame_, index);
  std::size_t count = 0;
  const auto fetch = [&](const Upcoming& matrix) {
    if (count < upcoming_.size()) upcoming_[count++] = matrix;
  };
  for (const int access : epilogue_.fetched_) {
    const auto* data = reinterpret_cast<const float*>(slots_[access]);
    const Strides& strides = epilogue_.kernel_.accesses[access].strides;
    if (strides[2] == 1) {
      fetch({data, strides[1]});
    } else {
      // In a transposed operand each row of the band fetches two of a panel's columns.
      for (const int64_t first : {0, 1}) fetch({data + first * strides[2], 2 * strides[2], strides[2]});
    }
  }
  return std::span(upcoming_).first(count);
}

void Epilogue::Run::finish(float* sums, TileShape shape) {
  if (!epilogue_.program_) return;
  slots_[epilogue_.program_->product_slot()] = reinterpret_cast<std::byte*>(sums);
  epilogue_.program_->run_elements(0, slots_, shape, frame_);
}

void Epilogue::Run::finish_copy(const Index& index, float* sums, TileShape shape) {
  aim(index);
  finish(sums, shape);
  for (int64_t row = 0; row < shape.rows && epilogue_.only_stores(); ++row) {
    std::copy_n(sums + row * epilogue_.stride_, shape.columns,
                epilogue_.result(frame_, index) + row * epilogue_.result_stride());
  }
}

}  // namespace plait::detail::cpu
