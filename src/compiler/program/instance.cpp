#include "compiler/program/instance.hpp"

#include "ir/operation.hpp"

namespace plait::detail {
namespace {

/// Copies each part of a program to its form with numbers, and lists the places that lengths must fill.
struct Outliner {
  std::vector<Blank>& blanks;
  int step = -1;

  void operator()(const Length& length, int64_t& number) const {
    number = length.sample();
    if (!length.is_plain()) blanks.push_back({.number = &number, .length = length, .step = step});
  }
  void operator()(const Attributes& open, Attributes& attributes) const {
    attributes = open;
    blanks.push_back({.attributes = &attributes, .open_attributes = &open, .step = step});
  }
  template <class Open, class Item>
  void operator()(const std::vector<Open>& open, std::vector<Item>& list) const {
    list.resize(open.size());
    for (std::size_t i = 0; i < open.size(); ++i) (*this)(open[i], list[i]);
  }

  void operator()(const OpenWindow& open, Window& window) const {
    (*this)(open.shape, window.shape);
    (*this)(open.strides, window.strides);
    (*this)(open.offset, window.offset);
  }
  void operator()(const OpenView& open, BufferView& view) const {
    view = {open.buffer, open.dtype};
    (*this)(open.window, view.window);
  }
  void operator()(const OpenAccess& open, KernelAccess& access) const {
    access.buffer = open.buffer;
    (*this)(open.strides, access.strides);
    (*this)(open.offset, access.offset);
    (*this)(open.index_stride, access.index_stride);
  }
  void operator()(const OpenKernel& open, Kernel& kernel) const {
    kernel = {{}, open.reduced_rank, open.columns_are_contiguous, {}, open.instructions};
    (*this)(open.shape, kernel.shape);
    (*this)(open.accesses, kernel.accesses);
  }
  void operator()(const OpenContraction::Factor& open, ContractionStep::Factor& factor) const {
    factor.buffer = open.buffer;
    (*this)(open.offset, factor.offset);
    (*this)(open.batch, factor.batch);
    (*this)(open.free, factor.free);
    (*this)(open.depth, factor.depth);
  }

  using Work = decltype(Step::work);
  void operator()(const OpenFusedStep& open, Work& work) const {
    (*this)(open.kernels, work.emplace<FusedStep>().kernels);
  }
  void operator()(const OpenContraction& open, Work& work) const {
    ContractionStep& product = work.emplace<ContractionStep>();
    product.dtype = open.dtype;
    product.packed_width = open.packed_width;
    product.packing = open.packing;
    product.pair_distance = open.pair_distance;
    (*this)(open.a, product.a);
    (*this)(open.b, product.b);
    if (open.form) (*this)(*open.form, product.form.emplace());
    (*this)(open.epilogue, product.epilogue);
    (*this)(open.prologue, product.prologue);
    (*this)(open.followers, product.followers);
  }
  /// Without its bodies.
  void operator()(const OpenCall& open, Work& work) const {
    CallStep& call = work.emplace<CallStep>();
    call.op = open.op;
    call.check = open.check;
    (*this)(open.attributes, call.attributes);
    (*this)(open.inputs, call.inputs);
    (*this)(open.outputs, call.outputs);
  }
  void operator()(const OpenStep& open, Step& instance) const {
    instance.reads = open.reads;
    instance.writes = open.writes;
    instance.can_fail = open.can_fail;
    instance.origin = open.origin;
    instance.like = open.like;
    instance.is_open = open.is_open;
    if (open.like < 0) std::visit([&](const auto& work) { (*this)(work, instance.work); }, open.work);
  }

