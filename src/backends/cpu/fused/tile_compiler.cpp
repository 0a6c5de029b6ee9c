// Turns a kernel's instructions into the loops and chains of a `TileProgram`.
#include "backends/cpu/fused/tile_program.hpp"

#include <optional>

#include "backends/cpu/fused/chain_codes.hpp"
#include "core/text.hpp"

namespace plait::detail::cpu {
namespace {

using Kind = Instruction::Kind;
using Code = ChainOp::Code;

/// Whether later passes would repeat just one subtraction, such as `x - mean`, which beats keeping its
/// result.
bool is_cheap_to_recompute(const Kernel& kernel) {
  if (kernel.reduced_rank == 0 || kernel.columns_are_contiguous) return false;
  std::vector<bool> is_seen(kernel.instructions.size());
  int subtractions = 0;
  for (const Phase& phase : split_into_phases(kernel, true)) {
    for (const int index : phase.element_instructions) {
      const Instruction& again = kernel.instructions[index];
      const bool is_plain_load =
          again.kind == Kind::load && kernel.accesses[again.access].strides.back() == 1;
      const bool is_cheap = again.dtype == f32 && (is_plain_load || again.op == ScalarOp::subtract);
      if (is_seen[index] && (!is_cheap || (!is_plain_load && ++subtractions > 1))) return false;
      is_seen[index] = true;
    }
  }
  return subtractions == 1;
}

/// `x * sigmoid(x)` is one instruction, where nothing else reads the copy of `x` that it is made with.
void join_swishes(std::vector<ChainOp>& chain) {
  for (std::size_t i = 0; i + 2 < chain.size(); ++i) {
    const int copy = chain[i].a.slot;
    const auto uses_copy = [&](const ChainOp& op) { return op.a.slot == copy || op.b.slot == copy; };
    if (chain[i].code != Code::store || !chain[i].a.is_local || chain[i + 1].code != Code::sigmoid ||
        chain[i + 2].code != Code::multiply || !uses_copy(chain[i + 2]) ||
        std::ranges::count_if(chain, uses_copy) != 2)
      continue;
    chain[i] = {Code::swish};
    chain.erase(chain.begin() + i + 1, chain.begin() + i + 3);
  }
}

}  // namespace

/// Whatever it reads of the kernel must be in `identity_of`.
class TileCompiler {
 public:
  TileCompiler(const Kernel& kernel, const Tiling& tiling, TileProgram& program)
      : kernel_(kernel),
        code_(kernel.instructions),
        tiling_(tiling),
        recomputes_(tiling.recomputes || is_cheap_to_recompute(kernel)),
        program_(program),
        held_(code_.size()),
        stored_(code_.size()),
        readers_(code_.size()) {}

  void compile() {
    program_.element_sizes_.resize(kernel_.accesses.size());
    for (int index = 0; const Instruction& instruction : code_) {
      if (instruction.access >= 0)
        program_.element_sizes_[instruction.access] = static_cast<int64_t>(size_of(instruction.dtype));
      for (const int operand : instruction.operands) {
        if (operand >= 0) readers_[operand].push_back(index);
      }
      ++index;
    }
    std::vector<int> accumulating;
    for (const Phase& phase : split_into_phases(kernel_, recomputes_)) {
      TileProgram::PhaseOps& ops = program_.phases_.emplace_back();
      begin_list(ops.rows, true);
      for (const int index : std::exchange(accumulating, {})) round_to_dtype(index);
      emit_list(phase.row_instructions);
      for (const int index : phase.element_instructions) {
        if (code_[index].kind != Kind::reduce) continue;
        const DType type = held_type(code_[index].dtype);
        held_[index] =
            copy(constant(reduction_identity(code_[index].op, code_[index].dtype), type), type, type);
        accumulating.push_back(index);
      }
      begin_list(ops.elements, false);
      emit_list(phase.element_instructions);
    }
    if (next_slot() > most_slots) fail("a fused kernel needs more than {} buffers", most_slots);
  }

