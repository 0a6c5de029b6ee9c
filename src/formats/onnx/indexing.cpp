// Reading and writing at positions that are data.
#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

/// The row-major position of `coordinates` in the first axes of `x`. Looking each up in 0, 1, 2 ... wraps a
/// negative one and fails the run for one that is out of range.
Tensor flat_position(const Op& op, const Tensor& x, const std::vector<Tensor>& coordinates) {
  if (coordinates.empty() || std::ssize(coordinates) > x.rank())
    fail("{} cannot be indexed by {} coordinates", x, coordinates.size());
  Tensor position;
  for (int axis = 0; const Tensor& coordinate : coordinates) {
    const Tensor length = op.length(x, axis++);
    const Tensor checked = gather(op.iota(length), coordinate);
    position = position.is_defined() ? position * length + checked : checked;
  }
  return position;
}

/// The tensors along the last axis of `indices`, after the positions along `batch_rank` axes.
std::vector<Tensor> coordinates_in(const Op& op, const Tensor& indices, int64_t batch_rank) {
  const Dim& count = indices.dim(-1);
  if (count.size() < 1 || count.size() > max_rank)
    fail("the last axis of the indices, {}, must have a known length from 1 to {}", indices, max_rank);
  if (batch_rank < 0 || batch_rank >= indices.rank())
    fail("{} cannot have {} batch axes", indices, batch_rank);
  std::vector<Tensor> coordinates(batch_rank + count.size());
  for (int64_t i = 0; i < count.size(); ++i) coordinates[batch_rank + i] = indices[{ellipsis, i}];
  for (int64_t axis = 0; axis < batch_rank; ++axis)
    coordinates[axis] = op.positions(coordinates.back(), axis);
  return coordinates;
}

Tensor translate_gather_nd(const Op& op) {
  const std::vector<Tensor> coordinates = coordinates_in(op, op[1], op.integer("batch_dims", 0));
  const Tensor positions = flat_position(op, op[0], coordinates);
  return gather(op[0].flatten(0, std::ssize(coordinates) - 1), positions);
}

/// The indices may cover less of the other axes than the data has.
Tensor translate_gather_elements(const Op& op) {
  Tensor x = op[0];
  const Tensor indices = op[1];
  const int axis = op.axis(0);
  for (int other = 0; other < x.rank(); ++other) {
    const bool is_whole = x.dim(other) != Dim() && x.dim(other) == indices.dim(other);
    if (other != axis && !is_whole) x = op.slice(x, other, 0, op.length(indices, other));
  }
  return gather_along_axis(x, indices, axis);
}

Tensor scatter_at(const Op& op, const std::vector<Tensor>& coordinates) {
  using enum ScatterMode;
  const ScatterMode mode =
      std::array{set, add, multiply, max, min}[op.choice("reduction", {"none", "add", "mul", "max", "min"})];
  const Tensor x = op[0];
  const Tensor positions = flat_position(op, x, coordinates);
  const Tensor rows = x.flatten(0, std::ssize(coordinates) - 1);
  return op.reshape(scatter(rows, positions, op[2], {.mode = mode}), shape_of(x));
}

Tensor translate_scatter_elements(const Op& op) {
  const Tensor indices = op[1];
  if (indices.rank() != op[0].rank()) fail("{} and the indices, {}, must have one rank", op[0], indices);
  std::vector<Tensor> coordinates(indices.rank());
  for (int axis = 0; axis < indices.rank(); ++axis) coordinates[axis] = op.positions(indices, axis);
  coordinates[op.axis(0)] = indices;
  return scatter_at(op, coordinates);
}

/// An index that is out of range gives a row with no hot element.
Tensor translate_one_hot(const Op& op) {
  const Tensor depth = op[1].reshape(Dims()).to(i64);
  const Tensor given = op[0].to(i64).expand_dims(op.integer("axis", -1));
  const Tensor indices = op.opset() >= 11 ? where(given < 0, given + depth, given) : given;
  const int axis = normalize_axis(op.integer("axis", -1), indices.rank());
  return where(indices == with_trailing_axes(op.iota(depth), indices.rank() - 1 - axis), op[2][1], op[2][0]);
}

Tensor translate_reverse_sequence(const Op& op) {
  const Tensor x = op[0];
  const int time_axis = normalize_axis(op.integer("time_axis", 0), x.rank());
  const int batch_axis = normalize_axis(op.integer("batch_axis", 1), x.rank());
  const Tensor lengths = with_trailing_axes(op[1], x.rank() - 1 - batch_axis);
  const Tensor steps = op.positions(x, time_axis);
  return gather_along_axis(x, where(steps < lengths, lengths - 1 - steps, steps), time_axis);
}

Tensors translate_top_k(const Op& op) {
  op.ignore({"sorted"});
  const Tensor k = op.has("k") ? op.constant({op.integer("k")}) : op[1];
  const std::optional<Array> known = op.known(k);
  const auto [values, indices] = top_k(op[0], known ? Operand(known->item<int64_t>()) : k,
                                       {.axis = op.axis(-1), .largest = op.flag("largest", true)});
  return {values, indices};
}

}  // namespace

Operators indexing_operators() {
  return {
      {"Gather", [](const Op& op) { return gather(op[0], op[1], op.axis(0)); }},
      {"GatherElements", translate_gather_elements},
      {"GatherND", translate_gather_nd},
      {"OneHot", translate_one_hot, 0},
      {"ReverseSequence", translate_reverse_sequence},
      {"Scatter", translate_scatter_elements, 0},
      {"ScatterElements", translate_scatter_elements, 0},
      {"ScatterND", [](const Op& op) { return scatter_at(op, coordinates_in(op, op[1], 0)); }, 0},
      {"TopK", translate_top_k},
  };
}

}  // namespace plait::detail::onnx
