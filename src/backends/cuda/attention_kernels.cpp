// The launches of `kernels/attention.cu` and `kernels/attention_tiles.cu`.
#include <algorithm>

#include "backends/cuda/attention.hpp"
#include "backends/cuda/instructions.hpp"

namespace plait::detail::cuda {
namespace {

using namespace attend;

constexpr int64_t block_threads = 128;
/// The rows that a block owns on the tensor cores.
constexpr int64_t tile = 64;
constexpr int64_t facts_bytes = 16;

/// Writes a step's operands, for a kernel in which `batch` is defined.
class AttentionWriter {
 public:
  AttentionWriter(const CallStep& step, const StepContext& context)
      : step_(step), scratch_(context.scratch), part_keys_(keys()) {
    // Joining parts takes a second launch, which a few hundred keys do not pay for.
    if (step.op->name != "attend" || keys() <= (block_queries() == 1 ? 4 : 8) * tile) return;
    const int64_t wanted_blocks = int64_t{context.hardware.processors} * (block_queries() == 1 ? 8 : 2);
    const int64_t parts = std::min(wanted_blocks / (batches() * query_tiles()), keys() / (2 * tile));
    part_keys_ = round_up(ceil_div(keys(), std::clamp<int64_t>(parts, 1, 64)), tile);
  }

  Launches forward() const {
    if (parts() == 1) return {{attention()}};
    return {{attention(), join_parts()}, batches() * parts() * part_size() * bytes_in(f32)};
  }
  Launches backward() const {
    return {{gradients(false), gradients(true)}, batches() * queries() * facts_bytes};
  }

 private:
  const Shape& shape(Input input) const { return step_.inputs[input].window.shape; }
  int64_t batch_rank() const { return std::ssize(shape(q)) - 2; }
  int64_t batches() const { return element_count(part(shape(q), 0, batch_rank())); }
  int64_t queries() const { return rows_of(shape(q)); }
  int64_t keys() const { return rows_of(shape(k)); }
  int64_t key_width() const { return shape(k).back(); }
  int64_t value_width() const { return shape(v).back(); }
  int64_t block_queries() const { return attends_by_row(step_.inputs[q].dtype, queries()) ? 1 : tile; }
  int64_t query_tiles() const { return ceil_div(queries(), block_queries()); }
  int64_t parts() const { return ceil_div(keys(), part_keys_); }
  int64_t part_size() const { return queries() * (value_width() + 2); }
  /// Of a `TilePair`.
  unsigned tile_bytes(int64_t rows) const {
    return static_cast<unsigned>(2 * rows * (round_up(key_width(), 16) + round_up(value_width(), 16) + 16));
  }

  KernelWriter start(std::string name) const {
    int64_t largest = batches() * std::max({parts() * part_size(), queries() * key_width(),
                                            keys() * std::max(key_width(), value_width())});
    for (const BufferView& input : step_.inputs) {
      if (input.buffer >= 0) largest = std::max(largest, reach(input.window.shape, input.window.strides));
    }
    KernelWriter out(std::move(name), "attention_tiles.cu", largest);
    out.declare(format(
        "struct Plan {{\nusing T = {};\nstatic constexpr int key_width = {}, value_width = {};\n"
        "static constexpr bool zeroes_nan = {}, is_split = {};\n}};",
        step_.inputs[q].dtype, key_width(), value_width(), step_.attributes.flag("zeroes_nan"), parts() > 1));
    return out;
  }

  /// The start of the current batch at `data`, and the strides of `count` axes after the batch.
  std::string rows(const std::string& data, const Window& window, KernelWriter& out, int count = 1) const {
    const Window batch = window.axes(0, batch_rank()).coalesced();
    const std::string first = batch.shape.empty() ? data : format("{} + {}(batch)", data, out.locator(batch));
    return format("{}, {}", first,
                  join(out.strides(part(window.strides, batch_rank(), batch_rank() + count))));
  }
  std::string input(Input position, KernelWriter& out) const {
    const BufferView& view = step_.inputs[position];
    return view.buffer < 0 ? "{}" : "{" + rows(out.input(view), view.window, out) + "}";
  }
  /// With the rows of one input and the width of another.
  std::string result(int position, Input rows_like, Input width_like, KernelWriter& out) const {
    Shape dense = shape(rows_like);
    dense.back() = shape(width_like).back();
    return "{" +
           rows(out.output(step_.outputs[position]),
                result_window(dense, step_.attributes.flag("heads_inside")), out) +
           "}";
  }
  std::string planes(const std::string& data, KernelWriter& out) const {
    return format("{{{}}}", join({format("{} + batch * {}", data, out.index(queries())),
                                  out.index(batches() * queries())}));
  }

