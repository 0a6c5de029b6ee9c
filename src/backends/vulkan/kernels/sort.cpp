// Top-k by sorting keys and positions with a bitonic network whose comparisons all run one way, so that a row
// needs no padding. Whatever stays within a block happens in shared memory. For a small `k`, only the best of
// each block go on to the next round. A search works out its distances as the first round reads them.
#include <utility>

#include "backends/vulkan/kernels/steps.hpp"

namespace plait::detail::vulkan {
namespace {

constexpr int64_t group_records = 4 * group_threads;

/// An unsigned number in the order of `x`, with NaN last and both zeros equal.
Value key_of(Value x) {
  const std::uint64_t sign = std::uint64_t{1} << (x.bits() - 1);
  const Value bits = x.as(unsigned_type(x.type));
  if (!is_floating(x.type)) return is_signed_integer(x.type) ? bits ^ sign : bits;
  const Value size = bits & (sign - 1);
  return pick(is_nan(x), -1, pick(bits > sign, sign - size, sign + size));
}

struct Record {
  Value key, position;
};

/// The places that a stage's pair compares. They are `apart`, or mirror each other if that is the sorted
/// `run`.
std::pair<Value, Value> partners(Value pair, Value apart, Value run) {
  const Value low = pair + (pair & -apart);
  return {low, low ^ pick(same(apart, run), 2 * apart - 1, apart)};
}

void put_in_order(Shader& shader, Value i, Value j, const std::function<Record(Value)>& get,
                  const std::function<void(Value, Record)>& set) {
  const Record a = get(i), b = get(j);
  shader.when((b.key < a.key) | (same(a.key, b.key) & (b.position < a.position)), [&] {
    set(i, b);
    set(j, a);
  });
}

class RowSort {
 public:
  RowSort(const CallStep& step, const StepContext& context) : step_(step), context_(context) {}

  Launches launches() {
    List list = {length_};
    while (list.length > group_records) {
      const int64_t kept = 4 * k_ <= group_records ? k_ : group_records;
      const List next =
          new_list(list.length / group_records * kept + std::min(kept, list.length % group_records));
      sort_blocks(list, next, kept, 1);
      list = next;
      if (kept < group_records) continue;
      for (int64_t run = group_records; run < list.length; run *= 2) {
        for (int64_t apart = run; apart >= group_records; apart /= 2) exchange(list, apart, run);
        sort_blocks(list, 2 * run < list.length ? list : List{k_}, group_records, run);
      }
      return std::move(launches_);
    }
    sort_blocks(list, {k_}, k_, 1);
    return std::move(launches_);
  }

 private:
  /// `length` records for each row. Those that are not in scratch are the step's operand or its results.
  struct List {
    int64_t length, keys = -1, positions = -1;
  };

  List new_list(int64_t length) {
    const auto take = [&](DType type) {
      return std::exchange(launches_.scratch_bytes,
                           launches_.scratch_bytes + round_up(rows_ * length * bytes_in(type), 8));
    };
    return {length, take(key_type_), take(position_type_)};
  }

  Value element(Shader& shader, Value row, Value column, DType dtype) const {
    return is_search_ ? hamming_distance(shader, step_, row, column)
                      : Shader::read(shader.start_of(x_), row * shader.index(length_) + column, dtype);
  }

  Record read(Shader& shader, const List& list, Value row, Value column) const {
    const Value at = row * shader.index(list.length) + column;
    if (list.keys >= 0)
      return {Shader::read(shader.word({list.keys, context_.scratch}), at, key_type_),
              Shader::read(shader.word({list.positions, context_.scratch}), at, position_type_)};
    const Value key = key_of(element(shader, row, column, dtype_));
    return {step_.attributes.flag("largest") ? key ^ -1 : key, column.to(position_type_)};
  }

  void write(Shader& shader, const List& list, Value row, Value column, Record record) const {
    const Value at = row * shader.index(list.length) + column;
    if (list.keys >= 0) {
      shader.write(-1, shader.word({list.keys, context_.scratch}), at, {record.key}, key_type_);
      shader.write(-1, shader.word({list.positions, context_.scratch}), at, {record.position},
                   position_type_);
      return;
    }
    const BufferView &values = step_.outputs[0], &indices = step_.outputs[1];
    const DType kept = is_search_ ? dtype_ : unsigned_type(dtype_);
    if (values.buffer >= 0)
      shader.write(values.buffer, shader.start_of(values), at,
                   {element(shader, row, shader.as_index(record.position), kept)}, kept);
    if (indices.buffer >= 0)
      shader.write(indices.buffer, shader.start_of(indices), at, {record.position.to(i64)}, i64);
  }

