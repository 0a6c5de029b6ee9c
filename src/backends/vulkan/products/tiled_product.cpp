// A matrix product in plain arithmetic. A group's threads form a square, and each holds a few rows and
// columns of the sums.
#include "backends/vulkan/kernels/instructions.hpp"
#include "backends/vulkan/products/factors.hpp"
#include "backends/vulkan/products/products.hpp"

namespace plait::detail::vulkan {
namespace {

/// The side of that square, and the depth of a stage.
constexpr int64_t side = 16;
static_assert(side * side == group_threads);

Stage choose_stage(const ContractionStep& step, const StepContext& context) {
  constexpr int64_t groups_to_fill = 128;
  const DType dtype = factor_type(step);
  const auto length_for = [](int64_t length) {
    return std::clamp(power_of_two_above(length), side, 4 * side);
  };
  Stage stage = {context.is_open ? 4 * side : length_for(step.rows()), length_for(step.columns()),
                 side / lanes_of(dtype)};
  if (stage.size() * vector_bytes > context.abilities.shared_bytes) stage.rows /= 2;
  const int64_t groups = element_count(stage.tiles(step));
  if (dtype != f64 && step.rows() > 4 * side && groups >= 4 * groups_to_fill) stage.rows *= 2;
  if (groups < groups_to_fill / 2)
    stage = {std::min(stage.rows, 2 * side), std::min(stage.columns, 2 * side), stage.vectors};
  return stage;
}

}  // namespace

Launch tiled_product_launch(const ContractionStep& step, const StepContext& context) {
  Shader shader(context, largest_contraction_index(step));
  const DType dtype = factor_type(step);
  const Stage stage = choose_stage(step, context);
  const int64_t rows = stage.rows / side, columns = stage.columns / side, count = rows * columns;
  const Value y = shader.thread() / side, x = shader.thread() & (side - 1);
  const SharedVectors memory = shader.vectors(stage.size());

  const std::vector<Slot> totals = shader.zeros(count, held_as(dtype));
  const Coordinates corner = for_each_stage(shader, step, stage, memory, [&] {
    // A sum for each stage loses less than one long chain would.
    Values sums(count, shader.constant(0.0, held_as(dtype)));
    for (int64_t piece = 0; piece < stage.vectors; ++piece) {
      const auto read = [&](Value line) { return unpacked(memory.get(line * stage.pitch() + piece), dtype); };
      std::vector<Values> across;
      for (int64_t j = 0; j < columns; ++j) across.push_back(read(x + (stage.rows + j * side)));
      for (int64_t i = 0; i < rows; ++i) {
        for (std::size_t k = 0; const Value& down : read(y + i * side)) {
          for (int64_t j = 0; j < columns; ++j)
            sums[i * columns + j] = multiply_add(down, across[j][k], sums[i * columns + j]);
          ++k;
        }
      }
    }
    for (int64_t i = 0; i < count; ++i) totals[i].set(totals[i].get() + sums[i]);
  });

  // In a loop the epilogue is compiled once.
  const Slot results = shader.array(held_as(dtype), count, false);
  for (int64_t i = 0; i < count; ++i) results[i].set(totals[i].get());
  shader.for_range(0, y.like(count), 1, [&](Value i) {
    const Value row = corner[1] + shader.as_index(y + i / columns * side),
                column = corner[2] + shader.as_index(x + (i & (columns - 1)) * side);
    const Value has_row = row < shader.index(step.rows());
    shader.when(has_row & (column < shader.index(step.columns())), [&] {
      InstructionWriter(shader, step.epilogue).write_all({{{corner[0], row, column}}}, 1, {results[i].get()});
    });
  });
  return shader.launch(element_count(stage.tiles(step)), group_threads * count * (step.depth() + 64));
}

}  // namespace plait::detail::vulkan
