// The gradient of a branch is a branch, and that of a loop is a loop that runs the other way.
#include "compiler/control_flow.hpp"
#include "ops/control/bodies.hpp"

namespace plait::detail {
namespace {

Tensor or_zeros(const Tensor& gradient, const Tensor& like) {
  return gradient.is_defined() ? gradient : zeros(like.graph(), type_of(like));
}

/// The gradients of all `inputs`, with zeros where there is none.
TensorList pull_back(const TensorList& outputs, const TensorList& seeds, const TensorList& inputs) {
  TensorList gradients = backpropagate(outputs, seeds, inputs);
  std::ranges::transform(gradients, inputs, gradients.begin(), or_zeros);
  return gradients;
}

Ints positions_where(int64_t count, const std::function<bool(int64_t)>& holds) {
  Ints positions = sequence(0, count);
  std::erase_if(positions, std::not_fn(holds));
  return positions;
}

Tensors add_concrete(const GraphRef& graph, Node node) {
  node.attributes.set("is_concrete", true);
  return add_with_bodies(graph, std::move(node));
}

TensorList branch_gradient(const Backward& node, const std::vector<bool>& wanted) {
  const GraphRef graph = Access::graph(node.graph());
  const TensorList captures = part(node.operands(), 1);
  const Ints chosen = positions_where(std::ssize(captures), [&](int64_t i) { return wanted[1 + i]; });
  TensorList seeds;
  for (int i = 0; i < std::ssize(node.node().results); ++i) seeds.push_back(node.gradient(i));

  Tracer tracer(graph);
  const TensorList parameters = tracer.parameters(types_in(values_in(captures)));
  const auto [condition, results] = build_branches(node[0], [&](int branch) {
    const TensorList outputs = copying_into(graph)(node.node().subgraphs[branch], parameters);
    return pull_back(outputs, seeds, pick(parameters, chosen));
  });
  const Tensors found =
      add_concrete(graph, lifted_branches(Op::if_, condition, captures, tracer.lift(results)));

  TensorList gradients(node.size());
  for (std::size_t i = 0; i < chosen.size(); ++i) gradients[1 + chosen[i]] = found[i];
  return gradients;
}

/// The states that each trip started from, as stacks.
TensorList history_of(const Backward& node) {
  const GraphRef graph = Access::graph(node.graph());
  const int64_t states = node->integer("states");
  const int64_t first = std::ssize(node.node().results);
  const auto keep_states = [&](Subgraph& body) {
    body.results = joined(body.results, part(body.parameters, 1, 1 + states));
  };
  if (!known_trips(node)) {
    // The stacks need a length, so one stage counts the trips and the next takes them again.
    const Tensor trips = node.has(1) ? node.result(0) : maximum(node[0].to(i64), 0);
    Node again = with_operands(node.node(), joined(node.operands(), TensorList{trips}));
    again.attributes.set("trips", Deferred{node.size()});
    keep_states(again.subgraphs[0]);
    return part(add_node(graph, std::move(again)), first);
  }
  // Only the compiler sees this graph, so the loop can simply be given more results.
  Node& forward = *Access::node(node.result());
  keep_states(forward.subgraphs[0]);
  forward.results = forward.op->infer(node);
  TensorList history;
  for (int64_t i = first; i < first + states; ++i)
    history.push_back(Access::tensor(graph, &forward, static_cast<int>(i)));
  return history;
}

TensorList loop_gradient(const Backward& node, const std::vector<bool>& wanted) {
  const GraphRef graph = Access::graph(node.graph());
  const Loop forward = Loop::of(node);
  const TensorList captures = captures_of(node);
  const int64_t states = std::ssize(forward.states), sequences = std::ssize(forward.sequences);
  const int64_t first_sequence = 2 + states, first_capture = first_sequence + sequences;
  const auto gradient_at = [&](int64_t result) { return node.gradient(static_cast<int>(1 + result)); };
  const Ints carried =
      positions_where(states, [&](int64_t i) { return is_floating(forward.states[i].dtype()); });
  const Ints scanned = positions_where(sequences, [&](int64_t i) { return wanted[first_sequence + i]; });
  const Ints summed =
      positions_where(std::ssize(captures), [&](int64_t i) { return wanted[first_capture + i]; });
  const Ints seeded = positions_where(std::ssize(node.node().results) - 1 - states,
                                      [&](int64_t i) { return gradient_at(states + i).is_defined(); });

  Loop backward{.sequences = joined(history_of(node), forward.sequences), .reverse = !forward.reverse};
  for (const int64_t i : seeded) backward.sequences.push_back(gradient_at(states + i));
  for (const int64_t i : carried) backward.states.push_back(or_zeros(gradient_at(i), forward.states[i]));
  for (const int64_t i : summed) backward.states.push_back(widened(or_zeros({}, captures[i])));
  const Length trips(backward.sequences.at(0).dim(0));
  TensorList gradients(node.size());
  if (trips == 0) {
    for (const int64_t i : carried) gradients[2 + i] = gradient_at(i);
    return gradients;
  }

  Tracer tracer(graph);
  const Loop::Trip trip = backward.parameters(tracer);
  const Loop::Trip again{number_like(trips - 1, trip.index) - trip.index, part(trip.items, 0, states),
                         part(trip.items, states, states + sequences)};
  // Stand-ins keep captures apart that depend on each other.
  TensorList stand_ins = captures;
  for (const int64_t i : summed) stand_ins[i] = captures[i].identity();
  const Loop::Outcome outcome = take_trip(node, again, stand_ins, copying_into(graph));
  TensorList next =
      pull_back(joined(pick(outcome.states, carried), pick(outcome.stacked, seeded)),
                joined(part(trip.states, 0, std::ssize(carried)), part(trip.items, states + sequences)),
                joined(pick(again.states, carried), pick(stand_ins, summed), pick(again.items, scanned)));
  for (std::size_t i = carried.size(); i < trip.states.size(); ++i)
    next[i] = trip.states[i] + widened(next[i]);
  const int64_t count = std::ssize(trip.states);
  const Tensors found =
      add_concrete(graph, backward.lifted(tracer, {part(next, 0, count), {}, part(next, count)}));

  auto result = found.begin() + 1;
  for (const int64_t i : carried) gradients[2 + i] = *result++;
  for (const int64_t i : summed) gradients[first_capture + i] = (result++)->to(captures[i]);
  for (const int64_t i : scanned) gradients[first_sequence + i] = *result++;
  return gradients;
}

}  // namespace

std::vector<Tensor> control_flow_gradient(const Backward& node, const std::vector<bool>& wanted) {
  if (node.node().is(Op::if_)) return branch_gradient(node, wanted);
  return (node->flag("is_concrete") ? loop_gradient : varying_loop_gradient)(node, wanted);
}

}  // namespace plait::detail
