// Nodes are visited from last to first. Each joins the earliest group that reads it, or starts a group. All
// other readers then run later, so no cycle can form. Only light values are computed twice.
#include "compiler/schedule/fusion.hpp"

#include <algorithm>

#include "compiler/schedule/traits.hpp"
#include "core/process/cancellation.hpp"
#include "ops/build.hpp"

namespace plait::detail {
namespace {

/// Bounds the registers, tile buffers and compile time of one kernel.
constexpr std::size_t most_members = 96;
constexpr std::size_t most_axes = 12;

struct Use {
  int group;
  int read;
};

void split_axis(OpenWindow& window, const AxisSplit& split) {
  window.shape[split.axis] /= split.length;
  window.shape.insert(window.shape.begin() + split.axis + 1, split.length);
  window.strides.insert(window.strides.begin() + split.axis, window.strides[split.axis] * split.length);
}

bool same_positions(const OpenWindow& a, const OpenWindow& b) { return a.coalesced() == b.coalesced(); }

void for_each_window(Group& group, const std::function<void(OpenWindow&)>& visit) {
  for (Read& read : group.reads) {
    if (!read.from_memory) visit(read.window);
  }
  for (Member& member : group.members) {
    visit(member.position);
    if (member.node->op->kind == OpKind::gather) visit(member.source);
  }
}

/// A composition, and the cuts of the space that it needs.
struct Fit {
  OpenWindow window;
  std::vector<AxisSplit> splits;

  void apply_to(Group& group) const {
    for (const AxisSplit& split : splits) {
      for_each_window(group, [&](OpenWindow& other) { split_axis(other, split); });
      group.is_reduced.insert(group.is_reduced.begin() + split.axis, group.is_reduced[split.axis]);
    }
    group.space = window.shape;
  }
};

std::optional<Fit> fit(OpenWindow outer, const OpenWindow& inner) {
  std::vector<AxisSplit> splits;
  while (true) {
    if (std::optional<OpenWindow> composed = compose(outer, inner)) return Fit{*std::move(composed), splits};
    const std::optional<AxisSplit> split = split_to_compose(outer, inner);
    if (!split || outer.shape.size() >= most_axes) return std::nullopt;
    split_axis(outer, *split);
    splits.push_back(*split);
  }
}

/// How a group's space covers a value.
struct Coverage {
  /// The axes along which the same element comes again.
  std::vector<bool> repeats;
  Length repeat_count = 1;
  bool is_otherwise_injective = false;
  bool is_complete = false;

  Coverage(const OpenWindow& position, const Length& size) {
    OpenWindow distinct = position;
    for (std::size_t axis = 0; axis < position.shape.size(); ++axis) {
      repeats.push_back(position.strides[axis] == 0 && position.shape[axis] != 1);
      if (repeats.back()) repeat_count *= std::exchange(distinct.shape[axis], 1);
    }
    is_otherwise_injective = distinct.is_injective();
    is_complete = is_otherwise_injective && distinct.size() == size;
  }
};

/// Whether rows along the axes that `repeats` marks would lie along memory where the group reads them, and
/// across it where it stores them. Long ones are then stored an element to a cache line.
bool turns_rows(const Group& group, const std::vector<bool>& repeats) {
  const auto runs_along_rows = [&](const Member& member) {
    for (std::size_t axis = 0; axis < repeats.size(); ++axis) {
      if (repeats[axis] && member.position.strides[axis] == 1) return true;
    }
    return false;
  };
  return !runs_along_rows(group.members[0]) && std::ranges::any_of(group.members, runs_along_rows);
}

bool sums_columns(const Group& group, const OpenWindow& position) {
  for (std::size_t axis = 0; axis < group.space.size(); ++axis) {
    if (position.strides[axis] == 1 && group.space[axis] != 1)
      return group.reduces() && !group.is_reduced[axis];
  }
  return false;
}

OpenWindow gather_source(const Node& node) {
  const int64_t axis = node.attributes.integer("axis");
  OpenWindow source = OpenWindow::dense(node.inputs[0].type().lengths());
  source.shape[axis] = 1;
  return source.broadcast(node.results[0].lengths());
}

class Fuser {
 public:
  Fuser(const Dataflow& dataflow, const Target& target)
      : target_(target),
        nodes_(ancestors(dataflow.results())),
        uses_(dataflow.graph->nodes.size()),
        traits_(find_traits(nodes_, uses_.size())) {
    for (const Value& result : dataflow.results()) results_.insert(result.node);
    for (const Dataflow::Write& write : dataflow.writes) {
      const Node* node = write.value.node;
      while (committed_.insert(node).second && node->op->kind == OpKind::update) node = node->inputs[0].node;
    }
  }

