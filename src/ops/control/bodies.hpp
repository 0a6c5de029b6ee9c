#pragma once

#include "ops/build.hpp"

// The bodies of branches and loops. A body is built in the graph around it, on placeholders, so that builders
// and passes see straight through to what it captures. It is then lifted into a subgraph, whose parameters
// are the placeholders and then the captures.
//
// "if"  (condition, captures...), with two subgraphs.
// "loop"  (count?, condition?, states..., sequences..., captures...) {states, sequences, reverse}
//     -> trips, states..., stacks...
//     Its body is (index, states..., items..., captures...) -> states..., condition if it has one, stacked...
//     Once specialised, both are marked "is_concrete", and a loop's attribute "trips" overrides its count and
//     condition. One that "goes_back" is the gradient of a loop whose shapes change.
//
// Lowering leaves two primitives, which the runtime drives for every back end:
//
// "branch"  is an "if".
// "repeat"  (count?, states?..., captures...) {states, tests, trips?} -> states...
//     Its body is (states..., captures...) -> states... A state that is left out starts uninitialised. With
//     `tests`, the last state but one is a `bool` that must hold before each trip.
namespace plait::detail {

using TensorList = std::vector<Tensor>;

std::vector<Value> values_in(const TensorList& tensors);
std::vector<TensorType> types_in(const std::vector<Value>& values);

class Tracer {
 public:
  /// Which nodes go into the body.
  using Filter = std::function<bool(const Node&)>;

  struct Lifted {
    std::vector<Subgraph> bodies;
    TensorList captures;
  };

  explicit Tracer(GraphRef graph)
      : graph_(std::move(graph)), first_id_(static_cast<int>(graph_->nodes.size())) {}

  /// The first node that was built since the tracer was.
  int first_id() const { return first_id_; }
  Tensor parameter(const TensorType& type, Site site = {});
  TensorList parameters(const std::vector<TensorType>& types, Site site = {});
  /// A subgraph for each list of results. By default they hold what has been built since the tracer was.
  Lifted lift(const std::vector<TensorList>& results, const Filter& is_inside = {}) const;

 private:
  bool was_built_inside(const Node& node) const;

  GraphRef graph_;
  int first_id_;
  std::vector<Value> parameters_;
};

/// Builds a body on `arguments` in `graph`. Its nodes keep their origins.
using Inliner = std::function<TensorList(const Subgraph& body, const TensorList& arguments)>;
Inliner copying_into(const GraphRef& graph);

/// The operands of a "loop", but for its captures.
struct Loop {
  struct Trip {
    Tensor index;
    TensorList states, items;
  };
  struct Outcome {
    TensorList states;
    Tensor condition;
    TensorList stacked;
  };

  Tensor count, condition;
  TensorList states, sequences;
  bool reverse = false;
  /// The types that the states keep, where those are looser than the ones they start with.
  std::vector<TensorType> state_types;

  static Loop of(const Call& call);
  /// Placeholders for the arguments of the body.
  Trip parameters(Tracer& tracer, Site site = {}) const;
  /// A node to add, with the body that gave `outcome`.
  Node lifted(const Tracer& tracer, const Outcome& outcome) const;
};

/// The operands of a "loop" that its body captures.
TensorList captures_of(const Call& loop);
/// The number of trips, if a "loop" node shows it.
std::optional<Length> known_trips(const Call& loop);
/// Builds the body of a "loop" once.
Loop::Outcome take_trip(const Call& loop, const Loop::Trip& trip, const TensorList& captures,
                        const Inliner& inliner);

/// Adds a node that has subgraphs. Its undefined operands are null values.
Tensors add_with_bodies(const GraphRef& graph, Node node, Site site = {});
/// Traces `body` and adds the loop. Gives the last states and the stacks.
TensorList build_loop(const GraphRef& graph, const Loop& loop,
                      const std::function<Loop::Outcome(const Loop::Trip&)>& body, Site site = {});
/// A node to add: an "if" or a "branch". `arguments` stand for the tracer's own parameters.
Node lifted_branches(Op op, const Tensor& condition, const TensorList& arguments, Tracer::Lifted lifted);

}  // namespace plait::detail
