#pragma once

#include "backends/vulkan/spirv/module.hpp"

// The numbers of the SPIR-V specification.
namespace plait::detail::vulkan {

namespace op {
inline constexpr int extension = 10, import_instructions = 11, extended = 12, memory_model = 14,
                     entry_point = 15, execution_mode = 16, capability = 17, void_type = 19, bool_type = 20,
                     int_type = 21, float_type = 22, vector_type = 23, array_type = 28, struct_type = 30,
                     pointer_type = 32, function_type = 33, constant_true = 41, constant_false = 42,
                     constant = 43, composite = 44, function = 54, function_end = 56, variable = 59,
                     load = 61, store = 62, access_chain = 65, decorate = 71, decorate_member = 72,
                     construct = 80, extract = 81, float_to_unsigned = 109, float_to_signed = 110,
                     signed_to_float = 111, unsigned_to_float = 112, convert_unsigned = 113,
                     convert_signed = 114, convert_float = 115, to_pointer = 120, bitcast = 124,
                     negate_signed = 126, negate_float = 127, is_nan = 156, logical_not = 168, select = 169,
                     bit_count = 205, barrier = 224, compare_exchange = 230, loop_merge = 246,
                     selection_merge = 247, label = 248, branch = 249, branch_if = 250, end = 253,
                     matrix_type = 4456, load_matrix = 4457, store_matrix = 4458, multiply_matrices = 4459;
}
namespace storage {
inline constexpr int input = 1, uniform = 2, group = 4, function = 7, pushed = 9, device = 5349;
}
namespace decoration {
inline constexpr Id block = 2, built_in = 11, binding = 33, set = 34, offset = 35, no_contraction = 42,
                    group_id = 26, thread_index = 29, subgroup_id = 40;
}
namespace capability {
inline constexpr Id shader = 1, float16 = 9, float64 = 10, int64 = 11, subgroups = 61, stored16 = 4433,
                    stored8 = 4448, keeps_subnormals = 4464, keeps_nan = 4466, rounds_to_even = 4467,
                    bfloat16 = 5116, bfloat16_matrices = 5118, vulkan_model = 5345, addresses = 5347,
                    matrices = 6022;
}
inline constexpr Id aligned = 2, not_private = 0x20;

}  // namespace plait::detail::vulkan
