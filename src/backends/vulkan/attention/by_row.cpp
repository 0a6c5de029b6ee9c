// For each run of keys, a thread first scores one of them. Then teams share out their values, a vector for
// each member, and each team keeps its own largest score and total.
#include <algorithm>
#include <cmath>

#include "backends/vulkan/attention/attention.hpp"

namespace plait::detail::vulkan {
namespace {

/// A team's or a part's share of the result is a row: its weighted values, its largest score and its total.
struct Share {
  Value sum, largest, total;
};

class RowAttention : AttentionSizes {
 public:
  RowAttention(const CallStep& step, const StepContext& context)
      : AttentionSizes(step), step_(step), context_(context) {
    constexpr int64_t groups_to_fill = 256, longest_part = 1 << 15;
    // Joining parts takes a second launch, which two runs do not pay for.
    const int64_t wanted =
        keys <= int64_t{2} * group_threads ? 1 : std::max<int64_t>(groups_to_fill / (batches * queries), 1);
    part_keys_ = std::min(round_up(ceil_div(keys, wanted), group_threads), longest_part);
    parts_ = ceil_div(keys, part_keys_);
    scratch_floats_ = parts_ == 1 ? 0 : batches * queries * parts_ * pitch_;
    largest_index = std::max(largest_index, scratch_floats_);
  }

  Launches launches() const {
    if (parts_ == 1) return {{attend()}};
    return {{attend(), join_parts()}, scratch_floats_ * bytes_in(f32)};
  }

 private:
  /// Of `count` shares. `read` takes a share's number and a column.
  Share mix(Shader& shader, const AttentionBatch& batch, Value column, Value count,
            const std::function<Value(Value, Value)>& read) const {
    constexpr int64_t at_once = 8;
    const Slot largest = shader.variable(shader.constant(-INFINITY, f32));
    const std::vector<Slot> sums = shader.zeros(2, f32);
    shader.for_range(0, count, at_once, [&](Value first) {
      std::vector<Share> shares;
      Value top = largest.get();
      for (int64_t i = 0; i < at_once; ++i) {
        const Value row = least(first + i, count - 1);
        shares.push_back({read(row, column),
                          pick(first + i < count, read(row, column.like(value_width)), -INFINITY),
                          read(row, column.like(value_width + 1))});
        top = greatest(shares.back().largest, top);
      }
      shares.push_back({sums[0].get(), largest.get(), sums[1].get()});
      Value sum = top.like(0.0), total = sum;
      for (const Share& share : shares) {
        const Value weight = batch.weight(share.largest, top);
        sum = multiply_add(weight, share.sum, sum);
        total = multiply_add(weight, share.total, total);
      }
      sums[0].set(sum);
      sums[1].set(total);
      largest.set(top);
    });
    return {sums[0].get(), largest.get(), sums[1].get()};
  }

  Value product(Shader& shader, const AttentionBatch& batch, Value query, Value key) const {
    const bool scales_query = step_.attributes.flag("scales_query") && dtype == f32;
    const Value q = batch.address(attend::q, query), k = batch.address(attend::k, key);
    Values sums(lanes_, shader.constant(0.0, f32));
    for (int64_t at = 0; at < key_width * bytes_in(dtype); at += vector_bytes) {
      const Values a = load_elements(q + at, dtype, lanes_), b = load_elements(k + at, dtype, lanes_);
      for (int64_t i = 0; i < lanes_; ++i)
        sums[i % 4] = multiply_add(scales_query ? a[i] * batch.scale() : a[i], b[i], sums[i % 4]);
    }
    const Value sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return scales_query ? sum : sum * batch.scale();
  }