  std::vector<Group> run() {
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      check_cancelled();
      place(**node);
    }
    return in_running_order();
  }

 private:
  Read& read_at(const Use& use) { return groups_[use.group].reads[use.read]; }

  void place(Node& node) {
    const OpKind kind = node.op->kind;
    if (kind == OpKind::source) return;
    if (!target_.optimizes() || kind == OpKind::composite || kind == OpKind::kernel) return start_call(node);
    std::vector<Use>& uses = uses_[node.id];
    if (kind == OpKind::view) std::erase_if(uses, [&](const Use& use) { return look_through(node, use); });
    if (kind == OpKind::iota) std::erase_if(uses, [&](const Use& use) { return !read_at(use).from_memory; });
    if (uses.empty() && !results_.contains(&node)) return;
    if (kind == OpKind::elementwise && traits_[node.id].is_light() && join_every_reader(node)) return;
    const bool may_join =
        kind != OpKind::view && kind != OpKind::iota && kind != OpKind::update && !node.is(Op::contiguous);
    const bool has_joined = may_join && ((!uses.empty() && join_earliest_reader(node)) || join_sibling(node));
    if (!has_joined) start_group(node);
  }

  /// Makes a use of a view a use of what is behind it.
  bool look_through(const Node& view, const Use& use) {
    Read& read = read_at(use);
    const std::optional<Fit> fitted = fit(read.window, window_of(view));
    if (!fitted || (read.from_memory && !fitted->splits.empty())) return false;
    if (read.needs_dense && !fitted->window.is_whole(view.inputs[0].type().count())) return false;
    if (!read.from_memory) fitted->apply_to(groups_[use.group]);
    read.value = view.inputs[0];
    read.window = fitted->window;
    uses_[read.value.node->id].push_back(use);
    return true;
  }

  void add_read(int group, Read read) {
    Group& reader = groups_[group];
    const int index = static_cast<int>(reader.reads.size());
    uses_[read.value.node->id].push_back({group, index});
    reader.members.back().reads.push_back(index);
    reader.reads.push_back(std::move(read));
  }

  void read_from_memory(int group, const Value& value, bool needs_dense) {
    add_read(group, {value, OpenWindow::dense(value.type().lengths()), true, needs_dense});
  }

  void start_call(Node& node) {
    groups_.push_back({.is_call = true, .members = {{.node = &node, .result = {&node}}}});
    const bool needs_dense = !node.op->takes_strides;
    for (const Value& input : node.inputs)
      read_from_memory(static_cast<int>(groups_.size()) - 1, input, needs_dense);
  }

  void start_group(Node& node) {
    const bool is_update = node.op->kind == OpKind::update;
    const Lengths space = is_update ? node.inputs[1].type().lengths() : node.results[0].lengths();
    const int index = static_cast<int>(groups_.size());
    groups_.push_back({.space = space,
                       .is_reduced = std::vector<bool>(space.size()),
                       .commits = committed_.contains(&node)});
    if (node.op->kind == OpKind::reduce) {
      // Over the operand's own axes no composition can fail.
      Group& group = groups_.back();
      const Ints axes = reduced_axes(node);
      group.space = node.inputs[0].type().lengths();
      group.is_reduced.assign(group.space.size(), false);
      Lengths kept = group.space;
      for (const int64_t axis : axes) group.is_reduced[axis] = std::exchange(kept[axis], 1) > 1;
      return add_member(index, node, OpenWindow::dense(kept).broadcast(group.space),
                        OpenWindow::dense(group.space), true);
    }
    const OpenWindow whole = OpenWindow::dense(space);
    const OpenWindow operand = node.op->kind == OpKind::view     ? window_of(node)
                               : node.op->kind == OpKind::gather ? gather_source(node)
                                                                 : whole;
    add_member(index, node, is_update ? window_of(node) : whole, operand, true);
  }