 private:
  using Op = TileProgram::Op;

  /// Where a value is. One that is the same along the reduced axes is a row of values, which element work
  /// turns.
  struct Place : ChainOp::Operand {
    bool per_row = false;
  };

  int next_slot() const { return program_.product_slot() + 1 + static_cast<int>(program_.storage_.size()); }

  Place constant(const Scalar& value, DType type) {
    const Place place{{{next_slot()}}};
    program_.storage_.push_back({true, program_.constants_.size() * sizeof(std::uint64_t)});
    store_scalar(value, type, &program_.constants_.emplace_back());
    return place;
  }

  Place scratch(std::size_t bytes, int64_t row_stride, int64_t column_stride) {
    const Place place{{{next_slot(), row_stride, column_stride}}, per_row_};
    program_.storage_.push_back({false, program_.scratch_bytes_});
    program_.scratch_bytes_ += (bytes + 63) / 64 * 64;
    return place;
  }

  Place temporary(DType type) {
    const auto [rows, columns] = tiling_.shape;
    if (per_row_) return scratch((kernel_.columns_are_contiguous ? columns : rows) * size_of(type), 0, 1);
    program_.bytes_per_element_ += size_of(type);
    const int64_t stride = columns < 64 ? columns : round_up(columns, 16);  // Rows start on cache lines.
    return scratch(rows * stride * size_of(type), stride, 1);
  }

  Place memory(int access) const {
    const Strides& strides = kernel_.accesses[access].strides;
    const int64_t down = tiling_.row_axis < 0 ? 0 : strides[tiling_.row_axis];
    const int64_t across = strides[tiling_.column_axis];
    if (per_row_) return {{{access, 0, kernel_.columns_are_contiguous ? across : down}}, true};
    return {{{access, down, tiling_.shape.columns == 1 ? 1 : across}}};
  }

  ChainOp::Operand operand(const Place& place) const {
    if (!place.per_row || per_row_ || kernel_.columns_are_contiguous) return place;
    return {{place.slot, place.column_stride, 0}};
  }

  void add(Op op) {
    if (!per_row_) program_.cost_ += 1;
    ops_->push_back(std::move(op));
  }

  Op conversion(const TileOperand& from, DType from_type, const TileOperand& to, DType to_type) const {
    const auto crosses = [](const TileOperand& a, const TileOperand& b) {
      return a.column_stride == 1 && b.row_stride == 1 && b.column_stride > 1;
    };
    if (from_type == to_type && size_of(to_type) == 4 && tiling_.shape.rows >= 2 &&
        (crosses(from, to) || crosses(to, from))) {
      return {.loop = transposing_copy(tiling_.row_axis + 1 == tiling_.column_axis && to.column_stride == 1),
              .operands = {to, from}};
    }
    if (from_type == to_type && size_of(to_type) == 4 && from.column_stride == 0 && to.column_stride == 1) {
      return {.kind = Op::Kind::chain, .chain = {{Code::load, {from}}, {Code::store, {to}}}};
    }
    const TileLoop fast =
        from.column_stride == 1 && to.column_stride == 1 ? vector_conversion(from_type, to_type) : nullptr;
    return {.loop = fast != nullptr ? fast : conversion_loop(from_type, to_type), .operands = {to, from}};
  }

  Place copy(const Place& from, DType from_type, DType to_type) {
    // Scattered halves are collected as they are, and then widened in vectors.
    if (is_half(from_type) && to_type == f32 && std::abs(operand(from).column_stride) > 1)
      return copy(copy(from, from_type, from_type), from_type, to_type);
    Place to = temporary(to_type);
    const bool has_one_row = repeats_down(operand(from));
    if (has_one_row) to.row_stride = 0;
    add(conversion(operand(from), from_type, to, to_type));
    ops_->back().has_one_row = has_one_row;
    return to;
  }

