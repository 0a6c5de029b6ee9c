#include "backends/cpu/matmul/epilogue.hpp"

#include "backends/cpu/support/machine.hpp"

namespace plait::detail::cpu {

namespace {

float* address_of(const KernelAccess& access, const Frame& frame, const Epilogue::Index& index) {
  return reinterpret_cast<float*>(frame.addresses[access.buffer]) + access.offset +
         index[0] * access.strides[0] + index[1] * access.strides[1] + index[2] * access.strides[2];
}

/// The epilogue, if it is one that `RegisterEpilogue` can express.
std::optional<LayerEpilogue> match_for_registers(const Kernel& kernel) {
  const std::optional<LayerEpilogue> layer = match_layer_epilogue(kernel, f32);
  if (!layer || layer->activation == LayerEpilogue::Activation::gelu_tanh ||
      layer->addends.size() > RegisterEpilogue().addends.size())
    return std::nullopt;
  const KernelAccess& result = kernel.accesses[layer->result];
  const auto suits = [&](int addend) {
    const KernelAccess& access = kernel.accesses[addend];
    return access.buffer != result.buffer && (access.strides[2] == 0 || access.strides[2] == 1);
  };
  return result.strides[2] == 1 && std::ranges::all_of(layer->addends, suits) ? layer : std::nullopt;
}

}  // namespace

Epilogue::Epilogue(const Kernel& kernel, TileShape largest, int64_t stride, bool fuses_in_registers)
    : kernel_(kernel), stride_(stride) {
  if (kernel.instructions.size() == 2 && (result_access().strides[2] == 1 || kernel.shape[2] == 1)) {
    if (kernel.rows() * int64_t{sizeof(float)} > l2_bytes() / 2)
      fetched_ = {kernel.instructions.back().access};
    return;
  }
  if (fuses_in_registers) layer_ = match_for_registers(kernel);
  if (!layer_)
    program_ = TileProgram::of(kernel,
                               {.row_axis = 1, .column_axis = 2, .shape = largest, .product_stride = stride});
  for (const Instruction& instruction : kernel.instructions) {
    if (instruction.access < 0 || instruction.dtype != f32) continue;
    const Strides& strides = kernel.accesses[instruction.access].strides;
    const bool is_transposed =
        strides[1] == 1 && strides[2] > 1 && kernel.rows() * int64_t{sizeof(float)} > l2_bytes();
    if ((strides[1] != 0 && strides[2] == 1) || is_transposed) fetched_.push_back(instruction.access);
  }
}

float* Epilogue::result(const Frame& frame, const Index& index) const {
  return address_of(result_access(), frame, index);
}

Epilogue::Run::Run(const Epilogue& epilogue, const Frame& frame, std::byte* scratch)
    : epilogue_(epilogue), frame_(frame) {
  if (epilogue.program_) epilogue.program_->prepare(slots_, scratch);
  if (const std::optional<LayerEpilogue>& layer = epilogue.layer_) {
    const auto single = [](double number) { return static_cast<float>(number); };
    in_registers_ = {{},
                     layer->addends.size(),
                     layer->activation,
                     single(layer->low),
                     single(layer->high),
                     single(layer->slope),
                     single(layer->shift)};
  }
}

std::span<const MatrixView> Epilogue::Run::aim(const Index& index) {
  const std::vector<KernelAccess>& accesses = epilogue_.kernel_.accesses;
  const auto matrix_at = [&](int access) {
    return MatrixView{address_of(accesses[access], frame_, index), accesses[access].strides[1],
                      accesses[access].strides[2]};
  };
  if (epilogue_.program_) epilogue_.program_->aim(slots_, epilogue_.kernel_, frame_, index);
  if (const std::optional<LayerEpilogue>& layer = epilogue_.layer_) {
    std::ranges::transform(layer->addends, in_registers_.addends.begin(), matrix_at);
  }
  std::size_t count = 0;
  const auto fetch = [&](const MatrixView& matrix) {
    if (count < upcoming_.size()) upcoming_[count++] = matrix;
  };
  for (const int access : epilogue_.fetched_) {
    const MatrixView matrix = matrix_at(access);
    if (matrix.column_stride <= 1) {
      fetch(matrix);
    } else {
      // In a transposed operand each row of the band fetches two of a panel's columns.
      for (const int64_t first : {0, 1})
        fetch({matrix.at(0, first), 2 * matrix.column_stride, matrix.column_stride});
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