  /// `operand` is where the first operand is read, or for an update the value.
  void add_member(int index, Node& node, const OpenWindow& position, const OpenWindow& operand,
                  bool is_stored) {
    Group& group = groups_[index];
    group.members.push_back({.node = &node, .result = {&node}, .position = position, .is_stored = is_stored});
    switch (node.op->kind) {
      case OpKind::contract:
        group.has_contraction = true;
        for (const Value& input : node.inputs) read_from_memory(index, input, !node.op->takes_strides);
        break;
      case OpKind::gather:
        group.members.back().source = operand;
        read_from_memory(index, node.inputs[0], true);
        add_read(index, {node.inputs[1], position});
        break;
      case OpKind::update:
        read_from_memory(index, node.inputs[0], false);
        add_read(index, {node.inputs[1], operand});
        if (node.inputs.size() > 2)
          add_read(
              index,
              {.value = node.inputs[2], .window = OpenWindow{}.broadcast(group.space), .is_offset = true});
        break;
      default:
        for (const Value& input : node.inputs) add_read(index, {input, operand});
    }
  }

  /// Has each reader make the value for itself, if there are several and all can.
  bool join_every_reader(Node& node) {
    const std::vector<Use> uses = uses_[node.id];
    const auto are_alike = [&](const Use& a, const Use& b) {
      return a.group == b.group && same_positions(read_at(a).window, read_at(b).window);
    };
    const auto can_make_it = [&](const Use& use) {
      const Read& read = read_at(use);
      return !read.from_memory && !read.is_offset && groups_[use.group].members.size() < most_members;
    };
    if (results_.contains(&node) || !std::ranges::all_of(uses, can_make_it) ||
        std::ranges::all_of(uses, [&](const Use& use) { return are_alike(use, uses[0]); }))
      return false;
    for (const Use& use : uses) {
      const Use& first = *std::ranges::find_if(uses, [&](const Use& other) { return are_alike(use, other); });
      const auto members = static_cast<int>(groups_[use.group].members.size());
      read_at(use).member = &first == &use ? members : read_at(first).member;
      const OpenWindow position = read_at(use).window;
      if (&first == &use) add_member(use.group, node, position, position, false);
    }
    return true;
  }

  bool join_earliest_reader(Node& node) {
    const std::vector<Use> uses = uses_[node.id];
    const Use first = std::ranges::max(uses, {}, &Use::group);
    Group& group = groups_[first.group];
    bool is_stored = results_.contains(&node);
    for (const Use& use : uses) {
      is_stored |= use.group != first.group;
      const bool agrees = !read_at(use).from_memory && !read_at(use).is_offset &&
                          same_positions(read_at(use).window, read_at(first).window);
      if (use.group == first.group && !agrees) return false;
    }
    if (group.members.size() >= most_members) return false;
    // A group that writes a variable stays elementwise and infallible, so that it can do so in place.
    const bool is_plain = node.op->kind == OpKind::elementwise && node.op->scalar != ScalarOp::checked_index;
    if (group.commits && !is_plain && node.op->kind != OpKind::gather) return false;

    const OpenWindow& position = read_at(first).window;
    const Coverage coverage(position, node.results[0].count());
    if (is_stored && !coverage.is_complete) return false;
    const std::optional<OpenWindow> operand =
        node.op->kind == OpKind::reduce     ? admit_reduction(group, node, position, coverage)
        : node.op->kind == OpKind::contract ? admit_contraction(group, node, position, coverage)
                                            : admit_elementwise(group, node, position, coverage, is_stored);
    if (!operand) return false;
    for (const Use& use : uses) {
      if (use.group == first.group) read_at(use).member = static_cast<int>(group.members.size());
    }
    add_member(first.group, node, OpenWindow(read_at(first).window), *operand, is_stored);
    return true;
  }

