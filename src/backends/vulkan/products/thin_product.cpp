// A few rows times large weights, where reading the weights is what takes the time. A team of threads shares
// the depth of some columns, a vector of each at a time. The columns are taken in an order of their own, as
// slots, in which partners are neighbours.
#include <algorithm>

#include "backends/gpu/neighbours.hpp"
#include "backends/vulkan/kernels/instructions.hpp"
#include "backends/vulkan/kernels/steps.hpp"
#include "backends/vulkan/products/factors.hpp"
#include "backends/vulkan/products/products.hpp"

namespace plait::detail::vulkan {
namespace {

int64_t largest_thin_index(const ContractionStep& step) {
  int64_t largest = largest_contraction_index(step);
  ContractionStep::for_each_kernel(
      step, [&](const Kernel& kernel) { largest = std::max(largest, largest_index(kernel)); });
  return largest;
}

class ThinProduct {
 public:
  ThinProduct(const ContractionStep& step, const StepContext& context)
      : step_(step), context_(context), shader_(context, largest_thin_index(step)) {
    if (step.packing) levels_.emplace(shader_, step);
    run_ = levels_ ? levels_->run() : lanes_of(dtype_);
    // Larger teams make more groups, but each member then has less to do between two barriers.
    constexpr int64_t groups_to_fill = 256, longest_loop = 64;
    const int64_t vectors = ceil_div(step.depth(), run_),
                  widest = std::min<int64_t>(group_threads, power_of_two_above(vectors));
    while (team_ < widest && (team_ < 16 || groups() < groups_to_fill || vectors > longest_loop * team_))
      team_ *= 2;
  }

  Launch launch() {
    const Value first = shader_.as_index(shader_.group()) * group_columns();
    multiply(first + shader_.as_index(shader_.thread() / team_) * columns_);
    finish(first, add_up_teams());
    return shader_.launch(groups(), group_columns() * step_.depth() * (rows_ + 8));
  }

 private:
  int64_t group_columns() const { return group_threads / team_ * columns_; }
  int64_t groups() const { return ceil_div(step_.columns(), group_columns()); }

  Value column_of(Value slot) {
    if (step_.pair_distance == 0) return slot;
    const Coordinates at = shader_.unraveller(Shape{1, step_.pair_distance})(slot >> 1);
    return (2 * at[0] + (slot & 1)) * shader_.index(step_.pair_distance) + at[1];
  }

  Values starts_of(const ContractionStep::Factor& factor, Values lines) {
    const Value origin = shader_.word(Word::address(factor.buffer, dtype_, factor.offset));
    const auto locate = shader_.locator(factor.free);
    for (Value& line : lines) line = Shader::address(origin, locate(line), dtype_);
    return lines;
  }

  /// The padding keeps a team's members out of each other's banks.
  static Value made_vector(Value k) { return (k.to(i32) >> 2) + (k.to(i32) >> 5); }

  void make_row() {
    made_row_ = shader_.vectors(step_.depth() / 4 + step_.depth() / 32 + 1);
    const Value start = shader_.word(Word::address(step_.a.buffer, dtype_));
    const auto divert = [&](int buffer, Value address, const Values& values,
                            const std::function<void()>& store) {
      if (buffer != step_.a.buffer) return shader_.when(same(shader_.group(), 0), store);
      const Value first = ((address - start) >> 1).to(i32);
      for (int64_t i = 0; i < std::ssize(values); i += values.size() < 4 ? 1 : 4) {
        values.size() < 4
            ? made_row_->word(4 * made_vector(first + i) + ((first + i) & 3)).set(values[i].as(u32))
            : made_row_->set(made_vector(first + i), packed(part(values, i, i + 4), f32));
      }
    };
    shader_.diverting_writes(divert, [&] { write_in_each_group(shader_, step_.prologue[0], context_); });
    shader_.barrier();
  }

