#pragma once

#include "backends/gpu/attention.hpp"
#include "backends/vulkan/kernels/steps.hpp"

namespace plait::detail::vulkan {

/// For `Target::rewrite`. Nothing if the decomposition is the better way.
std::optional<Tensors> rewrite_attention(const Call& call, const Abilities& abilities);
/// For an "attend" without `open_keys` or statistics. Keys past a query's end need not be in `seen`.
Launches attention_launches(const CallStep& step, const StepContext& context);

/// A group takes one query, and some or all of its keys.
Launches attention_by_row_launches(const CallStep& step, const StepContext& context);
/// A group takes a tile of queries, on cooperative matrices.
bool fits_attention_tiles(DType dtype, int64_t key_width, int64_t value_width, const Abilities& abilities);
Launch attention_by_tile_launch(const CallStep& step, const StepContext& context);

struct AttentionSizes {
  explicit AttentionSizes(const CallStep& step);

  DType dtype;
  Shape batch_shape;
  int64_t batches, queries, keys, key_width, value_width, largest_index;
};

/// One batch of an "attend", in a shader.
class AttentionBatch {
 public:
  AttentionBatch(Shader& shader, const CallStep& step, Value batch);

  /// Where a row of q, k or v starts, or an entry of another operand is.
  Value address(attend::Input input, Value row, std::optional<Value> column = {}) const;
  /// The keys from there on get no weight, and their values may be anything.
  Value end(Value query) const;
  Value scale() const { return scale_; }
  /// For one key, or for an aligned run of eight. Nothing if there is no mask.
  Values mask(Value query, Value first_key, int64_t lanes) const;
  /// From the scaled products with those keys. Minus infinity from `end` on.
  Values scores(Values products, const Values& mask, Value query, Value first_key, Value end) const;
  /// `exp(score - largest)`, which is 0 while every score so far is minus infinity.
  Value weight(Value score, Value largest) const;
  /// Stores neighbouring weighted `sums` over the `total` of the weights.
  void finish(Value query, Value column, Values sums, Value total) const;

 private:
  struct Matrix {
    Value origin;
    Shader::Stride stride;
  };
  bool has(attend::Input input) const { return step_.inputs[input].buffer >= 0; }
  Values entries(attend::Input input, Value query, Value first_key, int64_t count) const;

  Shader& shader_;
  const CallStep& step_;
  DType dtype_;
  Value keys_, scale_;
  std::map<attend::Input, Matrix> matrices_;
};

}  // namespace plait::detail::vulkan
