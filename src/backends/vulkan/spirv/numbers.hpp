#pragma once

#include "backends/gpu/vectors.hpp"
#include "backends/vulkan/spirv/module.hpp"

// Plait's types and arithmetic, which follow `core/numbers.hpp` and `ir/scalar_math.hpp`. An element of any
// type is a value of `held_as` that type.
namespace plait::detail::vulkan {

using namespace gpu;

Value load_element(Value address, DType dtype);
/// `value` must be `rounded` to `dtype`.
void store_element(Value address, Value value, DType dtype);
/// The same for neighbours, whose number is a power of two. They are aligned to their size, or to a vector's.
Values load_elements(Value address, DType dtype, int64_t count);
void store_elements(Value address, const Values& values, DType dtype);
/// Between elements and the `u32` that hold them in memory.
Values unpacked(const Values& words, DType dtype);
Values packed(const Values& values, DType dtype);
/// `value` as a `dtype` would hold it.
Value rounded(Value value, DType dtype);
/// Not yet `rounded`. `checked_index` is the caller's business. A result that is to have 16 bits may be
/// worked out more roughly.
Value compute(ScalarOp op, DType result, Value a, Value b = {}, Value c = {});

}  // namespace plait::detail::vulkan