  std::vector<Values> inputs(const Values& rows, Value k, int64_t count) const {
    if (made_row_)
      return {unpacked(joined(made_row_->get(made_vector(k)), made_row_->get(made_vector(k) + 1)), f32)};
    std::vector<Values> x;
    for (const Value row : rows) x.push_back(load_elements(Shader::address(row, k, dtype_), dtype_, count));
    return x;
  }

  // Rows and columns past the last repeat it. The first weights are on their way while the prologue runs.
  void multiply(Value first_slot) {
    Values rows, columns;
    const Value last_row = shader_.index(step_.rows() - 1), last_slot = shader_.index(step_.columns() - 1);
    for (int64_t i = 0; i < rows_; ++i) rows.push_back(least(i, last_row));
    for (int64_t i = 0; i < columns_; ++i) columns.push_back(column_of(least(first_slot + i, last_slot)));
    if (step_.prologue.empty()) rows = starts_of(step_.a, rows);
    if (!levels_) columns = starts_of(step_.b, columns);

    const Value depth = shader_.index(step_.depth()),
                first = shader_.as_index(shader_.thread() & (team_ - 1)) * run_;
    const std::vector<Slot> fetched = shader_.zeros(4 * columns_, u32);
    const auto fetch = [&](Value k) {
      shader_.when(k < depth, [&] {
        for (auto slot = fetched.begin(); const Value column : columns) {
          for (const Value word : shader_.load_words(
                   levels_ ? levels_->address(column, k) : Shader::address(column, k, dtype_), 4))
            slot++->set(word);
        }
      });
    };
    fetch(first);
    if (!step_.prologue.empty()) make_row();
    shader_.for_range(first, depth, team_ * run_, [&](Value k) {
      std::vector<Values> words(columns_);
      for (std::size_t i = 0; i < fetched.size(); ++i) words[i / 4].push_back(fetched[i].get());
      if (levels_) {
        accumulate_levels(rows, columns, words, k, depth);
      } else {
        const std::vector<Values> x = inputs(rows, k, run_);
        for (int64_t column = 0; column < columns_; ++column)
          accumulate(column, x, unpacked(words[column], dtype_), {});
      }
      fetch(k + team_ * run_);
    });
  }

  /// No block is shorter than sixteen levels, and the depth ends on eight.
  void accumulate_levels(const Values& rows, const Values& columns, const std::vector<Values>& words, Value k,
                         Value depth) const {
    for (int64_t at = 0; at < run_; at += 8) {
      const Value is_inside = k + at < depth;
      const std::vector<Values> x = inputs(rows, pick(is_inside, k + at, k), 8);
      for (int64_t column = 0; column < columns_; ++column) {
        const auto [scale, zero] =
            levels_->parameters(columns[column], k + at / levels_->shared_run() * levels_->shared_run());
        Values weights;
        for (const Value word : words[column]) weights = joined(weights, levels_->pair(word, at / 8, zero));
        accumulate(column, x, weights, Part{scale, is_inside});
      }
    }
  }

  struct Part {
    Value scale, is_inside;
  };
  void accumulate(int64_t column, const std::vector<Values>& x, const Values& weights,
                  const std::optional<Part>& part) const {
    for (int64_t row = 0; row < rows_; ++row) {
      const Slot& total = sums_[row * columns_ + column];
      Value sum = part ? weights[0].like(0.0) : total.get();
      for (std::size_t i = 0; i < weights.size(); ++i) sum = multiply_add(x[row][i], weights[i], sum);
      total.set(part ? pick(part->is_inside, multiply_add(sum, part->scale, total.get()), total.get()) : sum);
    }
  }

  static Value sum_of(const Slot& array, Value first, int64_t count, int64_t apart) {
    Value sum = array[first].get();
    for (int64_t i = 1; i < count; ++i) sum = sum + array[first + i * apart].get();
    return sum;
  }