  bool repeats_down(const TileOperand& values) const {
    return !per_row_ && values.row_stride == 0 && values.column_stride != 0;
  }

  /// Records a value that lies in its own type, and makes its held form if any arithmetic reads it.
  void set_stored(int index, const Place& place) {
    const DType type = code_[index].dtype;
    stored_[index] = place;
    held_[index] = place;
    const bool is_computed_with =
        std::ranges::any_of(readers_[index], [&](int reader) { return code_[reader].kind != Kind::store; });
    const bool is_scattered = size_of(type) == 4 && place.column_stride != 0 && place.column_stride != 1;
    if (!is_computed_with || (held_type(type) == type && !is_scattered)) return;
    if (per_row_ || place.column_stride != 0) return void(held_[index] = copy(place, type, held_type(type)));
    // What repeats along a row is widened once.
    held_[index] = scratch(tiling_.shape.rows * sizeof(float), 1, 0);
    ops_->push_back({.loop = conversion_loop(type, held_type(type)),
                     .operands = {held_[index], place},
                     .has_one_column = true});
  }

  static bool needs_rounding(const Instruction& instruction) {
    return compute_type(instruction.dtype) != instruction.dtype && instruction.op != ScalarOp::select &&
           instruction.op != ScalarOp::minimum && instruction.op != ScalarOp::maximum;
  }

  void round_to_dtype(int index) {
    const DType type = code_[index].dtype;
    stored_[index].reset();
    if (needs_rounding(code_[index])) set_stored(index, copy(held_[index], held_type(type), type));
  }

  void begin_list(std::vector<Op>& ops, bool per_row) {
    ops_ = &ops;
    per_row_ = per_row;
    is_written_.assign(code_.size(), false);
  }

  DType operand_type(const Instruction& instruction) const {
    return code_[instruction.operands[arity(instruction.op) - 1]].dtype;
  }

  /// Whether it is a leaf, or a cast of one that leaves the bits that are held as they are.
  bool is_leaf(int index) const {
    const Instruction& instruction = code_[index];
    if (instruction.operands[0] < 0) return true;
    if (instruction.kind != Kind::compute || instruction.op != ScalarOp::cast) return false;
    const DType from = operand_type(instruction);
    return size_of(from) < 4 && has_chained_cast(from, instruction.dtype) &&
           cast_ops(from, instruction.dtype).empty() && is_leaf(instruction.operands[0]);
  }

  bool is_chained(int index) const {
    const Instruction& instruction = code_[index];
    if (instruction.kind != Kind::compute || is_leaf(index)) return false;
    const DType from = operand_type(instruction);
    return instruction.op == ScalarOp::cast ? has_chained_cast(from, instruction.dtype)
                                            : chain_codes(instruction.op, from).has_value();
  }

  void emit_list(std::vector<int> list) {
    // Leaves go first, so that converting one does not cut a chain in two.
    std::ranges::stable_partition(list, [&](int index) { return is_leaf(index); });
    for (auto next = list.begin(); next != list.end();) {
      const auto first = std::exchange(
          next, std::find_if_not(next, list.end(), [&](int index) { return is_chained(index); }));
      first == next ? emit(*next++) : emit_chain({first, next}, list);
    }
  }