  /// Takes the network's stages within blocks, from those for `first_run` on, and passes on `kept` records of
  /// each.
  void sort_blocks(const List& from, const List& to, int64_t kept, int64_t first_run) {
    const int64_t block = std::min(power_of_two_above(from.length), group_records);
    const Shape shape = {rows_, ceil_div(from.length, block), block};
    Shader shader(context_, largest_);
    const Slot keys = shader.array(key_type_, group_records, true),
               positions = shader.array(position_type_, group_records, true);
    const auto get = [&](Value i) { return Record{keys[i].get(), positions[i].get()}; };
    const auto set = [&](Value i, Record record) {
      keys[i].set(record.key);
      positions[i].set(record.position);
    };
    const auto for_each_place = [&](const std::function<void(Value, const Coordinates&, Value)>& visit) {
      shader.for_range(shader.thread(), group_records, group_threads, [&](Value i) {
        const Coordinates at =
            shader.unraveller(shape)(shader.as_index(shader.group()) * group_records + shader.as_index(i));
        const Value has_row = at[0] < shader.index(rows_);
        visit(i, at, has_row & (at[1] * group_records + at[2] < shader.index(from.length)));
      });
    };
    for_each_place([&](Value i, const Coordinates& at, Value is_real) {
      set(i, {shader.constant(int64_t{-1}, key_type_), shader.constant(int64_t{-1}, position_type_)});
      shader.when(is_real, [&] { set(i, read(shader, from, at[0], at[1] * group_records + at[2])); });
    });
    shader.barrier();

    const Value first = shader.word({std::min(first_run, block)}, i32),
                last = shader.word({first_run > 1 ? block : block / 2}, i32);
    const Slot run = shader.variable(first), apart = shader.variable(least(first, group_records / 2));
    shader.repeat_while([&] { return run.get() <= last; },
                        [&] {
                          for (int64_t pair = 0; pair < group_records / 2; pair += group_threads) {
                            const auto [i, j] = partners(shader.thread() + pair, apart.get(), run.get());
                            put_in_order(shader, i, j, get, set);
                          }
                          shader.barrier();
                          const Value is_merged = same(apart.get(), 1);
                          run.set(pick(is_merged, 2 * run.get(), run.get()));
                          apart.set(pick(is_merged, run.get(), apart.get() >> 1));
                        });

    for_each_place([&](Value i, const Coordinates& at, Value is_real) {
      const Value count = shader.index(kept), column = at[1] * count + at[2];
      shader.when(is_real & (at[2] < count) & (column < shader.index(to.length)),
                  [&] { write(shader, to, at[0], column, get(i)); });
    });
    launches_.all.push_back(
        shader.launch(ceil_div(element_count(shape), group_records), 512 * group_records));
  }

  /// One stage whose pairs span blocks.
  void exchange(const List& list, int64_t apart, int64_t run) {
    Shader shader(context_, largest_);
    const Shape pairs = {rows_, power_of_two_above(list.length) / 2};
    launches_.all.push_back(shader.launch_each(element_count(pairs), 64, [&](Value own) {
      const Coordinates at = shader.unraveller(pairs)(own);
      const std::pair<Value, Value> places = partners(at[1], shader.index(apart), shader.index(run));
      shader.when(places.second < shader.index(list.length), [&] {
        put_in_order(
            shader, places.first, places.second, [&](Value i) { return read(shader, list, at[0], i); },
            [&](Value i, Record record) { write(shader, list, at[0], i, record); });
      });
    }));
  }

  const CallStep& step_;
  const StepContext& context_;
  const BufferView& x_ = step_.inputs[0];
  bool is_search_ = step_.op->id == Op::hamming_top_k;
  int64_t rows_ = x_.window.shape[0] * (is_search_ ? x_.window.shape[1] : 1),
          length_ = step_.inputs.back().window.shape[1], k_ = step_.attributes.integer("k");
  int64_t largest_ = is_search_ ? largest_hamming_index(step_) : 2 * rows_ * length_;
  DType dtype_ = is_search_ ? step_.attributes.dtype("dtype") : x_.dtype,
        key_type_ = unsigned_type(held_as(dtype_)),
        position_type_ = length_ <= largest_narrow_index ? u32 : u64;
  Launches launches_;
};

}  // namespace

Launches top_k_rows_launches(const CallStep& step, const StepContext& context) {
  return RowSort(step, context).launches();
}

}  // namespace plait::detail::vulkan
