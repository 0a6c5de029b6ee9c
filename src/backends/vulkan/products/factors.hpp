#pragma once

#include "backends/gpu/levels.hpp"
#include "backends/vulkan/kernels/shader.hpp"

// How the kernels of a product read its factors.
namespace plait::detail::vulkan {

/// The type in which the factors are multiplied.
DType factor_type(const ContractionStep& step);

/// Turns the words of `PackedLevels` into numbers.
class LevelReader {
 public:
  LevelReader(Shader& shader, const ContractionStep& step);

  /// The levels in a vector.
  int64_t run() const { return 8 * vector_bytes / format_.bits; }
  /// How many of those surely share their parameters.
  int64_t shared_run() const {
    return std::min(run(), format_.span_depth() / std::max<int64_t>(format_.groups, 1));
  }
  /// Of the vector that holds level `k`.
  Value address(Value column, Value k) const;
  /// The scale and the zero point of level `k`.
  std::pair<Value, Value> parameters(Value column, Value k) const;
  /// The two levels of a word that belong to the vector's `eighth` run of eight, less `zero`.
  Values pair(Value word, const Term& eighth, Value zero) const;

 private:
  Shader& shader_;
  LevelFormat format_;
  Value levels_, parameters_, line_bytes_, columns_, common_zero_;
};

/// A factor's lines, which are the rows of `a` or the columns of `b`, as vectors along the depth. A
/// convolution's rows are the patches of its image.
class FactorReader {
 public:
  /// Part of an element's position. A line's and a depth's add up to the whole.
  struct Offset {
    Value distance;
    /// In an image, for each spatial axis. Beyond it, an element is 0.
    Coordinates pixel = {};
  };

  FactorReader(Shader& shader, const ContractionStep& step, bool is_first, Value batch);

  /// Whether neighbouring lines, rather than a line's elements, are neighbours in memory.
  bool lies_across() const { return lies_across_; }
  /// One past the last repeats it.
  Offset line(Value number) const { return locate_line_(least(number, last_line_)); }
  /// Sets four `words` for each of `lines` to the vector from `k` on, with zeros past the depth.
  void fetch(const std::vector<Offset>& lines, Value k, const Slot* words, bool is_within_depth) const;

 private:
  void describe_patches(const ContractionStep& step);
  Value is_inside(const Offset& line, const Offset& depth, Value k) const;
  Values dequantized(Value column, Value k) const;

  Shader& shader_;
  DType dtype_;
  bool has_vectors_ = true, lies_across_ = false;
  Value origin_, depth_, last_line_;
  Values image_;
  std::function<Offset(Value)> locate_line_, locate_depth_;
  std::optional<LevelReader> levels_;
};

/// The lines of both factors in shared memory: `rows` and then `columns` of them, with a stage of the depth
/// each.
struct Stage {
  int64_t rows, columns, vectors;

  /// The padding keeps lines out of each other's banks.
  int64_t pitch() const { return vectors + 1; }
  int64_t size() const { return (rows + columns) * pitch(); }
  Shape tiles(const ContractionStep& step) const {
    return {step.batches(), ceil_div(step.rows(), rows), ceil_div(step.columns(), columns)};
  }
};

/// Passes the group's tile of both factors through `memory`, and calls `multiply` for each stage while the
/// next is being fetched. It gives the tile's batch, first row and first column.
Coordinates for_each_stage(Shader& shader, const ContractionStep& step, const Stage& stage,
                           SharedVectors memory, const std::function<void()>& multiply);

}  // namespace plait::detail::vulkan