  /// Leaves each result in `team_ / columns_` neighbouring pieces.
  Slot add_up_teams() {
    const int64_t pieces = team_ / columns_;
    const Slot terms = shader_.array(f32, columns_ * group_threads, true),
               partial = shader_.array(f32, rows_ * group_threads, true);
    const Value thread = shader_.thread(), member = thread & (team_ - 1);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < columns_; ++column)
        terms[thread + column * group_threads].set(sums_[row * columns_ + column].get());
      shader_.barrier();
      const Value first = member / pieces * group_threads + (thread - member) + (member & (pieces - 1));
      partial[thread + row * group_threads].set(sum_of(terms, first, columns_, pieces));
      shader_.barrier();
    }
    return partial;
  }

  void finish(Value first_slot, const Slot& partial) {
    const int64_t pieces = team_ / columns_;
    const auto for_each_result = [&](const std::function<void(Value, Value, Value)>& visit) {
      shader_.for_range(shader_.thread(), rows_ * group_columns(), group_threads, [&](Value result) {
        const Value row = shader_.as_index(result / group_columns()),
                    slot = first_slot + shader_.as_index(result & (group_columns() - 1));
        const Value has_row = row < shader_.index(step_.rows());
        shader_.when(has_row & (slot < shader_.index(step_.columns())),
                     [&] { visit(result, row, column_of(slot)); });
      });
    };
    const Instruction& store = step_.epilogue.instructions.back();
    for_each_result([&](Value result, Value row, Value column) {
      InstructionWriter writer(shader_, step_.epilogue);
      writer.write_all({{{row.like(0.0), row, column}}}, 1, {sum_of(partial, result * pieces, pieces, 1)});
      if (!step_.followers.empty())
        partial[result * pieces].set(rounded(writer.value(store.operands[0], 0), store.dtype).as(f32));
    });
    if (step_.followers.empty()) return;
    shader_.barrier();
    for_each_result([&](Value result, Value row, Value column) {
      const auto stored = [&](Value which) { return partial[which * pieces].get().as(held_as(store.dtype)); };
      for (const Kernel& kernel : step_.followers)
        follow(kernel, row * shader_.index(step_.columns()) + column, {stored(result), stored(result ^ 1)});
    });
  }

  /// Runs the element of a follower that reads the result at `position` as its own, if there is one.
  void follow(const Kernel& kernel, Value position, const Values& own_and_partner) {
    const Follower follower(kernel, step_);
    Coordinates at(kernel.shape.size());
    Value rest = position - shader_.index(follower.own.offset), is_read = rest >= 0;
    rest = greatest(rest, 0);
    for (const int64_t axis : follower.own.memory_order()) {
      const Coordinates split = shader_.unraveller(Shape{1, follower.own.strides[axis]})(rest);
      at[axis] = split[0];
      rest = split[1];
      is_read = is_read & (at[axis] < shader_.index(kernel.shape[axis]));
    }
    shader_.when(is_read & same(rest, 0), [&] {
      InstructionWriter writer(shader_, kernel);
      for (std::size_t i = 0; i < follower.given.size(); ++i)
        writer.values[follower.given[i]] = {own_and_partner[i]};
      writer.write(follower.rest, {{at}});
    });
  }

  const ContractionStep& step_;
  const StepContext& context_;
  Shader shader_;
  DType dtype_ = factor_type(step_);
  /// A thread's. It reads `run_` weights of a column at a time.
  int64_t rows_ = power_of_two_above(step_.rows()), columns_ = 4, run_ = 0, team_ = columns_;
  std::optional<LevelReader> levels_;
  std::optional<SharedVectors> made_row_;
  std::vector<Slot> sums_ = shader_.zeros(rows_ * columns_, f32);
};

}  // namespace

Launch thin_product_launch(const ContractionStep& step, const StepContext& context) {
  return ThinProduct(step, context).launch();
}

}  // namespace plait::detail::vulkan