  void emit(int index) {
    const Instruction& instruction = code_[index];
    const DType type = held_type(instruction.dtype);
    const auto input = [&](int position) {
      return instruction.operands[position] < 0 ? ChainOp::Operand()
                                                : operand(held_[instruction.operands[position]]);
    };
    switch (instruction.kind) {
      case Kind::constant: held_[index] = constant(instruction.constant, type); return;
      case Kind::load:
        if (!per_row_) program_.cost_ += 0.2;
        return set_stored(index, memory(instruction.access));
      case Kind::product: held_[index] = {{{program_.product_slot(), tiling_.product_stride, 1}}}; return;
      case Kind::iota:
        held_[index] = temporary(i64);
        if (repeats_down(memory(instruction.access))) held_[index].row_stride = 0;
        return add({.kind = Op::Kind::iota,
                    .operands = {held_[index], memory(instruction.access)},
                    .has_one_row = repeats_down(memory(instruction.access))});
      case Kind::gather: {
        // If all that is left is to store it, it goes straight there.
        const Instruction& last = code_.back();
        const bool is_direct = kernel_.reduced_rank == 0 && index + 2 == std::ssize(code_) &&
                               last.kind == Kind::store && last.operands[0] == index && last.operands[1] < 0;
        if (is_direct) is_written_.back() = true;
        const Place gathered = is_direct ? memory(last.access) : temporary(instruction.dtype);
        add({.loop = gather_loop(instruction.dtype),
             .operands = {gathered,
                          memory(instruction.access),
                          input(0),
                          {0, kernel_.accesses[instruction.access].index_stride}}});
        return set_stored(index, gathered);
      }
      case Kind::reduce: return emit_reduction(index);
      case Kind::store: return emit_store(index);
      case Kind::compute: break;
    }

    if (is_leaf(index)) return void(held_[index] = held_[instruction.operands[0]]);
    const DType from = held_type(operand_type(instruction));
    // An index that serves a whole row is widened and checked once, and a gather then copies that row.
    const bool makes_index = instruction.op == ScalarOp::checked_index ||
                             (instruction.op == ScalarOp::cast && instruction.dtype == i64);
    if (makes_index && !per_row_ && input(0).column_stride == 0) {
      const Place indices = scratch(tiling_.shape.rows * sizeof(int64_t), 1, 0);
      ops_->push_back({.kind = instruction.check >= 0 ? Op::Kind::check : Op::Kind::loop,
                       .loop = conversion_loop(from, i64),
                       .operands = {indices, input(0)},
                       .check = instruction.check});
      ops_->back().has_one_column = true;
      return set_stored(index, indices);
    }
    if (instruction.op == ScalarOp::cast) {
      const Place& source = held_[instruction.operands[0]];
      return set_stored(index, from == instruction.dtype ? source : copy(source, from, instruction.dtype));
    }
    held_[index] = temporary(type);
    if (instruction.op == ScalarOp::checked_index) {
      return add({.kind = Op::Kind::check, .operands = {held_[index], input(0)}, .check = instruction.check});
    }
    const TileLoop fast =
        from == f32 && input(0).column_stride == 1 ? vector_trigonometry(instruction.op) : nullptr;
    add({.loop = fast != nullptr ? fast : scalar_loop(instruction.op, from),
         .operands = {held_[index], input(0), input(1), input(2)}});
    round_to_dtype(index);
  }

  void emit_reduction(int index) {
    const Instruction& instruction = code_[index];
    const DType type = held_type(instruction.dtype);
    const TileOperand total = operand(held_[index]);
    if (const std::optional<Place> sums = std::exchange(stored_[index], {}))
      return ops_->push_back({.loop = partial_sums_reduction(), .operands = {total, *sums}});
    const Place& source = held_[instruction.operands[0]];
    if (type != f32 && (size_of(type) != 4 || instruction.op != ScalarOp::add))
      return add({.loop = scalar_loop(instruction.op, type), .operands = {total, total, operand(source)}});
    const TileOperand values =
        operand(source).column_stride == 1 ? operand(source) : copy(source, type, type);
    const bool down = kernel_.columns_are_contiguous;
    program_.cost_ += 0.1;
    ops_->push_back({.loop = type == f32 ? vector_reduction(instruction.op, down) : integer_sum(down),
                     .operands = {total, values}});
  }