  /// Joins the next group to run if both are plain elementwise work on one operand, which is then read once.
  bool join_sibling(Node& node) {
    if (groups_.empty() || node.op->kind != OpKind::elementwise || committed_.contains(&node) ||
        traits_[node.id].row_length > 1)
      return false;
    const int index = static_cast<int>(groups_.size()) - 1;
    const Group& group = groups_.back();
    if (group.is_call || group.commits || group.has_contraction || group.reduces() ||
        group.members.size() >= most_members || group.members[0].node->op->kind != OpKind::elementwise ||
        std::ranges::count(uses_[node.id], index, &Use::group) != 0) {
      return false;
    }
    const auto is_shared = [&](const Read& read) {
      return !read.from_memory && contains(node.inputs, read.value) &&
             read.value.node->op->kind != OpKind::view && read.window.is_whole(node.results[0].count());
    };
    if (std::ranges::none_of(group.reads, is_shared)) return false;
    const OpenWindow whole = OpenWindow::dense(group.space);
    add_member(index, node, whole, whole, true);
    return true;
  }

  // Each of these reshapes the group for the node and gives the window of its operand, or changes nothing.

  std::optional<OpenWindow> admit_elementwise(Group& group, const Node& node, const OpenWindow& position,
                                              const Coverage& coverage, bool is_stored) const {
    const Length row_length = traits_[node.id].row_length;
    const bool is_per_element = coverage.repeat_count == 1;
    // A value that comes from a reduction is left to start a group that the reduction can join.
    if (is_per_element && row_length > 1 && (group.reduces() || group.has_contraction)) return std::nullopt;
    // So is one that takes its rows' statistics, as a norm's gradient does, rather than join a sum of
    // columns.
    if (is_stored && traits_[node.id].reads_row_statistics && sums_columns(group, position))
      return std::nullopt;
    // A layer's result that is stored anyway is left to its product, and only read for a mean over pixels.
    if (is_stored && traits_[node.id].ends_layer && target_.has_cheap_epilogues() &&
        sums_columns(group, position))
      return std::nullopt;
    const bool starts_rows = !is_per_element && row_length == coverage.repeat_count && !group.reduces() &&
                             !group.has_contraction && !group.commits &&
                             (!turns_rows(group, coverage.repeats) || is_small(row_length, 1024));
    const bool is_computed_once = coverage.is_otherwise_injective &&
                                  (is_per_element || starts_rows || coverage.repeats == group.is_reduced);
    const bool is_cheap = node.op->kind == OpKind::elementwise &&
                          (node.op->scalar == ScalarOp::cast || node.op->scalar == ScalarOp::checked_index);
    if (!is_computed_once && (is_stored || !is_cheap)) return std::nullopt;

    const std::optional<Fit> fitted =
        node.op->kind == OpKind::gather ? fit(position, gather_source(node)) : Fit{position, {}};
    if (!fitted) return std::nullopt;
    if (is_computed_once && starts_rows) group.is_reduced = coverage.repeats;
    fitted->apply_to(group);
    return fitted->window;
  }

  static std::optional<OpenWindow> admit_reduction(Group& group, const Node& node, OpenWindow position,
                                                   const Coverage& coverage) {
    const Lengths shape = node.inputs[0].type().lengths();
    const Length extent = element_count(shape) / node.results[0].count();
    const bool adds_axis = coverage.repeat_count == 1;
    if (group.has_contraction || !coverage.is_otherwise_injective ||
        (!adds_axis && coverage.repeat_count != extent) ||
        (group.reduces() && coverage.repeats != group.is_reduced)) {
      return std::nullopt;
    }
    const auto add_axis = [&](OpenWindow& window) {
      window.shape.push_back(extent);
      window.strides.push_back(0);
    };
    std::vector<bool> is_reduced = coverage.repeats;
    if (adds_axis) {
      add_axis(position);
      is_reduced.push_back(true);
    }
    // With the reduced axes moved last, the operand's element is `extent * position` plus the place in the
    // row.
    position.offset *= extent;
    Length step = 1;
    for (auto axis = position.shape.size(); axis-- > 0;) {
      position.strides[axis] = is_reduced[axis] ? std::exchange(step, step * position.shape[axis])
                                                : position.strides[axis] * extent;
    }
    const Ints axes = reduced_axes(node);
    Ints kept = sequence(0, std::ssize(shape));
    std::erase_if(kept, [&](int64_t axis) { return contains(axes, axis); });
    const std::optional<Fit> fitted = fit(position, OpenWindow::dense(shape).permuted(joined(kept, axes)));
    if (!fitted) return std::nullopt;
    if (adds_axis) for_each_window(group, add_axis);
    group.is_reduced = is_reduced;
    fitted->apply_to(group);
    return fitted->window;
  }

