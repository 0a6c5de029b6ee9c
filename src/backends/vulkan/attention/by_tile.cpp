// Nothing says which thread holds which element of a cooperative matrix. So both products end in shared
// memory, where a few threads share each query: they turn its scores into weights, and keep its weighted
// values.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/vulkan/attention/attention.hpp"
#include "backends/vulkan/spirv/matrices.hpp"

namespace plait::detail::vulkan {
namespace {

constexpr int64_t tile_queries = 32, tile_keys = 64, members = 4, threads = members * tile_queries,
                  own_keys = tile_keys / members;

/// Lines in shared memory, in vectors. The padding keeps them out of each other's banks.
struct Panel {
  int64_t first, lines, vectors;

  int64_t pitch() const { return vectors + 1; }
  int64_t end() const { return first + lines * pitch(); }
  Value at(Value line, const Term& vector) const { return line * pitch() + vector + first; }
};

/// The values take the place of the keys, and the weighted values that of the scores.
struct Panels {
  Panels(int64_t key_width, int64_t value_width)
      : queries{0, tile_queries, round_up(key_width, 16) / half_lanes},
        keys{queries.end(), tile_keys, queries.vectors},
        values{keys.first, tile_keys, round_up(value_width / half_lanes, members)},
        weights{std::max(keys.end(), values.end()), tile_queries, tile_keys / half_lanes},
        sums{weights.end(), tile_queries, std::max(tile_keys / 4, 2 * values.vectors)} {}

  Panel queries, keys, values, weights, sums;
};

class TileAttention : AttentionSizes {
 public:
  TileAttention(const CallStep& step, const StepContext& context)
      : AttentionSizes(step),
        step_(step),
        shader_(context, largest_index, threads / context.abilities.subgroup_threads) {}

  Launch launch() {
    const Value top = tile_[1] * tile_queries, count = shader_.index(queries);
    const Value query = least(top + shader_.as_index(line_), count - 1), end = batch_.end(query);
    const Value last_end = tile_end(end, least(top + (tile_queries - 1), count - 1));
    deliver(panels_.queries, fetch(attend::q, panels_.queries, key_width, top, count));
    shader_.for_range(0, last_end, tile_keys, [&](Value first) {
      const auto key_words = fetch(attend::k, panels_.keys, key_width, first, last_end),
                 value_words = fetch(attend::v, panels_.values, value_width, first, last_end);
      std::vector<Values> masks;
      for (int64_t i = 0; i < own_keys; i += half_lanes)
        masks.push_back(batch_.mask(query, own_key(first, i), half_lanes));
      deliver(panels_.keys, key_words);
      shader_.barrier();
      multiply(panels_.queries, panels_.keys, true);
      deliver(panels_.values, value_words);
      const Value shrink = weigh(query, first, end, masks);
      multiply(panels_.weights, panels_.values, false);
      for (int64_t i = 0; i < std::ssize(sums_); i += 4) {
        const Value at =
            panels_.sums.at(line_, 2 * member_ + (i / half_lanes * 2 * members + i % half_lanes / 4));
        for (int64_t j = i; const Value term : unpacked(memory_.get(at), f32)) {
          const Slot& sum = sums_[j++];
          sum.set(multiply_add(sum.get(), shrink, term));
        }
      }
    });
    const Values totals = of_members(total_.get());
    const Value total = std::accumulate(totals.begin() + 1, totals.end(), totals[0]);
    for (int64_t i = 0; i < std::ssize(sums_); i += half_lanes) {
      const Value column = member_ * half_lanes + i * members;
      const Values sums = values_of(std::span(sums_).subspan(i, half_lanes));
      shader_.when(same(query, top + shader_.as_index(line_)) & (column < value_width),
                   [&] { batch_.finish(query, shader_.as_index(column), sums, total); });
    }
    return shader_.launch(element_count(tiles_), tile_queries * keys * ((key_width + value_width) / 4 + 32));
  }

 private:
  /// The last of the queries' ends.
  Value tile_end(Value own, Value last_query) {
    if (step_.inputs[attend::key_ends].buffer < 0) return batch_.end(last_query);
    exchange_[shader_.thread()].set(own.to(u32));
    shader_.barrier();
    for (int64_t i = 0; i < threads; i += members) own = greatest(shader_.as_index(exchange_[i].get()), own);
    shader_.barrier();
    return own;
  }

  Values of_members(Value own) {
    exchange_[shader_.thread()].set(own.as(u32));
    shader_.barrier();
    Values all;
    for (int64_t i = 0; i < members; ++i) all.push_back(exchange_[line_ * members + i].get().as(f32));
    return all;
  }