  Launch attend() const {
    constexpr int64_t at_once = 8;
    const int64_t members = std::max(power_of_two_above(value_width / lanes_), at_once),
                  teams = group_threads / members;
    Shader shader(context_, largest_index);
    const Coordinates at =
        shader.unraveller(Shape{batches, queries, parts_})(shader.as_index(shader.group()));
    const AttentionBatch batch(shader, step_, at[0]);
    const Value thread = shader.thread(), team = thread / members,
                column = least((thread & (members - 1)) * lanes_, value_width - lanes_);
    const Value start = at[2] * shader.index(part_keys_),
                end = least(batch.end(at[1]), start + shader.index(part_keys_));
    const Slot scores = shader.array(f32, group_threads, true),
               shares = shader.array(f32, teams * pitch_, true);
    const Slot largest = shader.variable(shader.constant(-INFINITY, f32)),
               total = shader.variable(shader.constant(0.0, f32));
    const std::vector<Slot> sums = shader.zeros(lanes_, f32);

    shader.for_range(start, end, group_threads, [&](Value first) {
      const auto fetch = [&](Value turn) {
        std::vector<Values> rows;
        for (int64_t i = 0; i < at_once; ++i) {
          const Value key = least(first + shader.as_index((turn + i) * teams + team), end - 1);
          rows.push_back(shader.load_words(batch.address(attend::v, key, shader.as_index(column)), 4));
        }
        return rows;
      };
      const auto weigh = [&](Value turn, const std::vector<Values>& rows) {
        Values own;
        Value top = largest.get();
        for (int64_t i = 0; i < at_once; ++i)
          top = greatest(own.emplace_back(scores[(turn + i) * teams + team].get()), top);
        const Value shrink = batch.weight(largest.get(), top);
        largest.set(top);
        for (const Slot& sum : joined(sums, std::vector{total})) sum.set(sum.get() * shrink);
        for (int64_t i = 0; i < at_once; ++i) {
          const Value weight = batch.weight(own[i], top);
          total.set(total.get() + weight);
          // A row that stands in for one past the end may be infinite.
          shader.when(first + shader.as_index((turn + i) * teams + team) < end, [&] {
            const Values values = unpacked(rows[i], dtype);
            for (int64_t lane = 0; lane < lanes_; ++lane)
              sums[lane].set(multiply_add(weight, values[lane], sums[lane].get()));
          });
        }
      };
      const Value key = first + shader.as_index(thread);
      const std::vector<Values> early = fetch(thread.like(0.0));
      scores[thread].set(batch.scores({product(shader, batch, at[1], least(key, end - 1))},
                                      batch.mask(at[1], key, 1), at[1], key, end)[0]);
      shader.barrier();
      weigh(thread.like(0.0), early);
      if (members > at_once)
        shader.for_range(at_once, thread.like(members), at_once,
                         [&](Value turn) { weigh(turn, fetch(turn)); });
      shader.barrier();
    });

    shader.when((thread & (members - 1)) * lanes_ < value_width, [&] {
      for (int64_t lane = 0; lane < lanes_; ++lane)
        shares[team * pitch_ + column + lane].set(sums[lane].get());
    });
    shader.when(same(thread & (members - 1), 0), [&] {
      shares[team * pitch_ + value_width].set(largest.get());
      shares[team * pitch_ + value_width + 1].set(total.get());
    });
    shader.barrier();
    shader.when(thread < value_width, [&] {
      const Share all = mix(shader, batch, thread, thread.like(teams),
                            [&](Value row, Value place) { return shares[row * pitch_ + place].get(); });
      if (parts_ == 1) return batch.finish(at[1], shader.as_index(thread), {all.sum}, all.total);
      const Value origin = shader.word(Word::address(context_.scratch, f32)),
                  row = shader.as_index(shader.group()) * pitch_;
      shader.write(-1, origin, row + shader.as_index(thread), {all.sum}, f32);
      shader.when(thread < 2, [&] {
        shader.write(-1, origin, row + shader.as_index(thread + value_width),
                     {pick(same(thread, 0), all.largest, all.total)}, f32);
      });
    });
    return shader.launch(batches * queries * parts_, 8 * part_keys_ * (key_width + value_width));
  }

  Launch join_parts() const {
    Shader shader(context_, largest_index);
    const Shape shape = {batches, queries, value_width};
    return shader.launch_each(element_count(shape), 64 * parts_, [&](Value own) {
      const Coordinates at = shader.unraveller(shape)(own);
      const AttentionBatch batch(shader, step_, at[0]);
      const Value parts = shader.index(parts_), first = (at[0] * shader.index(queries) + at[1]) * parts;
      const Value origin = shader.word(Word::address(context_.scratch, f32));
      const Share all = mix(shader, batch, at[2], parts, [&](Value row, Value place) {
        return Shader::read(origin, (first + row) * pitch_ + place, f32);
      });
      batch.finish(at[1], at[2], {all.sum}, all.total);
    });
  }

  const CallStep& step_;
  const StepContext& context_;
  int64_t lanes_ = lanes_of(dtype), pitch_ = value_width + 2, part_keys_, parts_, scratch_floats_;
};

}  // namespace

Launches attention_by_row_launches(const CallStep& step, const StepContext& context) {
  return RowAttention(step, context).launches();
}

}  // namespace plait::detail::vulkan
