// Most of a model's steps repeat from layer to layer. What a back end works out for one serves the others.
#include "compiler/schedule/collectives.hpp"
#include "compiler/schedule/fusion.hpp"

namespace plait::detail {
namespace {

/// Bytes that are equal only for steps which differ in nothing but the numbers of their buffers.
class Signer {
 public:
  /// `kinds` tells, by buffer, what else a back end may go by.
  Signer(const OpenStep& step, const std::vector<int>& kinds) : buffers_(joined(step.reads, step.writes)) {
    add(step.work.index(), step.reads.size(), step.is_open);
    for (const int buffer : buffers_) {
      add_buffer(buffer);
      add(kinds[buffer]);
    }
    std::visit([&](const auto& work) { add(work); }, step.work);
  }

  std::string key;

 private:
  template <class Plain>
    requires std::is_arithmetic_v<Plain> || std::is_enum_v<Plain>
  void add(Plain value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <class Item>
  void add(const std::vector<Item>& list) {
    add(list.size());
    for (const Item& item : list) add(item);
  }
  template <class... Parts>
    requires(sizeof...(Parts) > 1)
  void add(const Parts&... parts) {
    (add(parts), ...);
  }
  void add_buffer(int buffer) { add(std::ranges::find(buffers_, buffer) - buffers_.begin()); }

  void add(const Length& length) { length.append_identity(key); }
  void add(const OpenWindow& window) { add(window.shape, window.strides, window.offset); }
  void add(const OpenView& view) {
    add_buffer(view.buffer);
    add(view.dtype, view.window);
  }
  void add(const OpenAccess& access) {
    add_buffer(access.buffer);
    add(access.strides, access.offset, access.index_stride);
  }
  void add(const Instruction& code) {
    add(code.kind, code.op, code.dtype, code.operands[0], code.operands[1], code.operands[2], code.access,
        code.check, code.per_row);
    std::visit([&](auto number) { add(number); }, code.constant);
  }
  void add(const OpenKernel& kernel) {
    add(kernel.shape, kernel.reduced_rank, kernel.columns_are_contiguous, kernel.accesses,
        kernel.instructions);
  }
  void add(const OpenFusedStep& step) { add(step.kernels); }
  void add(const OpenContraction::Factor& factor) {
    add_buffer(factor.buffer);
    add(factor.offset, factor.batch, factor.free, factor.depth);
  }
  void add(const OpenContraction& step) {
    add(step.dtype, step.a, step.b, step.packed_width, step.epilogue, step.prologue, step.followers);
    if (step.packing) append_identity(*step.packing, key);
    if (step.form) append_identity(*step.form, key);
  }
  void add(const OpenCall& step) {
    add(step.op->id, step.inputs, step.outputs);
    append_identity(step.attributes, key);
  }

  std::vector<int> buffers_;
};

}  // namespace

void find_like_steps(OpenProgram& program) {
  std::vector<int> kinds(program.buffers.size());
  for (const OpenStep& step : program.steps) {
    for (const int buffer : step.writes)
      kinds[buffer] = program.buffers[buffer].role == Buffer::Role::variable ? 2 : 1;
  }
  std::unordered_map<std::string, int> first_of_kind;
  for (int index = 0; index < std::ssize(program.steps); ++index) {
    OpenStep& step = program.steps[index];
    const auto* fused = std::get_if<OpenFusedStep>(&step.work);
    if (index == program.cache_copies) first_of_kind.clear();
    if (step.can_fail || is_collective(step) || (fused != nullptr && fused->kernels.size() > 1)) continue;
    const auto [entry, is_new] = first_of_kind.try_emplace(Signer(step, kinds).key, index);
    if (!is_new) step.like = entry->second;
  }
}

}  // namespace plait::detail