  void emit_store(int index) {
    const auto [value, offset, unused] = code_[index].operands;
    if (!per_row_) program_.cost_ += 0.2;
    if (is_written_[index]) return;
    const DType type = code_[index].dtype;
    const TileOperand to = memory(code_[index].access);
    std::optional<Place> narrow = stored_[value];
    if (!narrow && is_half(type) && std::abs(to.column_stride) > 1) narrow = copy(held_[value], f32, type);
    const DType from_type = narrow ? type : held_type(type);
    const TileOperand from = operand(narrow.value_or(held_[value]));
    if (offset < 0) return ops_->push_back(conversion(from, from_type, to, type));
    Op op{.kind = Op::Kind::displaced_loop,
          .loop = conversion_loop(from_type, type),
          .operands = {to, from, held_[offset]}};
    op.element_size = static_cast<int64_t>(size_of(type));
    ops_->push_back(std::move(op));
  }

  /// A store of this list that the chain can do itself, as it computes the value.
  std::optional<int> direct_store(int index, const std::vector<int>& list) const {
    for (const int reader : readers_[index]) {
      const Instruction& store = code_[reader];
      if (store.kind != Kind::store || size_of(store.dtype) != 4 || store.operands[1] >= 0 ||
          !contains(list, reader) || memory(store.access).column_stride != 1)
        continue;
      // What it overwrites may have been loaded, and must not be needed any more.
      const auto is_needed_later = [&](int load) {
        return code_[load].kind == Kind::load && code_[load].access == store.access &&
               readers_[load].back() > index;
      };
      if (std::ranges::none_of(list, is_needed_later)) return reader;
    }
    return std::nullopt;
  }

  /// The same for a narrow type, if that `reader` is such a store.
  std::optional<Code> narrow_store(int index, int reader, const std::vector<int>& list) const {
    const Instruction& store = code_[reader];
    if (store.kind != Kind::store || store.operands[1] >= 0 || !contains(list, reader) ||
        memory(store.access).column_stride != 1)
      return std::nullopt;
    // What it overwrites may yet be copied as it is.
    const auto loads_it = [&](int other) {
      return code_[other].kind == Kind::load && code_[other].access == store.access &&
             readers_[other].back() > index;
    };
    if (std::ranges::any_of(list, loads_it)) return std::nullopt;
    if (is_half(store.dtype)) return store.dtype == f16 ? Code::store_f16 : Code::store_bf16;
    return store.dtype == u8 || store.dtype == i8 ? std::optional(Code::store_bytes) : std::nullopt;
  }

  /// Whether a value of a long row can be kept where the kernel's result will go, which spares the cache a
  /// row.
  bool waits_in_result(int index) const {
    const Instruction& last = code_.back();
    const int final_value = last.operands[0];
    if (per_row_ || recomputes_ || tiling_.streams || tiling_.shape.columns < 256 ||
        last.kind != Kind::store || last.dtype != f32 || last.per_row || last.operands[1] >= 0 ||
        memory(last.access).column_stride != 1 || readers_[index].back() != final_value ||
        !is_chained(final_value))
      return false;
    // Nothing else may wait there, and the result may be overwriting what is loaded.
    return std::ranges::none_of(sequence(0, std::ssize(code_)), [&](int64_t other) {
      const bool is_in_result = held_[other].slot == last.access && other < index;
      return (code_[other].kind == Kind::load || is_in_result) && !readers_[other].empty() &&
             readers_[other].back() > index;
    });
  }

  bool is_streamed(int store) const {
    const auto reads_it = [&](const Instruction& other) {
      return other.kind == Kind::load && other.access == code_[store].access;
    };
    return tiling_.streams && readers_[code_[store].operands[0]].size() == 1 &&
           std::ranges::none_of(code_, reads_it);
  }

  /// The first chain asks for all that later tiles will load and store, so that memory is busy while it
  /// computes.
  std::vector<ChainOp> prefetches() const {
    std::vector<ChainOp> ops;
    for (int index = 0; index < std::ssize(code_); ++index) {
      const Instruction& instruction = code_[index];
      const bool is_cached =
          instruction.kind == Kind::load || (instruction.kind == Kind::store && !is_streamed(index));
      if (!is_cached || instruction.dtype != f32 || instruction.per_row) continue;
      const Place place = memory(instruction.access);
      const bool is_one_stream =
          place.column_stride == 1 &&
          (tiling_.row_axis < 0 || place.row_stride == kernel_.shape[tiling_.column_axis]);
      if (is_one_stream &&
          std::ranges::none_of(ops, [&](const ChainOp& op) { return op.a.slot == place.slot; })) {
        ops.push_back({Code::prefetch, place, {{.row_stride = tiling_.prefetch_distance}}});
      }
    }
    return ops;
  }

