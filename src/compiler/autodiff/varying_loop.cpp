// The gradient of a loop whose shapes change is two more such loops. The first takes the trips again and
// keeps their states, and the second goes back. States of many shapes cannot be stacked, so they go end to
// end on a tape.
#include "compiler/control_flow.hpp"
#include "ops/control/bodies.hpp"

namespace plait::detail {
namespace {

/// Builds both loops in a graph of its own, where lengths may be unknown.
class Retracer {
 public:
  Retracer(const Backward& node, const std::vector<bool>& wanted) : node_(node), wanted_(wanted) {
    const Loop given = Loop::of(node);
    forward_ = {inner(given.count), inner(given.condition), inner(given.states), inner(given.sequences),
                given.reverse};
    captures_ = inner(captures_of(node));
    for (int i = 0; const Tensor& state : forward_.states) {
      TensorType& type = forward_.state_types.emplace_back(type_of(state));
      const Dims& declared = node.node().subgraphs[0].parameters[1 + i++].type().shape;
      for (int axis = 0; axis < state.rank(); ++axis)
        type.shape[axis] = declared[axis] == Dim() ? Dim() : type.shape[axis];
    }
  }

  TensorList gradients() {
    const int64_t first_sequence = 2 + states(),
                  first_capture = first_sequence + std::ssize(forward_.sequences);
    // The operands whose gradients the second loop gives: as its states, and then as stacks.
    Ints operands;
    for (int64_t i = 0; i < states(); ++i) {
      if (is_floating(forward_.states[i].dtype())) operands.push_back(2 + i);
    }
    const int64_t carried = std::ssize(operands);
    const auto take_wanted = [&](int64_t first, int64_t end) {
      std::ranges::copy_if(sequence(first, end), std::back_inserter(operands),
                           [&](int64_t i) { return wanted_[i]; });
    };
    take_wanted(first_capture, node_.size());
    const int64_t summed = std::ssize(operands);
    take_wanted(first_sequence, first_capture);

    const TensorList found = go_back(operands, carried, summed);
    const TensorList results =
        copying_into(Access::graph(node_.graph()))(tracer_.lift({found}).bodies[0], arguments_);
    TensorList gradients(node_.size());
    for (std::size_t i = 0; i < operands.size(); ++i)
      gradients[operands[i]] = results[i].to(node_.dtype(static_cast<int>(operands[i])));
    return gradients;
  }

 private:
  int64_t states() const { return std::ssize(forward_.states); }
  /// Stands for a tensor of the graph that is differentiated.
  Tensor inner(const Tensor& outer) {
    if (!outer.is_defined()) return outer;
    arguments_.push_back(outer);
    return tracer_.parameter({outer.dtype(), known_part(outer.shape())});
  }
  TensorList inner(TensorList list) {
    for (Tensor& x : list) x = inner(x);
    return list;
  }

  /// Gives a tape for each state, and then three stacks for each: a trip's start and end on it, and its
  /// shape.
  TensorList record() {
    Loop loop = forward_;
    for (const Tensor& state : forward_.states) {
      loop.states.push_back(zeros(graph_, {state.dtype(), {0}}));
      loop.state_types.push_back({state.dtype(), {Dim()}});
    }
    const auto body = [&](const Loop::Trip& trip) {
      Loop::Outcome outcome =
          take_trip(node_, {trip.index, part(trip.states, 0, states()), trip.items}, captures_, copy_);
      outcome.stacked.clear();
      for (int64_t i = 0; i < states(); ++i) {
        const Tensor &state = trip.states[i], &tape = trip.states[states() + i];
        outcome.states.push_back(concat({tape, state.reshape({-1})}, 0));
        outcome.stacked =
            joined(outcome.stacked,
                   TensorList{shape_of(tape)[0], shape_of(outcome.states.back())[0], shape_of(state)});
      }
      return outcome;
    };
    return part(build_loop(Access::graph(graph_), loop, body), states());
  }

  /// The first `carried` of the `operands` are states, and those up to `summed` captures.
  TensorList go_back(const Ints& operands, int64_t carried, int64_t summed) {
    const TensorList recorded = record();
    const int64_t items = std::ssize(forward_.sequences);
    const Tensor last = inner(node_.result(0)) - 1;
    Loop loop{.sequences = joined(part(recorded, states()), forward_.sequences),
              .reverse = !forward_.reverse};
    Ints seeded;
    for (int64_t i = 0; i < summed; ++i) {
      const auto operand = static_cast<int>(operands[i]);
      const Tensor seed = i < carried ? node_.gradient(operand - 1) : Tensor();
      const Tensor like = i < carried ? node_.result(operand - 1) : widened(node_[operand]);
      loop.states.push_back(inner(seed.is_defined() ? seed : zeros(node_.graph(), type_of(like))));
      loop.state_types.push_back(i < carried ? forward_.state_types[operand - 2]
                                             : type_of(loop.states.back()));
      if (i < carried) seeded.push_back(operand - 2);
    }
    for (int64_t i = states(); i + 1 < std::ssize(node_.node().results); ++i) {
      const Tensor seed = node_.gradient(static_cast<int>(1 + i));
      if (!seed.is_defined()) continue;
      loop.sequences.push_back(inner(seed));
      seeded.push_back(i);
    }

    Tracer tracer(Access::graph(graph_));
    const Loop::Trip trip = loop.parameters(tracer);
    TensorList given;
    for (int64_t i = 0; i < states(); ++i) {
      const Tensor piece = apply(Op::slice, {recorded[i], trip.items[3 * i], trip.items[3 * i + 1]},
                                 {{"axis", int64_t{0}},
                                  {"start", Deferred{1}},
                                  {"stop", Deferred{2}},
                                  {"step", int64_t{1}},
                                  {"expected", Dims{Dim()}}});
      given.push_back(piece.reshape(trip.items[3 * i + 2]));
    }
    given = joined(given, part(trip.items, 3 * states(), 3 * states() + items), captures_);
    // Stand-ins keep captures apart that depend on each other.
    for (Tensor& x : given) x = x.identity();
    const Loop::Outcome outcome = take_trip(
        node_, {last - trip.index, part(given, 0, states()), part(given, states(), states() + items)},
        part(given, states() + items), copy_);
    const TensorList outputs = pick(joined(outcome.states, outcome.stacked), seeded);
    const TensorList seeds = joined(part(trip.states, 0, carried), part(trip.items, 3 * states() + items));
    Tensor total = constant(graph_, 0.0, f32);
    for (std::size_t i = 0; i < outputs.size(); ++i) total = total + (outputs[i] * seeds[i]).sum().to(f32);
    TensorList next = plait::gradients(total, pick(joined(TensorList(2), given), operands));
    for (int64_t i = carried; i < summed; ++i) next[i] = trip.states[i] + widened(next[i]);
    Node back = loop.lifted(tracer, {part(next, 0, summed), {}, part(next, summed)});
    back.attributes.set("goes_back", true);
    return part(add_with_bodies(Access::graph(graph_), std::move(back)), 1);
  }

  const Backward& node_;
  const std::vector<bool>& wanted_;
  Graph graph_;
  Tracer tracer_{Access::graph(graph_)};
  Inliner copy_ = copying_into(Access::graph(graph_));
  /// What the tracer's parameters stand for.
  TensorList arguments_;
  Loop forward_;
  TensorList captures_;
};

}  // namespace

std::vector<Tensor> varying_loop_gradient(const Backward& node, const std::vector<bool>& wanted) {
  return Retracer(node, wanted).gradients();
}

}  // namespace plait::detail
