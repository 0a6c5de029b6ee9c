// A few rows times large weights, where reading the weights is what takes the time. A team of threads shares
// the depth of some columns, a vector of each at a time.
#include <algorithm>

#include "backends/vulkan/kernels/instructions.hpp"
#include "backends/vulkan/products/factors.hpp"
#include "backends/vulkan/products/products.hpp"

namespace plait::detail::vulkan {
namespace {

class ThinProduct {
 public:
  ThinProduct(const ContractionStep& step, const StepContext& context)
      : step_(step), shader_(context, largest_contraction_index(step)) {
    if (step.packing) levels_.emplace(shader_, step);
    run_ = levels_ ? levels_->run() : lanes_of(dtype_);
    // Larger teams make more groups, but each member then has less to do between two barriers.
    const int64_t groups_to_fill = knob("THIN", 1024), longest_loop = 64;
    const int64_t vectors = ceil_div(step.depth(), run_),
                  widest = std::min<int64_t>(group_threads, power_of_two_above(vectors));
    while (team_ < widest && (team_ < 16 || groups() < groups_to_fill || vectors > longest_loop * team_))
      team_ *= 2;
  }

  Launch launch() {
    const Value first = shader_.as_index(shader_.group()) * group_columns();
    multiply(first + shader_.as_index(shader_.thread() / team_) * columns_);
    finish(first);
    return shader_.launch(groups(), group_columns() * step_.depth() * (rows_ + 8));
  }

 private:
  int64_t group_columns() const { return group_threads / team_ * columns_; }
  int64_t groups() const { return ceil_div(step_.columns(), group_columns()); }

  /// Where each of `count` lines from `first` on starts. Those past the last repeat it.
  Values lines(const ContractionStep::Factor& factor, Value first, int64_t count, bool as_numbers) {
    const Value origin = shader_.word(Word::address(factor.buffer, dtype_, factor.offset));
    const Value last = shader_.index(factor.free.size() - 1);
    const auto locate = shader_.locator(factor.free);
    Values starts;
    for (int64_t i = 0; i < count; ++i) {
      const Value line = least(first + i, last);
      starts.push_back(as_numbers ? line : Shader::address(origin, locate(line), dtype_));
    }
    return starts;
  }

  void multiply(Value first_column) {
    const Values rows = lines(step_.a, first_column.like(0.0), rows_, false),
                 columns = lines(step_.b, first_column, columns_, levels_.has_value());
    const Value depth = shader_.index(step_.depth());
    shader_.for_range(shader_.as_index(shader_.thread() & (team_ - 1)) * run_, depth, team_ * run_,
                      [&](Value k) {
                        std::vector<Values> words;
                        for (const Value column : columns)
                          words.push_back(shader_.load_words(
                              levels_ ? levels_->address(column, k) : Shader::address(column, k, dtype_), 4));
                        if (!levels_) {
                          const std::vector<Values> x = inputs(rows, k, run_);
                          for (int64_t column = 0; column < columns_; ++column)
                            accumulate(column, x, unpacked(words[column], dtype_), {});
                        }
                        // No block is shorter than sixteen levels, and the depth ends on eight.
                        for (int64_t at = 0; levels_ && at < run_; at += 8) {
                          const Value is_inside = k + at < depth;
                          const std::vector<Values> x = inputs(rows, pick(is_inside, k + at, k), 8);
                          for (int64_t column = 0; column < columns_; ++column) {
                            const auto [scale, zero] = levels_->parameters(columns[column], k + at / 16 * 16);
                            Values weights;
                            for (const Value word : words[column])
                              weights = joined(weights, levels_->pair(word, at / 8, zero));
                            accumulate(column, x, weights, Part{scale, is_inside});
                          }
                        }
                      });
  }

  std::vector<Values> inputs(const Values& rows, Value k, int64_t count) const {
    std::vector<Values> x;
    for (const Value row : rows) x.push_back(load_elements(Shader::address(row, k, dtype_), dtype_, count));
    return x;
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

  /// Adds up a team's sums in two rounds. In the first, each member adds as many terms as it has columns.
  void finish(Value first_column) {
    const int64_t pieces = team_ / columns_;
    const Slot terms = shader_.array(f32, columns_ * group_threads, true),
               partial = shader_.array(f32, rows_ * group_threads, true);
    const Value thread = shader_.thread(), member = thread & (team_ - 1);
    const auto sum_of = [](const Slot& array, Value first, int64_t count, int64_t apart) {
      Value sum = array[first].get();
      for (int64_t i = 1; i < count; ++i) sum = sum + array[first + i * apart].get();
      return sum;
    };
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < columns_; ++column)
        terms[thread + column * group_threads].set(sums_[row * columns_ + column].get());
      shader_.barrier();
      const Value first = member / pieces * group_threads + (thread - member) + (member & (pieces - 1));
      partial[thread + row * group_threads].set(sum_of(terms, first, columns_, pieces));
      shader_.barrier();
    }
    shader_.for_range(thread, rows_ * group_columns(), group_threads, [&](Value result) {
      const Value row = shader_.as_index(result / group_columns()),
                  column = first_column + shader_.as_index(result & (group_columns() - 1));
      const Value has_row = row < shader_.index(step_.rows());
      shader_.when(has_row & (column < shader_.index(step_.columns())), [&] {
        InstructionWriter(shader_, step_.epilogue)
            .write_all({{{row.like(0.0), row, column}}}, 1, {sum_of(partial, result * pieces, pieces, 1)});
      });
    });
  }

  const ContractionStep& step_;
  Shader shader_;
  DType dtype_ = factor_type(step_);
  /// A thread's. It reads `run_` weights of a column at a time.
  int64_t rows_ = power_of_two_above(step_.rows()), columns_ = rows_ <= 2 ? knob("COLS", 8) : 4, run_ = 0,
          team_ = columns_;
  std::optional<LevelReader> levels_;
  std::vector<Slot> sums_ = shader_.zeros(rows_ * columns_, f32);
};

}  // namespace

Launch thin_product_launch(const ContractionStep& step, const StepContext& context) {
  return ThinProduct(step, context).launch();
}

}  // namespace plait::detail::vulkan