  static bool is_square(const Instruction& instruction) {
    return instruction.op == ScalarOp::multiply && is_floating(instruction.dtype) &&
           instruction.operands[0] == instruction.operands[1];
  }

  /// Sums the accumulator for each of `readers` that is a sum along the rows, and gives the others.
  std::vector<int> sum_in_chain(std::vector<int> readers, const std::vector<int>& list, Op& op) {
    if (per_row_ || kernel_.columns_are_contiguous || kernel_.shape[tiling_.column_axis] <= most_partial_sums)
      return readers;
    std::erase_if(readers, [&](int reader) {
      const Instruction& sum = code_[reader];
      if (sum.kind != Kind::reduce || sum.op != ScalarOp::add || !is_floating(sum.dtype) ||
          !contains(list, reader))
        return false;
      stored_[reader] = scratch(tiling_.shape.rows * most_partial_sums * sizeof(float), most_partial_sums, 0);
      op.chain.push_back({Code::sum, *stored_[reader]});
      return true;
    });
    return readers;
  }

  /// The operand of `instruction` that can come from the accumulator, which holds `value`; or -1.
  int accumulator_position(const Instruction& instruction, int value) const {
    if (is_square(instruction)) return instruction.operands[0] == value ? 0 : -1;
    if (value < 0 || std::ranges::count(instruction.operands, value) != 1) return -1;
    const auto position =
        static_cast<int>(std::ranges::find(instruction.operands, value) - instruction.operands.begin());
    return position == 0 || codes_of(instruction).last ? position : -1;
  }

  ChainCodes codes_of(const Instruction& instruction) const {
    return chain_codes(instruction.op, operand_type(instruction)).value_or(ChainCodes());
  }

  void append(const FixedOps& fixed, Op& op) {
    const auto place = [&](const std::optional<Scalar>& number) {
      return number ? ChainOp::Operand(constant(*number, std::holds_alternative<double>(*number) ? f32 : i32))
                    : ChainOp::Operand();
    };
    for (const FixedOp& step : fixed) op.chain.push_back({step.code, place(step.a), place(step.b)});
    if (!per_row_) program_.cost_ += 0.1 * static_cast<double>(fixed.size());
  }

  /// Whether it is softmax's `exp(x - max(x))`.
  bool is_exponent_of_shifted(const Instruction& instruction) const {
    const Instruction& difference = code_[instruction.operands[0]];
    if (instruction.op != ScalarOp::exp || difference.kind != Kind::compute ||
        difference.op != ScalarOp::subtract)
      return false;
    const Instruction& largest = code_[difference.operands[1]];
    return largest.kind == Kind::reduce && largest.op == ScalarOp::maximum &&
           largest.operands[0] == difference.operands[0];
  }

  /// Computes an instruction on the accumulator, which holds its operand at `position`.
  void compute_in_chain(int index, int position, Op& op) {
    const Instruction& instruction = code_[index];
    // A store rounds by itself.
    const bool is_only_stored =
        std::ranges::all_of(readers_[index], [&](int reader) { return code_[reader].kind == Kind::store; });
    if (instruction.op == ScalarOp::cast) {
      const DType from = operand_type(instruction), to = instruction.dtype;
      const bool is_only_rounding = to != boolean && is_floating(to) == (held_type(from) == f32);
      return is_only_stored && is_only_rounding ? void() : append(cast_ops(from, to), op);
    }
    const ChainCodes codes = codes_of(instruction);
    ChainOp step{position == arity(instruction.op) - 1 ? codes.last.value_or(codes.first) : codes.first};
    for (int other = 0, taken = 0; other < arity(instruction.op); ++other) {
      if (other != position) (taken++ == 0 ? step.a : step.b) = operand(held_[instruction.operands[other]]);
    }
    if (is_exponent_of_shifted(instruction)) step.code = Code::exp_of_negative;
    op.chain.push_back(is_square(instruction) ? ChainOp{Code::square} : step);
    if (!per_row_) program_.cost_ += codes.cycles;
    if (codes.is_inverted) append({{Code::subtract_swapped, 1.0}}, op);
    if (needs_rounding(instruction) && !is_only_stored) append(rounding_ops(instruction.dtype), op);
  }