  void define_mask(KernelWriter& out) const {
    const BufferView& view = step_.inputs[mask];
    if (view.buffer < 0) return out.line("ComputedMask<{}> mask;", step_.attributes.flag("is_causal"));
    const bool has_vectors =
        keys() % 8 == 0 && is_packed({.strides = view.window.strides, .offset = view.window.offset}, 8);
    out.line("StoredMask<{}, {}> mask = {{{}}};", view.dtype, has_vectors,
             join({rows(out.input(view), view.window, out, 2), out.index(queries()), out.index(keys())}));
  }

  std::string results(KernelWriter& out) const {
    const BufferView& kept = step_.outputs[1];
    const std::string own_part =
        parts() == 1 ? "nullptr"
                     : join({out.output(scratch_, f32),
                             format("(batch * {} + part) * ", out.index(parts())) + out.index(part_size())},
                            " + ");
    return format(
        "Results<Plan>{{{}}}",
        join({result(0, q, v, out), kept.buffer < 0 ? "{}" : planes(out.output(kept), out), own_part}));
  }

  KernelLaunch attention() const {
    KernelWriter out = start("attention");
    // The last queries have the most keys under a causal mask, so they go first.
    out.line("Index batch = gridDim.x - 1 - blockIdx.x;");
    out.line("const Index first = {}.split(batch) * {};", out.divisor(query_tiles()), block_queries());
    out.line("const Index part = {}.split(batch);", out.divisor(parts()));
    out.line("const Index part_keys = {};", out.index(part_keys_));
    define_mask(out);
    out.line("const Index limit = key_limit<{}, decltype(mask)>({});", block_queries(),
             join({input(key_ends, out), "first", out.index(queries()), out.index(keys())}));
    out.line("const Attention<Plan, decltype(mask)> work = {{{}}};",
             join({input(q, out), input(k, out), input(v, out), "mask", results(out),
                   out.number(step_.attributes.real("scale"), f32), "first", out.index(queries()),
                   "part * part_keys", "least(part * part_keys + part_keys, limit)"},
                  ",\n"));
    out.call(block_queries() == 1 ? format("attend_by_row<{}>", block_threads) : "attend_by_tile", {"work"});
    KernelLaunch launch = out.finish(batches() * parts() * query_tiles(), block_threads);
    if (block_queries() > 1) launch.source.shared_bytes = 2 * tile_bytes(tile);
    return launch;
  }

  KernelLaunch join_parts() const {
    const int64_t count = batches() * queries() * value_width();
    KernelWriter out = start("join_attention");
    out.line("Index batch = Index(blockIdx.x) * blockDim.x + threadIdx.x, part = 0;");
    out.line("if (batch >= {}) return;", out.index(count));
    out.line("const int column = {}.split(batch);", out.divisor(value_width()));
    out.line("const Index query = {}.split(batch);", out.divisor(queries()));
    out.line("const auto results = {};", results(out));
    out.call("results.join<true>", {"query", "column", "results.part + query * results.part_width",
                                    out.index(part_size()), out.index(parts())});
    return out.finish(ceil_div(count, block_threads), block_threads);
  }

  KernelLaunch gradients(bool owns_keys) const {
    const int64_t tiles = ceil_div(owns_keys ? keys() : queries(), tile);
    KernelWriter out = start("attention_gradient");
    out.line("Index batch = {};", owns_keys ? "blockIdx.x" : "gridDim.x - 1 - blockIdx.x");
    out.line("const Index first = {}.split(batch) * own_rows;", out.divisor(tiles));
    define_mask(out);
    out.line("const AttentionGradient<Plan, decltype(mask)> work = {{{}}};",
             join({input(q, out), input(k, out), input(v, out), input(output, out), input(gradient, out),
                   "mask", input(key_ends, out), planes(out.input(step_.inputs[statistics]), out),
                   join({out.parameter("QueryFacts*", {Word::address(scratch_, u8)}), out.index(queries())},
                        " + batch * "),
                   result(0, q, q, out), result(1, k, k, out), result(2, v, v, out),
                   out.number(step_.attributes.real("scale"), f32), out.index(queries()), out.index(keys()),
                   "first"},
                  ",\n"));
    out.line("work.run<{}>();", owns_keys);
    KernelLaunch launch = out.finish(batches() * tiles, block_threads);
    launch.source.shared_bytes =
        tile_bytes(tile) + 2 * tile_bytes(std::max(key_width(), value_width()) > 64 ? tile / 2 : tile);
    return launch;
  }

  const CallStep& step_;
  int scratch_;
  /// The keys that one block takes.
  int64_t part_keys_;
};

}  // namespace

Launches attention_launches(const CallStep& step, const StepContext& context) {
  return AttentionWriter(step, context).forward();
}

Launches attention_gradient_launches(const CallStep& step, const StepContext& context) {
  return AttentionWriter(step, context).backward();
}

}  // namespace plait::detail::cuda