  std::optional<OpenWindow> admit_contraction(const Group& group, const Node& node,
                                              const OpenWindow& position, const Coverage& coverage) const {
    if (group.has_contraction || group.reduces() || coverage.repeat_count != 1 || !coverage.is_complete ||
        position.offset != 0)
      return std::nullopt;
    return target_.fuses_epilogue(node.results[0].dtype) ? std::optional(position) : std::nullopt;
  }

  /// Writes that nothing else waits for go last: after every check, and next to each other.
  std::vector<Group> in_running_order() {
    std::vector<bool> goes_last(groups_.size());
    for (int index = 0; index < std::ssize(groups_); ++index) {
      goes_last[index] =
          groups_[index].commits && std::ranges::all_of(groups_[index].members, [&](const Member& member) {
            return !member.is_stored || std::ranges::all_of(uses_[member.node->id], [&](const Use& use) {
              return use.group == index || goes_last[use.group];
            });
          });
    }
    std::vector<Group> ordered;
    for (const bool last : {false, true}) {
      for (auto index = groups_.size(); index-- > 0;) {
        if (goes_last[index] == last) ordered.push_back(std::move(groups_[index]));
      }
    }
    return ordered;
  }

  const Target& target_;
  std::vector<Node*> nodes_;
  std::vector<std::vector<Use>> uses_;
  std::vector<Traits> traits_;
  std::unordered_set<const Node*> results_;
  std::unordered_set<const Node*> committed_;
  std::vector<Group> groups_;
};

/// Whether an update done in place could overwrite elements of its base before the same step reads them.
bool reads_across_its_store(const Group& group) {
  const Member& root = group.members[0];
  if (group.is_call || root.node->op->kind != OpKind::update) return false;
  const Read& base = group.reads[root.reads[0]];
  const bool is_simple = !group.reduces() && !group.has_contraction && root.reads.size() == 2;
  return base.window.is_whole(base.value.type().count()) && !base.value.node->is(Op::constant) &&
         std::ranges::any_of(group.reads, [&](const Read& read) {
           const bool is_same_element =
               is_simple && !read.from_memory && same_positions(read.window, root.position);
           return &read != &base && read.value == base.value && !is_same_element;
         });
}

/// Cuts an update's group in two: the first stores the new elements densely, and the second moves them in.
Group detach_update(Group& group, const GraphRef& graph) {
  Member& root = group.members[0];
  const Node& update = *root.node;
  const auto stage = [&](const TensorType& type) {
    return value_of(
        append_node(graph, {.op = &find_op(Op::copy), .results = {type}, .origin = update.origin})[0]);
  };
  const Lengths shape = update.inputs[1].type().lengths();
  const Value staged = stage(update.inputs[1].type());
  Group second{.space = shape, .is_reduced = std::vector<bool>(shape.size()), .commits = group.commits};
  second.members = {{.node = &update,
                     .result = root.result,
                     .position = window_of(update),
                     .reads = {0, 1},
                     .is_stored = true}};
  second.reads = {group.reads[root.reads[0]], {staged, OpenWindow::dense(shape)}};
  if (root.reads.size() > 2) {
    second.members[0].reads.push_back(2);
    second.reads.push_back({group.reads[root.reads[2]].value,
                            OpenWindow{{}, {}, group.reads[root.reads[2]].window.offset}.broadcast(shape)});
  }
  // The space began as the value's shape. It has only been cut since, or grown by an axis to reduce.
  Lengths distinct = group.space;
  for (std::size_t axis = 0; axis < distinct.size(); ++axis) {
    if (root.position.strides[axis] == 0) distinct[axis] = 1;
  }
  root = {.node = staged.node,
          .result = staged,
          .position = OpenWindow::dense(distinct).broadcast(group.space),
          .reads = {root.reads[1]},
          .is_stored = true};
  return second;
}

}  // namespace

std::vector<Group> fuse(const Dataflow& dataflow, const Target& target) {
  std::vector<Group> groups;
  for (Group& group : Fuser(dataflow, target).run()) {
    groups.push_back(std::move(group));
    if (reads_across_its_store(groups.back())) groups.push_back(detach_update(groups.back(), dataflow.graph));
  }
  return groups;
}

}  // namespace plait::detail