  void emit_chain(std::span<const int> members, const std::vector<int>& list) {
    Op op{.kind = Op::Kind::chain};
    if (!per_row_ && tiling_.prefetch_distance != 0 && !std::exchange(has_prefetched_, true))
      op.chain = prefetches();
    int accumulated = -1;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const int index = members[i];
      const Instruction& instruction = code_[index];
      const int position = std::max(accumulator_position(instruction, accumulated), 0);
      if (instruction.operands[position] != accumulated)
        op.chain.push_back({Code::load, operand(held_[instruction.operands[0]])});
      compute_in_chain(index, position, op);
      accumulated = index;
      stored_[index].reset();

      const int next = i + 1 < members.size() ? members[i + 1] : -1;
      std::vector<int> readers = sum_in_chain(readers_[index], list, op);
      if (recomputes_ && !per_row_)
        std::erase_if(readers, [&](int reader) { return !contains(list, reader); });
      const auto takes_accumulator = [&](int reader) {
        return reader == next && accumulator_position(code_[next], index) >= 0;
      };
      if (std::ranges::all_of(readers, takes_accumulator)) continue;
      const auto store_for = [&](int reader) { return narrow_store(index, reader, list); };
      if (std::ranges::all_of(readers_[index], [&](int reader) { return store_for(reader).has_value(); })) {
        for (const int reader : readers_[index]) {
          held_[index] = memory(code_[reader].access);
          op.chain.push_back({*store_for(reader), held_[index]});
          is_written_[reader] = true;
        }
        continue;
      }
      Code store_code = Code::store;
      if (const std::optional<int> store = direct_store(index, list)) {
        if (!per_row_ && is_streamed(*store)) store_code = Code::stream;
        held_[index] = memory(code_[*store].access);
        is_written_[*store] = true;
      } else if (std::ranges::all_of(readers, [&](int reader) { return contains(members, reader); })) {
        held_[index] = scratch(chain_local_bytes, 0, 0);
        held_[index].is_local = true;
      } else {
        held_[index] = waits_in_result(index) ? memory(code_.back().access) : temporary(f32);
      }
      op.chain.push_back({store_code, held_[index]});
    }
    join_swishes(op.chain);
    ops_->push_back(std::move(op));
  }

  const Kernel& kernel_;
  const std::vector<Instruction>& code_;
  const Tiling& tiling_;
  bool recomputes_;
  TileProgram& program_;
  /// By instruction: its value in the held type, and in its own type where that is at hand.
  std::vector<Place> held_;
  std::vector<std::optional<Place>> stored_;
  std::vector<std::vector<int>> readers_;

  bool has_prefetched_ = false;

  // The list being emitted.
  std::vector<Op>* ops_ = nullptr;
  bool per_row_ = false;
  std::vector<bool> is_written_;
};

TileProgram::TileProgram(const Kernel& kernel, const Tiling& tiling) {
  TileCompiler(kernel, tiling, *this).compile();
  for (PhaseOps& phase : phases_) {
    for (std::vector<Op>* ops : {&phase.rows, &phase.elements}) {
      for (Op& op : *ops) op.run_chain = chain_runner(op.chain);
    }
  }
}

}  // namespace plait::detail::cpu
