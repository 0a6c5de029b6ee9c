#include "compiler/lower/merge_projections.hpp"

#include <algorithm>

#include "ops/build.hpp"
#include "ops/math/quantized_matmul.hpp"

namespace plait::detail {
namespace {

/// `x @ weight + bias`, perhaps with the product in a narrower type than the rest.
struct Projection {
  const Node* product;
  /// The last node that belongs to it.
  const Node* result;
  std::optional<Value> bias;
  /// The product of it and another projection, if it is a gate or what is gated.
  const Node* gating = nullptr;

  bool is_quantized() const { return product->is(Op::quantized_matmul); }
  Value source() const {
    const Value x = product->inputs[0];
    return x.node->is(is_quantized() ? Op::reshape : Op::cast) ? x.node->inputs[0] : x;
  }
  Value weight() const { return product->inputs[1]; }
  int64_t columns() const { return weight().type().sizes()[1]; }
  /// Equal for those that can be merged.
  auto kind() const {
    std::string format;
    if (is_quantized()) {
      append_identity(product->attributes.with("columns", weight().type().sizes()[0]), format);
      format += to_string(weight().type().dtype) + (product->inputs[3].node->is(Op::none) ? "" : " zeros");
    }
    return std::tuple(source().node->id, source().index, product->results[0].dtype, result->results[0].dtype,
                      bias.has_value(), gating == nullptr ? -1 : gating->id, format);
  }
};

/// Matrices side by side, stored by columns.
Tensor side_by_side(std::vector<Tensor> matrices, int64_t columns) {
  const std::optional<double> number = single_number(matrices[0]);
  if (number && std::ranges::all_of(matrices, [&](const Tensor& x) { return single_number(x) == number; }))
    return constant(matrices[0].graph(), *number, matrices[0].dtype())
        .broadcast_to({matrices[0].dim(0), columns});
  for (Tensor& x : matrices) x = x.transpose();
  return concat(matrices, 0).transpose();
}

class Merger {
 public:
  Merger(const Dataflow& dataflow, const std::unordered_set<const Variable*>& changing, bool merges_all)
      : dataflow_(dataflow),
        merges_all_(merges_all),
        nodes_(ancestors(dataflow.results())),
        is_fixed_(dataflow.graph->nodes.size()),
        readers_(is_fixed_.size()) {
    for (const Node* node : nodes_) {
      for (const Value& input : node->inputs) readers_[input.node->id].push_back(node);
      const bool may_be_fixed = node->variable ? !changing.contains(node->variable.get())
                                               : !node->is(Op::input) && node->op->tabulate == nullptr;
      is_fixed_[node->id] =
          may_be_fixed && std::ranges::all_of(node->inputs, [&](const Value& input) -> bool {
            return is_fixed_[input.node->id];
          });
    }
    for (const Value& result : dataflow.results()) readers_[result.node->id].push_back(nullptr);
  }

  Dataflow run() {
    std::map<decltype(Projection().kind()), std::vector<Projection>> families;
    for (const Node* node : nodes_) {
      if (const std::optional<Projection> found = projection_at(*node))
        families[found->kind()].push_back(*found);
    }
    std::erase_if(families, [](const auto& entry) { return entry.second.size() < 2; });
    if (families.empty()) return dataflow_;

    std::unordered_map<const Node*, const std::vector<Projection>*> family_of;
    for (const auto& [kind, family] : families) {
      for (const Projection& projection : family) family_of[projection.result] = &family;
    }
    // Every weight must be there when the first of its family is met.
    std::ranges::stable_partition(nodes_, [&](const Node* node) -> bool { return is_fixed_[node->id]; });
    Dataflow merged{.graph = std::make_shared<GraphData>(), .writes = dataflow_.writes};
    Replay replay(merged.graph);
    replay.run(nodes_, [&](const Node& node) -> Tensors {
      const auto family = family_of.find(&node);
      if (family == family_of.end()) return replay.copy(node);
      if (!slices_.contains(&node)) merge(*family->second, replay[family->second->front().source()], replay);
      return slices_.at(&node);
    });
    for (const Value& output : dataflow_.outputs) merged.outputs.push_back(value_of(replay[output]));
    for (Dataflow::Write& write : merged.writes) write.value = value_of(replay[write.value]);
    return merged;
  }

 private:
  /// The one node that reads `node`, if it is that operation.
  const Node* only_reader(const Node& node, Op op) const {
    const std::vector<const Node*>& readers = readers_[node.id];
    return readers.size() == 1 && readers[0] != nullptr && readers[0]->is(op) ? readers[0] : nullptr;
  }

  /// Whether all that is done with a result is to look at it another way. Other work would have been the
  /// product's epilogue, which is worth more than merging.
  bool is_only_viewed(const Node& node) const {
    return std::ranges::all_of(readers_[node.id],
                               [](const Node* reader) { return reader != nullptr && reader->op->window; });
  }

