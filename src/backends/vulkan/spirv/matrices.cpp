#include "backends/vulkan/spirv/matrices.hpp"

#include "backends/vulkan/spirv/opcodes.hpp"

namespace plait::detail::vulkan {

Matrices::Matrices(Module& module, DType dtype, SharedVectors memory)
    : module_(module),
      memory_(memory),
      subgroup_{&module, module.built_in(decoration::subgroup_id, module.type_of(i32)), i32} {
  constexpr Id bfloat16_encoding = 0, subgroup_scope = 3;
  if (dtype == bf16) module.capabilities_.insert({capability::bfloat16, capability::bfloat16_matrices});
  const Id element =
      dtype == bf16 ? module.declare(op::float_type, {16, bfloat16_encoding}) : module.type_of(f16);
  const auto matrix_of = [&](Id type, int rows, int columns, int use) {
    return module.declare(op::matrix_type, {type, module.small(subgroup_scope), module.small(rows),
                                            module.small(columns), module.small(use)});
  };
  const auto [rows, columns, depth] = module.abilities().matrix;
  left_ = matrix_of(element, rows, depth, 0);
  right_ = matrix_of(element, depth, columns, 1);
  sum_ = matrix_of(module.type_of(f32), rows, columns, 2);
}

Matrices::Factor Matrices::load(Id type, Value first, int64_t pitch, bool lines_are_columns) const {
  return {module_.emit_result(op::load_matrix, type,
                              {memory_.pointer_to(first), module_.small(lines_are_columns ? 1 : 0),
                               module_.small(pitch), not_private})};
}

Matrices::Factor Matrices::left(Value first, int64_t pitch) const { return load(left_, first, pitch, false); }

Matrices::Factor Matrices::right(Value first, int64_t pitch, bool lines_are_columns) const {
  return load(right_, first, pitch, lines_are_columns);
}

Matrices::Sum Matrices::zero() const {
  const Sum sum = {module_.local(sum_)};
  module_.emit(op::store,
               {sum.pointer, module_.declare(op::composite, {module_.constant(0.0, f32).id}, sum_)});
  return sum;
}

void Matrices::add_product(Sum sum, Factor a, Factor b) const {
  const Id before = module_.emit_result(op::load, sum_, {sum.pointer});
  module_.emit(op::store,
               {sum.pointer, module_.emit_result(op::multiply_matrices, sum_, {a.id, b.id, before})});
}

void Matrices::store(Sum sum, Value first, int64_t pitch) const {
  module_.emit(op::store_matrix,
               {memory_.pointer_to(first), module_.emit_result(op::load, sum_, {sum.pointer}),
                module_.small(0), module_.small(pitch), not_private});
}

}  // namespace plait::detail::vulkan