  void operator()(const OpenProgram::OpenCheck& open, Check& check) const {
    check = {.noun = open.noun, .origin = open.origin};
    (*this)(open.lowest, check.lowest);
    (*this)(open.limit, check.limit);
  }
};

/// Whether it may have changed any.
bool fill_attributes(const Attributes& open, const Symbols::Values& values, Attributes& attributes) {
  bool has_set = false;
  const auto set = [&](const std::string& name, Attribute value) {
    attributes.set(name, std::move(value));
    has_set = true;
  };
  for (const auto& [name, attribute] : open) {
    if (const auto* one = std::get_if<Length>(&attribute)) set(name, values(*one));
    if (const auto* list = std::get_if<Lengths>(&attribute)) set(name, values(*list));
    if (const auto* dims = std::get_if<Dims>(&attribute)) set(name, Dims(values(Lengths(*dims))));
  }
  return has_set;
}

/// The same.
bool fill_blank(const Blank& blank, const Symbols::Values& values) {
  if (blank.number == nullptr) return fill_attributes(*blank.open_attributes, values, *blank.attributes);
  const int64_t number = values(blank.length);
  return std::exchange(*blank.number, number) != number;
}

}  // namespace

void Instance::outline(const OpenProgram& open, bool appends_in_place) {
  blanks_.clear();
  calls_with_bodies_.clear();
  program = {.weights = open.weights,
             .shape_outputs = open.shape_outputs,
             .caches = open.caches,
             .appends_in_place = appends_in_place};
  Outliner{blanks_}(open.checks, program.checks);
  const int skipped = appends_in_place ? open.cache_copies : 0;
  program.steps.resize(open.steps.size() - skipped);
  for (int index = 0; Step & step : program.steps) {
    Outliner{blanks_, index}(open.steps[skipped + index], step);
    if (step.like >= 0) step.like -= skipped;
    const auto* call = std::get_if<OpenCall>(&open.steps[skipped + index].work);
    if (call != nullptr && !call->bodies.empty())
      calls_with_bodies_.emplace_back(call, &std::get<CallStep>(step.work));
    ++index;
  }
}

bool Instance::fill(const OpenProgram& open, const Symbols::Values& values, const Target& target) {
  std::vector<ArrayDescriptor> outputs;
  outputs.reserve(open.outputs.size());
  for (const TensorType& type : open.outputs) outputs.push_back({type.dtype, values(type.lengths())});
  const bool appends_in_place =
      open.cache_copies != 0 &&
      outputs[open.caches[0].output].shape[open.caches[0].axis] == values(open.offered_room);
  if (!program.weights || program.appends_in_place != appends_in_place) outline(open, appends_in_place);
  program.outputs = std::move(outputs);
  program.cache_length = values(open.cache_length);
  program.buffers.clear();
  program.buffers.reserve(open.buffers.size() + open.steps.size());
  for (const auto& [role, index, bytes] : open.buffers)
    program.buffers.push_back({role, index, static_cast<std::size_t>(values(bytes))});

  if (!target.drafts_from_step_alone()) program.drafts.clear();
  program.drafts.resize(program.steps.size());
  for (const Blank& blank : blanks_) {
    if (fill_blank(blank, values) && blank.step >= 0) program.drafts[blank.step].reset();
  }
  if (!values.fit()) return false;

  program.tables.clear();
  for (const auto& [op, open_attributes] : open.tables) {
    Attributes attributes = open_attributes;
    fill_attributes(open_attributes, values, attributes);
    program.tables.push_back(op->tabulate(attributes));
  }
  for (const auto& [open_call, call] : calls_with_bodies_) {
    call->bodies.clear();
    for (const std::shared_ptr<const OpenProgram>& body : open_call->bodies) {
      std::optional<Program> own = instantiate(*body, values, target);
      if (!own) return false;
      call->bodies.push_back(std::make_shared<Program>(*std::move(own)));
    }
  }
  plan_memory(program, target);
  return true;
}

std::optional<Program> instantiate(const OpenProgram& open, const Symbols::Values& values,
                                   const Target& target) {
  Instance instance;
  return instance.fill(open, values, target) ? std::optional(std::move(instance.program)) : std::nullopt;
}

Step instantiate(const OpenStep& open) {
  Step step;
  std::vector<Blank> blanks;
  Outliner{blanks}(open, step);
  for (const Blank& blank : blanks) fill_blank(blank, {});
  return step;
}

}  // namespace plait::detail
