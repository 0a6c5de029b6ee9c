// The arithmetic of `Value`.
#include "backends/vulkan/spirv/opcodes.hpp"

namespace plait::detail::vulkan {
namespace {

struct Opcodes {
  int floats, signs, unsigns, booleans = 0;
};

Value binary(const Term& first, const Term& second, const Opcodes& opcodes, bool compares = false) {
  const Value a = first.beside(second), b = second.beside(first);
  const int opcode = a.type == boolean           ? opcodes.booleans
                     : is_floating(a.type)       ? opcodes.floats
                     : is_signed_integer(a.type) ? opcodes.signs
                                                 : opcodes.unsigns;
  const Value result = a.module->result(opcode, compares ? boolean : a.type, {a.id, b.id});
  return is_floating(result.type) ? a.module->exact(result) : result;
}

}  // namespace

Value Value::like(const Scalar& number) const { return module->constant(number, type); }

Value Value::as(DType other) const {
  if (module->type_of(type) == module->type_of(other)) return {module, id, other};
  return module->result(op::bitcast, other, {id});
}

Value Value::to(DType other) const {
  if (type == boolean) return pick(*this, module->constant(int64_t{1}, other), 0);
  if (is_floating(type) == is_floating(other) && size_of(type) == size_of(other)) return as(other);
  const int opcode = is_floating(type) ? (is_floating(other)         ? op::convert_float
                                          : is_signed_integer(other) ? op::float_to_signed
                                                                     : op::float_to_unsigned)
                     : is_floating(other)
                         ? (is_signed_integer(type) ? op::signed_to_float : op::unsigned_to_float)
                     : is_signed_integer(type) ? op::convert_signed
                                               : op::convert_unsigned;
  return module->result(opcode, other, {id});
}

Value operator+(const Term& a, const Term& b) { return binary(a, b, {129, 128, 128}); }
Value operator-(const Term& a, const Term& b) { return binary(a, b, {131, 130, 130}); }
Value operator*(const Term& a, const Term& b) { return binary(a, b, {133, 132, 132}); }
Value operator/(const Term& a, const Term& b) { return binary(a, b, {136, 135, 134}); }
Value operator&(const Term& a, const Term& b) { return binary(a, b, {0, 199, 199, 167}); }
Value operator|(const Term& a, const Term& b) { return binary(a, b, {0, 197, 197, 166}); }
Value operator^(const Term& a, const Term& b) { return binary(a, b, {0, 198, 198, 165}); }
Value operator<<(const Term& a, const Term& b) { return binary(a, b.beside(a).to(u32), {0, 196, 196}); }
Value operator>>(const Term& a, const Term& b) { return binary(a, b.beside(a).to(u32), {0, 195, 194}); }
Value operator<(const Term& a, const Term& b) { return binary(a, b, {184, 177, 176}, true); }
Value operator<=(const Term& a, const Term& b) { return binary(a, b, {188, 179, 178}, true); }
Value same(const Term& a, const Term& b) { return binary(a, b, {180, 170, 170, 164}, true); }
Value operator-(Value a) {
  return a.module->result(is_floating(a.type) ? op::negate_float : op::negate_signed, a.type, {a.id});
}
Value operator!(Value a) { return a.module->result(op::logical_not, boolean, {a.id}); }
Value is_nan(Value a) { return a.module->result(op::is_nan, boolean, {a.id}); }
Value count_ones(Value a) { return a.module->result(op::bit_count, a.type, {a.id}); }

Value pick(Value condition, const Term& if_true, const Term& if_false) {
  const Value a = if_true.beside(if_false), b = if_false.beside(if_true);
  return a.module->result(op::select, a.type, {condition.id, a.id, b.id});
}

Value call(Builtin function, Value a) {
  return {a.module, a.module->extended(static_cast<int>(function), a.module->type_of(a.type), {a.id}).id,
          a.type};
}

Value larger_number(Value a, Value b) {
  constexpr int number_max = 80;
  return {a.module, a.module->extended(number_max, a.module->type_of(a.type), {a.id, b.id}).id, a.type};
}

Value multiply_add(Value a, const Term& b, const Term& c) {
  constexpr int fma = 50;
  const Id id = a.module->extended(fma, a.module->type_of(a.type), {a.id, b.beside(a).id, c.beside(a).id}).id;
  return a.module->exact({a.module, id, a.type});
}

Value widen_f16(Value bits, int half) {
  constexpr int unpack_halves = 62;
  Module& module = *bits.module;
  const Id pair =
      module.extended(unpack_halves, module.declare(op::vector_type, {module.type_of(f32), 2}), {bits.id}).id;
  return module.result(op::extract, f32, {pair, static_cast<Id>(half)});
}

}  // namespace plait::detail::vulkan