  /// The last multiplication that `node` reaches through activations alone, before another product.
  const Node* gating_of(const Node& node) const {
    constexpr int most_steps = 4;
    const Node *last = &node, *gating = nullptr;
    for (int step = 0; step < most_steps && !readers_[last->id].empty(); ++step) {
      last = readers_[last->id].back();
      if (last == nullptr || (last->op->kind != OpKind::elementwise && !last->is(Op::swish))) break;
      if (last->is(Op::multiply)) gating = last;
    }
    return gating;
  }

  std::optional<Projection> projection_at(const Node& node) const {
    const auto is_fixed = [&](const Value& input) -> bool { return is_fixed_[input.node->id]; };
    if ((!node.is(Op::matmul) && !(merges_all_ && node.is(Op::quantized_matmul))) || is_fixed_[node.id] ||
        !std::ranges::all_of(part(node.inputs, 1), is_fixed) || node.inputs[1].type().rank() != 2)
      return std::nullopt;
    Projection projection{&node, &node};
    if (projection.is_quantized()) return projection;
    if (const Node* cast = only_reader(node, Op::cast)) projection.result = cast;
    if (const Node* sum = only_reader(*projection.result, Op::add)) {
      const Value bias = sum->inputs[sum->inputs[0].node == projection.result ? 1 : 0];
      if (is_fixed_[bias.node->id] && bias.type().sizes() == Shape{projection.columns()})
        projection = {&node, sum, bias};
    }
    if (is_only_viewed(*projection.result)) return projection;
    projection.gating = merges_all_ ? gating_of(*projection.result) : nullptr;
    return projection.gating != nullptr ? std::optional(projection) : std::nullopt;
  }

  static Tensor merged_weight(const std::vector<Projection>& family, const Replay& replay) {
    const bool by_columns = family[0].gating != nullptr;
    std::vector<Tensor> weights;
    for (const Projection& projection : family)
      weights.push_back(by_columns ? replay[projection.weight()].transpose() : replay[projection.weight()]);
    return by_columns ? concat(weights, 0).contiguous().transpose() : concat(weights, 1);
  }

  /// With many rows, the gating is better done by an epilogue. The weights still merge, so that the plans for
  /// few rows share them.
  static bool stays_apart(const std::vector<Projection>& family, const Tensor& x) {
    constexpr int64_t many_rows = 256;
    return family[0].gating != nullptr && !family[0].is_quantized() &&
           count_in(x) >= many_rows * family[0].weight().type().sizes()[0];
  }

  static Tensor merged_product(const std::vector<Projection>& family, const Tensor& x, const Replay& replay) {
    const Node& first = *family[0].product;
    int64_t columns = 0;
    for (const Projection& projection : family) columns += projection.columns();
    const auto all = [&](int input) {
      std::vector<Tensor> operands;
      for (const Projection& projection : family)
        operands.push_back(replay[projection.product->inputs[input]]);
      return operands;
    };
    if (!family[0].is_quantized()) return matmul(x.to(first.results[0].dtype), merged_weight(family, replay));
    return apply(Op::quantized_matmul,
                 {x.reshape(first.inputs[0].type().shape), side_by_side(all(1), columns),
                  side_by_side(all(2), columns),
                  first.inputs[3].node->is(Op::none) ? Tensor() : side_by_side(all(3), columns)},
                 first.attributes.with("columns", columns));
  }

  void multiply_apart(const std::vector<Projection>& family, const Tensor& x, const Replay& replay) {
    const Tensor weights = merged_weight(family, replay);
    for (int64_t first = 0; const Projection& projection : family) {
      const Tensor product = matmul(x.to(projection.product->results[0].dtype),
                                    weights.slice(-1, {first, first + projection.columns()}))
                                 .to(projection.result->results[0].dtype);
      slices_[projection.result] = projection.bias ? product + replay[*projection.bias] : product;
      first += projection.columns();
    }
  }

  void merge(const std::vector<Projection>& family, const Tensor& x, const Replay& replay) {
    if (stays_apart(family, x)) return multiply_apart(family, x, replay);
    std::vector<Tensor> biases;
    for (const Projection& projection : family) {
      if (projection.bias) biases.push_back(replay[*projection.bias]);
    }
    Tensor all = merged_product(family, x, replay).to(family[0].result->results[0].dtype);
    if (!biases.empty()) all = all + concat(biases, 0);
    for (int64_t first = 0; const Projection& projection : family) {
      slices_[projection.result] = all.slice(-1, {first, first + projection.columns()});
      first += projection.columns();
    }
  }

  const Dataflow& dataflow_;
  bool merges_all_;
  std::vector<Node*> nodes_;
  /// By node. A result of the whole graph has a null reader.
  std::vector<bool> is_fixed_;
  std::vector<std::vector<const Node*>> readers_;
  std::unordered_map<const Node*, Tensor> slices_;
};

}  // namespace

Dataflow merge_projections(const Dataflow& dataflow, const std::unordered_set<const Variable*>& changing,
                           const Target& target) {
  return Merger(dataflow, changing, target.merges_all_projections()).run();
}

}  // namespace plait::detail
