#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "backends/vulkan/spirv/abilities.hpp"

// Writes a compute shader in SPIR-V 1.5, from C++ that reads like the shader.
namespace plait::detail::vulkan {

using Spirv = std::vector<std::uint32_t>;
using Id = std::uint32_t;

class Module;

/// A result in a module. Its type is `boolean`, or a number of 32 or 64 bits, or what `narrowed` gives.
struct Value {
  Module* module = nullptr;
  Id id = 0;
  DType type = i32;

  /// A constant of the same type.
  Value like(const Scalar& number) const;
  /// As C++ would convert it. A float must be in the range of an integer type.
  Value to(DType other) const;
  /// The same bits.
  Value as(DType other) const;
  int bits() const { return 8 * static_cast<int>(size_of(type)); }
};

using Values = std::vector<Value>;

/// An operand: a value, or a number that takes the type of the value beside it.
struct Term {
  Term(Value given) : value(given) {}
  Term(double given) : number(given) {}
  Term(int given) : number(int64_t{given}) {}
  Term(int64_t given) : number(given) {}
  Term(std::uint64_t given) : number(given) {}

  Value beside(const Term& other) const { return value ? *value : other.value->like(number); }

  std::optional<Value> value;
  Scalar number;
};

// Floats are never contracted or reordered. A divisor must not be 0, nor a shift as long as the type.
Value operator+(const Term& a, const Term& b);
Value operator-(const Term& a, const Term& b);
Value operator*(const Term& a, const Term& b);
Value operator/(const Term& a, const Term& b);
Value operator&(const Term& a, const Term& b);
Value operator|(const Term& a, const Term& b);
Value operator^(const Term& a, const Term& b);
Value operator<<(const Term& a, const Term& b);
Value operator>>(const Term& a, const Term& b);
Value operator<(const Term& a, const Term& b);
Value operator<=(const Term& a, const Term& b);
inline Value operator>(const Term& a, const Term& b) { return b < a; }
inline Value operator>=(const Term& a, const Term& b) { return b <= a; }
Value operator-(Value a);
Value operator!(Value a);
Value same(const Term& a, const Term& b);
Value is_nan(Value a);
Value pick(Value condition, const Term& if_true, const Term& if_false);
inline Value least(const Term& a, const Term& b) { return pick(a < b, a, b); }
inline Value greatest(const Term& a, const Term& b) { return pick(a > b, a, b); }
/// Of floats. It passes over NaN.
Value larger_number(Value a, Value b);
/// Of 32 bits.
Value count_ones(Value a);

/// Those of "GLSL.std.450" whose results Vulkan bounds tightly.
enum class Builtin : std::uint8_t {
  rint = 2,
  truncate = 3,
  magnitude = 4,
  floor = 8,
  ceil = 9,
  exp2 = 29,
  sqrt = 31
};
Value call(Builtin function, Value a);
/// `a * b + c`, rounded once or twice.
Value multiply_add(Value a, const Term& b, const Term& c);
/// The `f16` in the low or the high half of a `u32`.
Value widen_f16(Value bits, int half = 0);

/// A thread's or a group's variable, or an array of them.
struct Slot {
  Module* module;
  Id pointer;
  DType type;
  bool is_shared;

  Slot operator[](const Term& index) const;
  Value get() const;
  void set(const Term& value) const;
};

Values values_of(std::span<const Slot> slots);

/// A group's array of vectors, which are four `u32` each.
struct SharedVectors {
  Module* module;
  Id pointer;

  Id pointer_to(Value index) const;
  Values get(Value index) const;
  void set(Value index, const Values& words) const;
  /// `index` counts words.
  Slot word(Value index) const;
};

class Module {
 public:
  /// Its parameters are a uniform buffer of 64-bit words, and its push constant is the first group's number.
  /// With `uses_matrices`, the group is whole subgroups.
  Module(const Abilities& abilities, int threads, bool uses_matrices);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  const Abilities& abilities() const { return abilities_; }
  int threads() const { return threads_; }
  Value constant(const Scalar& number, DType type);
  /// Both are `i32`.
  Value thread() const { return thread_; }
  Value group() const { return group_; }
  /// Made at the start of the shader, so the result can be used anywhere.
  Value at_start(const std::function<Value()>& make);
  /// The next one, as a `u64`.
  Value parameter();

  Slot variable(Value first);
  Slot array(DType type, int64_t count, bool is_shared);
  SharedVectors vectors(int64_t count);
  Slot table(std::span<const std::uint64_t> numbers);

  /// Memory is reached by a `u64`. `u8` and `u16` are held in a `u32`.
  Value load(Value address, DType type);
  void store(Value address, Value value, DType type);
  /// One, two or four `u32`, as one aligned access.
  Values load_words(Value address, int count);
  void store_words(Value address, const Values& words);
  /// For a device that `rounds_f16`: from `f32` to `f16` and back, and two of the latter in a `u32`.
  Value narrowed(Value x);
  Value widened(Value half);
  Value pack_f16(Value low, Value high);
  /// One half of a `u32`, as an `f32`.
  Value unpack_f16(Value word, int half);
  /// Sets a `u32` from 0 to 1, and tells whether this thread was the one to do so.
  Value claim(Value address);

  void when(Value condition, const std::function<void()>& body);
  void repeat_while(const std::function<Value()>& condition, const std::function<void()>& body);
  void for_range(const Term& first, const Term& end, const Term& step,
                 const std::function<void(Value)>& body);
  /// Waits for the group's threads and their writes to its variables.
  void barrier();

  Spirv finish();
  bool uses_f64() const;
  bool uses_matrices() const { return uses_matrices_; }

  // For the operators.
  Value result(int opcode, DType type, std::vector<Id> operands);
  Value exact(Value value);
  Value extended(int function, Id type, std::vector<Id> operands);
  Id type_of(DType type);
  /// A type or a constant, made once. The latter has a `type`.
  Id declare(int opcode, const std::vector<Id>& operands, Id type = 0);

 private:
  friend Slot;
  friend SharedVectors;
  friend class Matrices;

  Id fresh() { return next_id_++; }
  void emit(int opcode, const std::vector<Id>& operands);
  Id emit_result(int opcode, Id type, std::vector<Id> operands);
  Id pointer_to(int storage, Id type);
  Id global(int storage, Id type);
  Id array_of(DType type, int64_t count);
  Id local(Id type);
  Id built_in(Id number, Id type);
  Id pointer_at(Value address, Id type);
  Id words_type(std::size_t count);
  Values split_words(Id vector, int count);
  Id join_words(const Values& words);
  /// `operands` of an access to a group's variable, with what the memory model asks of those.
  std::vector<Id> shared_access(std::vector<Id> operands) const;
  void declare_parameters();
  Id small(int64_t number) { return constant(number, u32).id; }

  const Abilities& abilities_;
  int threads_;
  bool uses_matrices_;
  Id next_id_ = 1, main_ = fresh(), glsl_ = fresh();
  std::set<Id> capabilities_;
  /// The `f16` that an `f32` was widened from.
  std::map<Id, Id> narrowed_;
  std::map<std::vector<Id>, Id> declared_;
  std::vector<Id> interface_;
  Spirv decorations_, declarations_, variables_, start_, body_;
  Spirv* code_ = &start_;
  Value thread_, group_;
  /// No compiler can know that it is 0.
  Value hidden_zero_;
  Id parameters_ = fresh(), parameter_count_ = 0;
};

}  // namespace plait::detail::vulkan