  /// This thread's vectors of a panel, with zeros from row `end` on and past `width`.
  std::vector<Values> fetch(attend::Input input, const Panel& panel, int64_t width, Value first, Value end) {
    std::vector<Values> vectors;
    for (int64_t i = 0; i < panel.lines * panel.vectors; i += threads) {
      const auto [line, vector] = place(panel, i);
      const Value row = first + shader_.as_index(line), column = shader_.as_index(vector * half_lanes);
      Values& words = vectors.emplace_back(shader_.load_words(
          batch_.address(input, least(row, end - 1), least(column, width - half_lanes)), 4));
      // Scores past the end are dropped anyway, but a weight of 0 does not cancel every value.
      if (input != attend::v && width == panel.vectors * half_lanes) continue;
      for (Value& word : words) word = pick((row < end) & (column < width), word, 0);
    }
    return vectors;
  }
  void deliver(const Panel& panel, const std::vector<Values>& vectors) {
    for (int64_t i = 0; const Values& words : vectors) {
      const std::pair<Value, Value> at = place(panel, threads * i++);
      shader_.when(at.first < panel.lines, [&] { memory_.set(panel.at(at.first, at.second), words); });
    }
  }
  std::pair<Value, Value> place(const Panel& panel, int64_t start) const {
    const Value position = shader_.thread() + start, line = position / panel.vectors;
    return {line, position - line * panel.vectors};
  }

  /// Into the panel of sums. A subgroup takes a strip of columns.
  void multiply(const Panel& left, const Panel& right, bool lines_are_columns) {
    const Abilities::Matrix shape = shader_.abilities().matrix;
    const int64_t columns = lines_are_columns ? right.lines : right.vectors * half_lanes;
    shader_.for_range(
        matrices_.subgroup() * shape.columns, columns,
        threads / shader_.abilities().subgroup_threads * shape.columns, [&](Value column) {
          std::vector<Matrices::Sum> sums;
          for (int64_t row = 0; row < tile_queries; row += shape.rows) sums.push_back(matrices_.zero());
          for (int64_t k = 0; k < left.vectors * half_lanes; k += shape.depth) {
            const Value start = lines_are_columns ? right.at(column, k / half_lanes)
                                                  : right.at(column.like(k), column / half_lanes);
            const Matrices::Factor strip = matrices_.right(start, right.pitch(), lines_are_columns);
            for (int64_t i = 0; const Matrices::Sum sum : sums)
              matrices_.add_product(
                  sum, matrices_.left(left.at(column.like(shape.rows * i++), k / half_lanes), left.pitch()),
                  strip);
          }
          for (int64_t i = 0; const Matrices::Sum sum : sums)
            matrices_.store(sum, panels_.sums.at(column.like(shape.rows * i++), column >> 2),
                            panels_.sums.pitch());
        });
    shader_.barrier();
  }

  /// The members take turns at runs of eight.
  Value own_key(Value first, int64_t i) {
    return first + shader_.as_index(member_ * half_lanes + i * members);
  }

  /// Turns this thread's products into weights, and gives what the earlier sums shrink by.
  Value weigh(Value query, Value first_key, Value end, const std::vector<Values>& masks) {
    Values scores;
    Value top = largest_.get();
    for (int64_t i = 0; i < own_keys; i += half_lanes) {
      const Value at = panels_.sums.at(line_, 2 * member_ + i * members / 4);
      Values products = unpacked(joined(memory_.get(at), memory_.get(at + 1)), f32);
      for (Value& product : products) product = product * batch_.scale();
      scores =
          joined(scores, batch_.scores(products, masks[i / half_lanes], query, own_key(first_key, i), end));
    }
    for (const Value score : scores) top = larger_number(score, top);
    for (const Value other : of_members(top)) top = larger_number(other, top);
    const Value shrink = batch_.weight(largest_.get(), top);
    Value total = total_.get() * shrink;
    for (int64_t i = 0; i < own_keys; i += half_lanes) {
      Values weights;
      for (int64_t lane = 0; lane < half_lanes; ++lane) {
        const Value weight = batch_.weight(scores[i + lane], top);
        total = total + weight;
        weights.push_back(dtype == f16 ? weight : rounded(weight, dtype));
      }
      memory_.set(panels_.weights.at(line_, member_ + i * members / half_lanes), packed(weights, dtype));
    }
    largest_.set(top);
    total_.set(total);
    shader_.barrier();
    return shrink;
  }

  const CallStep& step_;
  Shader shader_;
  Panels panels_{key_width, value_width};
  SharedVectors memory_ = shader_.vectors(panels_.sums.end());
  Slot exchange_ = shader_.array(u32, threads, true);
  Matrices matrices_{shader_, dtype, memory_};
  Shape tiles_ = {batches, ceil_div(queries, tile_queries)};
  Coordinates tile_ = shader_.unraveller(tiles_)(shader_.as_index(shader_.group()));
  AttentionBatch batch_{shader_, step_, tile_[0]};
  Value line_ = shader_.thread() / members, member_ = shader_.thread() & (members - 1);
  Slot largest_ = shader_.variable(shader_.constant(-INFINITY, f32)),
       total_ = shader_.variable(shader_.constant(0.0, f32));
  /// Of every fourth vector of the query's result.
  std::vector<Slot> sums_ = shader_.zeros(panels_.values.vectors / members * half_lanes, f32);
};

}  // namespace

bool fits_attention_tiles(DType dtype, int64_t key_width, int64_t value_width, const Abilities& abilities) {
  return abilities.has_matrices(dtype) &&
         Panels(key_width, value_width).sums.end() * vector_bytes + 4 * threads <= abilities.shared_bytes;
}

Launch attention_by_tile_launch(const CallStep& step, const StepContext& context) {
  return TileAttention(step, context).launch();
}

}  // namespace plait::detail::vulkan
