// A loop whose shapes change ends a stage. Its body becomes a graph of its own, with its lengths open.
#include "compiler/control_flow.hpp"
#include "compiler/specialize/specializer.hpp"

namespace plait::detail {
namespace {

/// So few trips are quick to plan, and unrolled they fuse and need no stage.
constexpr int64_t most_cheaply_unrolled = 8;

}  // namespace

Dims known_part(const Dims& shape) {
  Dims known;
  for (const Length& length : Lengths(shape))
    known.push_back(length.is_fixed() ? Dim(length.sample()) : Dim());
  return known;
}

bool Specializer::suits_runtime(const Call& call) {
  const auto is_complex = [](const TensorType& type) { return type.dtype == complex64; };
  // Written state has to pass through every trip.
  if (body_begin_ != nowhere || may_write(*call.node().subgraphs[0].graph, source_.training) ||
      std::ranges::any_of(joined(types_in(call.node().inputs), call.node().results), is_complex))
    return false;
  if (call->flag("goes_back")) return true;
  if (!call.has(0)) return call.has(1) || Length(Loop::of(call).sequences[0].dim(0)) > most_cheaply_unrolled;
  const std::optional<Lengths> count = known_lengths(value_of(call[0]));
  return !count || count->at(0) > most_cheaply_unrolled;
}

/// Adds to `operands` the values that the trip is fed after its states and items.
VaryingLoop Specializer::trip_alone(const Call& call, TensorList& operands) {
  const Loop loop = Loop::of(call);
  const Graph graph;
  VaryingLoop alone{.has_count = call.has(0),
                    .has_condition = call.has(1),
                    .reverse = loop.reverse,
                    .states = static_cast<int>(loop.states.size()),
                    .sequences = static_cast<int>(loop.sequences.size()),
                    .origin = call.node().origin};
  const auto input = [&](DType dtype, const Dims& shape) {
    return alone.inputs.emplace_back(graph.input(std::to_string(alone.inputs.size()), dtype, shape));
  };
  Loop::Trip trip{input(i64, {})};
  for (int i = 0; const Tensor& state : loop.states) {
    Dims shape = known_part(state.shape());
    const Dims& declared = call.node().subgraphs[0].parameters[1 + i++].type().shape;
    for (int axis = 0; axis < state.rank(); ++axis)
      shape[axis] = declared[axis] == Dim() ? Dim() : shape[axis];
    trip.states.push_back(input(state.dtype(), shape));
  }
  for (const Tensor& sequence : loop.sequences)
    trip.items.push_back(input(sequence.dtype(), known_part(part(sequence.shape(), 1))));

  // Weights stay what they are, so that they are packed and not copied.
  TensorList captures;
  Replay weights(Access::graph(graph));
  std::unordered_set<const Node*> copied;
  for (const Tensor& capture : captures_of(call)) {
    if (const Dependence found = dependence_of(value_of(capture)); found.on_feeds || found.on_symbols) {
      captures.push_back(input(capture.dtype(), known_part(capture.shape())));
      operands.push_back(capture);
      continue;
    }
    std::vector<Node*> nodes = ancestors({value_of(capture)});
    std::erase_if(nodes, [&](const Node* node) { return !copied.insert(node).second; });
    weights.run(nodes);
    captures.push_back(weights[value_of(capture)]);
  }
  const Loop::Outcome outcome = take_trip(call, trip, captures, copying_into(Access::graph(graph)));
  alone.outputs =
      joined(outcome.states, call.has(1) ? TensorList{outcome.condition} : TensorList(), outcome.stacked);
  for (const TensorType& type : part(call.node().results, 1 + alone.states))
    alone.stacks.push_back({type.dtype, known_part(part(type.shape, 1))});
  // The body may mention any named length, so an input with no elements carries each.
  for (const auto& [name, length] : lengths_) {
    alone.outputs.push_back(input(u8, {name, 0}));
    operands.push_back(uninitialized(call.graph(), {u8, {length, 0}}));
  }
  return alone;
}

std::optional<Tensors> Specializer::leave_to_runtime(const Call& call) {
  if (!suits_runtime(call)) return std::nullopt;
  const Loop loop = Loop::of(call);
  TensorList operands = joined(TensorList{loop.count, loop.condition}, loop.states, loop.sequences);
  std::erase_if(operands, std::not_fn(&Tensor::is_defined));
  VaryingLoop alone;
  try {
    alone = trip_alone(call, operands);
  } catch (const Error& error) {
    // Unrolled, it fails only the runs that take a trip.
    if (error.kind() != ErrorKind::failed) throw;
    return std::nullopt;
  }
  const std::vector<Value> values = values_to_hand_on();
  if (stage_ == specialization_.computed_shapes.size())
    throw StageEnd{joined(values_in(operands), values), static_cast<int>(operands.size()), std::move(alone)};
  ++stage_;
  handed_on_ = joined(std::move(handed_on_), values);
  pinned_.insert(values.begin(), values.end());

  // The loop stays in the graph for gradients to find, until its results are cut off as handed on.
  Node taken = call.node();
  taken.results.clear();
  for (const TensorType& declared : alone.result_types()) {
    Lengths shape(declared.shape);
    for (Length& length : shape) length = length < 0 ? next_numbers(1)[0] : length;
    taken.results.push_back({declared.dtype, shape});
  }
  const Tensors results = append_node(graph_, std::move(taken));
  handed_on_ = joined(std::move(handed_on_), values_in(results));
  return results;
}

std::vector<TensorType> VaryingLoop::result_types() const {
  std::vector<TensorType> types =
      joined(std::vector{TensorType{i64}}, types_in(values_in(part(inputs, 1, 1 + states))));
  for (const TensorType& item : stacks) types.push_back({item.dtype, joined(Dims{Dim()}, item.shape)});
  return types;
}

}  // namespace plait::detail
