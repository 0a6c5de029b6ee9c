#include "backends/vulkan/spirv/module.hpp"

#include <utility>

#include "backends/vulkan/spirv/opcodes.hpp"
#include "core/shapes.hpp"
#include "core/text.hpp"

namespace plait::detail::vulkan {
namespace {

void put(Spirv& code, int opcode, const std::vector<Id>& operands) {
  code.push_back(static_cast<Id>((operands.size() + 1) << 16 | opcode));
  code.insert(code.end(), operands.begin(), operands.end());
}

std::vector<Id> text_words(std::string_view text) {
  std::vector<Id> words(text.size() / 4 + 1);
  text.copy(reinterpret_cast<char*>(words.data()), text.size());
  return words;
}

}  // namespace

Slot Slot::operator[](const Term& index) const {
  const Id element =
      module->pointer_to(is_shared ? storage::group : storage::function, module->type_of(type));
  return {module,
          module->emit_result(op::access_chain, element, {pointer, index.beside(module->thread()).id}), type,
          is_shared};
}

Value Slot::get() const {
  return module->result(op::load, type, is_shared ? module->shared_access({pointer}) : std::vector{pointer});
}

void Slot::set(const Term& value) const {
  const std::vector operands = {pointer,
                                value.value ? value.value->id : module->constant(value.number, type).id};
  module->emit(op::store, is_shared ? module->shared_access(operands) : operands);
}

Values values_of(std::span<const Slot> slots) {
  Values values;
  for (const Slot& slot : slots) values.push_back(slot.get());
  return values;
}

Id SharedVectors::pointer_to(Value index) const {
  return module->emit_result(op::access_chain, module->pointer_to(storage::group, module->words_type(4)),
                             {pointer, index.id});
}

Values SharedVectors::get(Value index) const {
  return module->split_words(
      module->emit_result(op::load, module->words_type(4), module->shared_access({pointer_to(index)})), 4);
}

void SharedVectors::set(Value index, const Values& words) const {
  module->emit(op::store, module->shared_access({pointer_to(index), module->join_words(words)}));
}

Slot SharedVectors::word(Value index) const {
  return Slot{module, pointer_to(index >> 2), u32, true}[index & 3];
}

Module::Module(const Abilities& abilities, int threads, bool uses_matrices)
    : abilities_(abilities), threads_(threads), uses_matrices_(uses_matrices) {
  using namespace capability;
  capabilities_ = {shader, int64, stored16, stored8, keeps_nan, addresses};
  if (uses_matrices) capabilities_.insert({subgroups, vulkan_model, matrices});
  const Id block = declare(op::struct_type, {type_of(i32)}), pushed = global(storage::pushed, block);
  put(decorations_, op::decorate, {block, decoration::block});
  put(decorations_, op::decorate_member, {block, 0, decoration::offset, 0});
  thread_ = {this, built_in(decoration::thread_index, type_of(i32)), i32};
  group_ = result(op::extract, i32, {built_in(decoration::group_id, words_type(3)), 0});
  const Value first_group =
      result(op::load, i32,
             {emit_result(op::access_chain, pointer_to(storage::pushed, type_of(i32)), {pushed, small(0)})});
  group_ = group_ + first_group;
  hidden_zero_ = first_group.as(u32) >> 31;
  code_ = &body_;
}

Id Module::declare(int opcode, const std::vector<Id>& operands, Id type) {
  Id& id = declared_[joined(std::vector{static_cast<Id>(opcode), type}, operands)];
  if (id != 0) return id;
  id = fresh();
  put(declarations_, opcode, joined(type == 0 ? std::vector{id} : std::vector{type, id}, operands));
  return id;
}

// The instructions say which integers have a sign, so the types need not.
Id Module::type_of(DType type) {
  if (type == boolean) return declare(op::bool_type, {});
  if (type == f64) capabilities_.insert(capability::float64);
  if (type == f16) capabilities_.insert(capability::float16);
  const auto bits = static_cast<Id>(8 * size_of(type));
  return is_floating(type) ? declare(op::float_type, {bits}) : declare(op::int_type, {bits, 0});
}

Value Module::constant(const Scalar& number, DType type) {
  if (type == boolean)
    return {
        this,
        declare(scalar_as<double>(number) != 0 ? op::constant_true : op::constant_false, {}, type_of(type)),
        type};
  std::vector<Id> words(size_of(type) / 4);
  store_scalar(number, type, words.data());
  return {this, declare(op::constant, words, type_of(type)), type};
}

void Module::emit(int opcode, const std::vector<Id>& operands) { put(*code_, opcode, operands); }

Id Module::emit_result(int opcode, Id type, std::vector<Id> operands) {
  const Id id = fresh();
  operands.insert(operands.begin(), {type, id});
  put(*code_, opcode, operands);
  return id;
}

Value Module::result(int opcode, DType type, std::vector<Id> operands) {
  return {this, emit_result(opcode, type_of(type), std::move(operands)), type};
}

Value Module::exact(Value value) {
  put(decorations_, op::decorate, {value.id, decoration::no_contraction});
  return value;
}

Value Module::extended(int function, Id type, std::vector<Id> operands) {
  operands.insert(operands.begin(), {glsl_, static_cast<Id>(function)});
  return {this, emit_result(op::extended, type, std::move(operands))};
}

Id Module::pointer_to(int storage, Id type) {
  return declare(op::pointer_type, {static_cast<Id>(storage), type});
}
Id Module::array_of(DType type, int64_t count) {
  return declare(op::array_type, {type_of(type), small(count)});
}

Id Module::global(int storage, Id type) {
  const Id pointer = pointer_to(storage, type);
  put(declarations_, op::variable, {pointer, interface_.emplace_back(fresh()), static_cast<Id>(storage)});
  return interface_.back();
}

Id Module::local(Id type) {
  const Id id = fresh();
  put(variables_, op::variable, {pointer_to(storage::function, type), id, storage::function});
  return id;
}

Id Module::built_in(Id number, Id type) {
  const Id input = global(storage::input, type);
  put(decorations_, op::decorate, {input, decoration::built_in, number});
  return emit_result(op::load, type, {input});
}

std::vector<Id> Module::shared_access(std::vector<Id> operands) const {
  if (uses_matrices_) operands.push_back(not_private);
  return operands;
}

Value Module::at_start(const std::function<Value()>& make) {
  Spirv* const before = std::exchange(code_, &start_);
  const Value value = make();
  code_ = before;
  return value;
}

Value Module::parameter() {
  const Id pointer = emit_result(op::access_chain, pointer_to(storage::uniform, type_of(u64)),
                                 {parameters_, small(parameter_count_++)});
  return result(op::load, u64, {pointer});
}

void Module::declare_parameters() {
  // Every device allows 16 KB.
  if (parameter_count_ > 2048) fail("a kernel with {} parameters is too large for Vulkan", parameter_count_);
  const std::vector<Id> members(std::max<Id>(parameter_count_, 1), type_of(u64));
  const Id block = declare(op::struct_type, members), pointer = pointer_to(storage::uniform, block);
  put(declarations_, op::variable, {pointer, interface_.emplace_back(parameters_), storage::uniform});
  put(decorations_, op::decorate, {block, decoration::block});
  for (Id i = 0; i < members.size(); ++i)
    put(decorations_, op::decorate_member, {block, i, decoration::offset, 8 * i});
  for (const Id kind : {decoration::set, decoration::binding})
    put(decorations_, op::decorate, {parameters_, kind, 0});
}

Slot Module::variable(Value first) {
  const Slot slot = {this, local(type_of(first.type)), first.type, false};
  slot.set(first);
  return slot;
}

Slot Module::array(DType type, int64_t count, bool is_shared) {
  const Id whole = array_of(type, count);
  return {this, is_shared ? global(storage::group, whole) : local(whole), type, is_shared};
}

SharedVectors Module::vectors(int64_t count) {
  return {this, global(storage::group, declare(op::array_type, {words_type(4), small(count)}))};
}

Slot Module::table(std::span<const std::uint64_t> numbers) {
  std::vector<Id> elements;
  for (const std::uint64_t number : numbers) elements.push_back(constant(number, u64).id);
  const Slot slot = array(u64, std::ssize(numbers), false);
  put(*code_, op::store,
      {slot.pointer, declare(op::composite, elements, array_of(u64, std::ssize(numbers)))});
  return slot;
}

Id Module::pointer_at(Value address, Id type) {
  return emit_result(op::to_pointer, pointer_to(storage::device, type), {address.id});
}

Value Module::load(Value address, DType type) {
  const Value value =
      result(op::load, type, {pointer_at(address, type_of(type)), aligned, static_cast<Id>(size_of(type))});
  return size_of(type) < 4 ? value.to(u32) : value;
}

void Module::store(Value address, Value value, DType type) {
  const Id stored = size_of(type) < 4 ? value.as(u32).to(type).id : value.id;
  put(*code_, op::store,
      {pointer_at(address, type_of(type)), stored, aligned, static_cast<Id>(size_of(type))});
}

Id Module::words_type(std::size_t count) {
  return count == 1 ? type_of(u32) : declare(op::vector_type, {type_of(u32), static_cast<Id>(count)});
}

Values Module::split_words(Id vector, int count) {
  if (count == 1) return {{this, vector, u32}};
  Values words;
  for (int i = 0; i < count; ++i) words.push_back(result(op::extract, u32, {vector, static_cast<Id>(i)}));
  return words;
}

Id Module::join_words(const Values& words) {
  std::vector<Id> ids;
  for (const Value& word : words) ids.push_back(word.id);
  return ids.size() == 1 ? ids[0] : emit_result(op::construct, words_type(ids.size()), ids);
}

Values Module::load_words(Value address, int count) {
  const Id type = words_type(count);
  return split_words(
      emit_result(op::load, type, {pointer_at(address, type), aligned, static_cast<Id>(4 * count)}), count);
}

void Module::store_words(Value address, const Values& words) {
  emit(op::store, {pointer_at(address, words_type(words.size())), join_words(words), aligned,
                   static_cast<Id>(4 * words.size())});
}

Value Module::narrowed(Value x) {
  capabilities_.insert({capability::keeps_subnormals, capability::rounds_to_even});
  const auto known = narrowed_.find(x.id);
  return known != narrowed_.end() ? Value{this, known->second, f16}
                                  : exact(result(op::convert_float, f16, {x.id}));
}

Value Module::widened(Value half) {
  // NVIDIA's driver drops a conversion there and back if it can see one.
  const Value wide = widen_f16(pack_f16(half, half) ^ hidden_zero_);
  narrowed_[wide.id] = half.id;
  return wide;
}

Value Module::unpack_f16(Value word, int half) {
  const Value wide = widen_f16(word, half);
  if (!abilities_.rounds_f16) return wide;
  const Id pair = emit_result(op::bitcast, declare(op::vector_type, {type_of(f16), 2}), {word.id});
  narrowed_[wide.id] = emit_result(op::extract, type_of(f16), {pair, static_cast<Id>(half)});
  return wide;
}

Value Module::pack_f16(Value low, Value high) {
  const Id pair = declare(op::vector_type, {type_of(f16), 2});
  return result(op::bitcast, u32, {emit_result(op::construct, pair, {low.id, high.id})});
}

Value Module::claim(Value address) {
  constexpr int device_scope = 1, queue_family_scope = 5;
  const Id scope = small(uses_matrices_ ? queue_family_scope : device_scope), relaxed = small(0);
  return same(result(op::compare_exchange, u32,
                     {pointer_at(address, type_of(u32)), scope, relaxed, relaxed, small(1), small(0)}),
              0);
}

void Module::when(Value condition, const std::function<void()>& body) {
  const Id inside = fresh(), after = fresh();
  put(body_, op::selection_merge, {after, 0});
  put(body_, op::branch_if, {condition.id, inside, after});
  put(body_, op::label, {inside});
  body();
  put(body_, op::branch, {after});
  put(body_, op::label, {after});
}

void Module::repeat_while(const std::function<Value()>& condition, const std::function<void()>& body) {
  const Id head = fresh(), test = fresh(), inside = fresh(), back = fresh(), after = fresh();
  const auto go_on_at = [&](Id label) {
    put(body_, op::branch, {label});
    put(body_, op::label, {label});
  };
  go_on_at(head);
  put(body_, op::loop_merge, {after, back, 0});
  go_on_at(test);
  put(body_, op::branch_if, {condition().id, inside, after});
  put(body_, op::label, {inside});
  body();
  go_on_at(back);
  put(body_, op::branch, {head});
  put(body_, op::label, {after});
}

void Module::for_range(const Term& first, const Term& end, const Term& step,
                       const std::function<void(Value)>& body) {
  const Slot counter = variable(first.beside(end));
  repeat_while([&] { return counter.get() < end; },
               [&] {
                 const Value index = counter.get();
                 body(index);
                 counter.set(index + step);
               });
}

void Module::barrier() {
  constexpr int group_scope = 2, acquire_and_release_group_memory = 0x108,
                make_available_and_visible = 0x6000;
  const Id semantics =
      small(acquire_and_release_group_memory | (uses_matrices_ ? make_available_and_visible : 0));
  put(body_, op::barrier, {small(group_scope), small(group_scope), semantics});
}

bool Module::uses_f64() const { return capabilities_.contains(capability::float64); }

Spirv Module::finish() {
  constexpr Id magic = 0x07230203, version = 0x10500, addresses_of_64_bits = 5348, glsl_model = 1,
               vulkan_model = 3, compute = 5, group_size = 17, keep_subnormals = 4459, keep_nan = 4461,
               round_to_even = 4462;
  declare_parameters();
  const Id nothing = declare(op::void_type, {}), signature = declare(op::function_type, {nothing}),
           first = fresh();
  Spirv code = {magic, version, 0, next_id_, 0};
  for (const Id each : capabilities_) put(code, op::capability, {each});
  if (uses_matrices_) put(code, op::extension, text_words("SPV_KHR_cooperative_matrix"));
  if (capabilities_.contains(capability::bfloat16)) put(code, op::extension, text_words("SPV_KHR_bfloat16"));
  put(code, op::import_instructions, joined(std::vector{glsl_}, text_words("GLSL.std.450")));
  put(code, op::memory_model, {addresses_of_64_bits, uses_matrices_ ? vulkan_model : glsl_model});
  put(code, op::entry_point, joined(std::vector{compute, main_}, text_words("main"), interface_));
  put(code, op::execution_mode, {main_, group_size, static_cast<Id>(threads_), 1, 1});
  // Otherwise a driver may assume that there is no NaN, infinity or negative zero.
  put(code, op::execution_mode, {main_, keep_nan, 32});
  if (uses_f64()) put(code, op::execution_mode, {main_, keep_nan, 64});
  if (capabilities_.contains(capability::rounds_to_even)) {
    for (const Id mode : {keep_nan, keep_subnormals, round_to_even})
      put(code, op::execution_mode, {main_, mode, 16});
  }
  code = joined(std::move(code), decorations_, declarations_);
  put(code, op::function, {nothing, main_, 0, signature});
  put(code, op::label, {first});
  code = joined(std::move(code), variables_, start_, body_);
  put(code, op::end, {});
  put(code, op::function_end, {});
  return code;
}

}  // namespace plait::detail::vulkan
