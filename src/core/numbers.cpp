#include "core/numbers.hpp"

#include <array>
#include <cstring>

#include "core/text.hpp"

namespace plait {
namespace {

struct TypeFacts {
  std::string_view name;
  std::string_view numpy_name;
  std::size_t size;
};

constexpr std::array<TypeFacts, 14> type_facts = {{{"bool", "bool", 1},
                                                   {"i8", "int8", 1},
                                                   {"i16", "int16", 2},
                                                   {"i32", "int32", 4},
                                                   {"i64", "int64", 8},
                                                   {"u8", "uint8", 1},
                                                   {"u16", "uint16", 2},
                                                   {"u32", "uint32", 4},
                                                   {"u64", "uint64", 8},
                                                   {"f16", "float16", 2},
                                                   {"bf16", "bfloat16", 2},
                                                   {"f32", "float32", 4},
                                                   {"f64", "float64", 8},
                                                   {"complex64", "complex64", 8}}};

const TypeFacts& facts(DType dtype) { return type_facts.at(static_cast<std::size_t>(dtype)); }

}  // namespace

std::size_t size_of(DType dtype) { return facts(dtype).size; }
bool is_floating(DType dtype) { return dtype >= f16 && dtype <= f64; }
bool is_integer(DType dtype) { return dtype >= i8 && dtype <= u64; }
std::string to_string(DType dtype) { return std::string(facts(dtype).name); }
std::string numpy_name(DType dtype) { return std::string(facts(dtype).numpy_name); }

DType parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < type_facts.size(); ++i) {
    if (name == type_facts[i].name || name == type_facts[i].numpy_name) return static_cast<DType>(i);
  }
  detail::fail("unknown element type {}: expected one of {}", detail::quote(name),
               detail::join(type_facts, ", ", [](const TypeFacts& type) { return type.numpy_name; }));
}

namespace detail {

bool is_signed_integer(DType dtype) { return dtype >= i8 && dtype <= i64; }

DType compute_type(DType dtype) {
  if (size_of(dtype) >= 4 || dtype == boolean) return dtype;
  return is_floating(dtype) ? f32 : is_signed_integer(dtype) ? i32 : u32;
}

DType unsigned_type(DType dtype) {
  return std::array{u8, u16, u32, u64}.at(std::countr_zero(size_of(dtype)));
}

Scalar load_scalar(DType dtype, const void* elements, std::int64_t index) {
  if (dtype == complex64) fail("complex64 does not convert to a real type; take its real or imaginary part");
  return visit_dtype(dtype, [&]<class T>(T value) -> Scalar {
    std::memcpy(&value, static_cast<const std::byte*>(elements) + index * std::int64_t{sizeof(T)}, sizeof(T));
    if (is_floating(dtype)) return convert<double>(value);
    if (is_signed_integer(dtype)) return convert<std::int64_t>(value);
    return convert<std::uint64_t>(value);
  });
}

void store_scalar(const Scalar& scalar, DType dtype, void* elements, std::int64_t index) {
  if (dtype == complex64) {
    store_scalar(scalar, f32, elements, 2 * index);
    store_scalar(0.0, f32, elements, 2 * index + 1);
    return;
  }
  visit_dtype(dtype, [&]<class T>(T) {
    const T value = scalar_as<T>(scalar);
    std::memcpy(static_cast<std::byte*>(elements) + index * std::int64_t{sizeof(T)}, &value, sizeof(T));
  });
}

Scalar lowest(DType dtype) {
  if (is_floating(dtype)) return -std::numeric_limits<double>::infinity();
  if (is_signed_integer(dtype)) return std::numeric_limits<std::int64_t>::min() >> (64 - 8 * size_of(dtype));
  return std::uint64_t{0};
}

Scalar highest(DType dtype) {
  if (is_floating(dtype)) return std::numeric_limits<double>::infinity();
  if (is_signed_integer(dtype)) return std::numeric_limits<std::int64_t>::max() >> (64 - 8 * size_of(dtype));
  return dtype == boolean ? 1 : std::numeric_limits<std::uint64_t>::max() >> (64 - 8 * size_of(dtype));
}

std::string to_string(const Scalar& scalar) {
  return std::visit([](auto value) { return format("{}", value); }, scalar);
}

}  // namespace detail
}  // namespace plait
