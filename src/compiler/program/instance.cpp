#include "compiler/program/instance.hpp"

#include "ir/operation.hpp"

namespace plait::detail {
namespace {

/// Gives the form with numbers of each part of a program.
struct Instantiator {
  const Symbols::Values& values;

  template <class Open>
  auto operator()(const std::vector<Open>& list) const {
    std::vector<decltype((*this)(list[0]))> instances;
    instances.reserve(list.size());
    for (const Open& item : list) instances.push_back((*this)(item));
    return instances;
  }

  Window operator()(const OpenWindow& window) const {
    return {values(window.shape), values(window.strides), values(window.offset)};
  }
  BufferView operator()(const OpenView& view) const {
    return {view.buffer, view.dtype, (*this)(view.window)};
  }
  KernelAccess operator()(const OpenAccess& access) const {
    return {access.buffer, values(access.strides), values(access.offset), values(access.index_stride)};
  }
  Kernel operator()(const OpenKernel& kernel) const {
    return {values(kernel.shape), kernel.reduced_rank, kernel.columns_are_contiguous,
            (*this)(kernel.accesses), kernel.instructions};
  }

  Attributes operator()(const Attributes& open) const {
    Attributes attributes = open;
    for (const auto& [name, attribute] : open) {
      if (const auto* one = std::get_if<Length>(&attribute)) attributes.set(name, values(*one));
      if (const auto* list = std::get_if<Lengths>(&attribute)) attributes.set(name, values(*list));
      if (const auto* dims = std::get_if<Dims>(&attribute))
        attributes.set(name, Dims(values(Lengths(*dims))));
    }
    return attributes;
  }

  FusedStep operator()(const OpenFusedStep& step) const { return {(*this)(step.kernels)}; }
  ContractionStep::Factor operator()(const OpenContraction::Factor& factor) const {
    return {factor.buffer, values(factor.offset), (*this)(factor.batch), (*this)(factor.free),
            (*this)(factor.depth)};
  }
  ContractionStep operator()(const OpenContraction& step) const {
    return {.dtype = step.dtype,
            .a = (*this)(step.a),
            .b = (*this)(step.b),
            .packed_width = step.packed_width,
            .packing = step.packing,
            .form = step.form ? std::optional((*this)(*step.form)) : std::nullopt,
            .epilogue = (*this)(step.epilogue),
            .prologue = (*this)(step.prologue),
            .followers = (*this)(step.followers),
            .pair_distance = step.pair_distance};
  }
  /// Without its bodies.
  CallStep operator()(const OpenCall& step) const {
    return {step.op, (*this)(step.attributes), (*this)(step.inputs), (*this)(step.outputs), step.check};
  }
  Step operator()(const OpenStep& step) const {
    const auto instance = [&](const auto& work) -> decltype(Step::work) { return (*this)(work); };
    return {.work = step.like < 0 ? std::visit(instance, step.work) : FusedStep(),
            .reads = step.reads,
            .writes = step.writes,
            .can_fail = step.can_fail,
            .origin = step.origin,
            .like = step.like,
            .is_open = step.is_open};
  }

  Buffer operator()(const OpenProgram::OpenBuffer& buffer) const {
    return {buffer.role, buffer.index, static_cast<std::size_t>(values(buffer.bytes))};
  }
  Check operator()(const OpenProgram::OpenCheck& check) const {
    return {values(check.lowest), values(check.limit), check.noun, check.origin};
  }
  ArrayDescriptor operator()(const TensorType& type) const { return {type.dtype, values(type.lengths())}; }
};

}  // namespace

Step instantiate(const OpenStep& open, const Symbols::Values& values) { return Instantiator{values}(open); }

std::optional<Program> instantiate(const OpenProgram& open, const Symbols::Values& values,
                                   const Target& target) {
  const Instantiator instance{values};
  Program program{.buffers = instance(open.buffers),
                  .checks = instance(open.checks),
                  .outputs = instance(open.outputs),
                  .weights = open.weights,
                  .shape_outputs = open.shape_outputs,
                  .caches = open.caches,
                  .cache_length = values(open.cache_length)};
  program.appends_in_place =
      open.cache_copies != 0 &&
      program.outputs[open.caches[0].output].shape[open.caches[0].axis] == values(open.offered_room);
  const int skipped = program.appends_in_place ? open.cache_copies : 0;
  const auto steps = std::span(open.steps).subspan(skipped);
  program.steps.reserve(steps.size());
  for (const OpenStep& step : steps)
    program.steps.emplace_back(instance(step)).like -= step.like < 0 ? 0 : skipped;
  if (!values.fit()) return std::nullopt;
  for (const auto& [op, attributes] : open.tables)
    program.tables.push_back(op->tabulate(instance(attributes)));
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const auto* call = std::get_if<OpenCall>(&steps[i].work);
    if (call == nullptr) continue;
    for (const std::shared_ptr<const OpenProgram>& body : call->bodies) {
      std::optional<Program> own = instantiate(*body, values, target);
      if (!own) return std::nullopt;
      std::get<CallStep>(program.steps[i].work).bodies.push_back(std::make_shared<Program>(*std::move(own)));
    }
  }
  plan_memory(program, target);
  return program;
}

}  // namespace plait::detail
