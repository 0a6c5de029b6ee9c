// The launches of `attention*.cu`.
#include <algorithm>

#include "backends/cuda/attention/attention.hpp"
#include "backends/cuda/codegen/instructions.hpp"

namespace plait::detail::cuda {
namespace {

using namespace attend;

constexpr int64_t block_threads = 128;
/// What the keys are cut into parts by.
constexpr int64_t key_run = 64;
/// Of `attend_by_group`.
constexpr int64_t largest_group = 8;

/// For a step with one query: the heads that share their keys become the queries.
CallStep with_heads_as_queries(CallStep step) {
  const auto heads = std::ssize(step.inputs[q].window.shape) - 3;
  const auto is_shared = [&](Input input) {
    return step.inputs[input].buffer < 0 || step.inputs[input].window.strides[heads] == 0;
  };
  if (heads < 0 || step.attributes.flag("is_causal") ||
      !std::ranges::all_of(std::array{k, v, key_ends}, is_shared))
    return step;
  for (const Input input : {q, k, v, mask, key_ends, open_keys, seen}) {
    Window& window = step.inputs[input].window;
    if (step.inputs[input].buffer < 0) continue;
    const int64_t dropped = input == k || input == v ? heads : heads + 1;
    window.shape.erase(window.shape.begin() + dropped);
    window.strides.erase(window.strides.begin() + dropped);
  }
  step.attributes.set("inner_heads", int64_t{0});
  return step;
}

/// How a kernel on the tensor cores cuts up its work. `row_tiles.cu` explains it.
struct Tiling {
  bool warpgroups = false;
  /// The rows that a block owns, and those that it meets at a time.
  int64_t own_rows = 64;
  int64_t tile = 64;
  int64_t stages = 2;
  int64_t resident_blocks = 0;

  int64_t threads() const { return 2 * own_rows; }
  int64_t row_bytes(int64_t width) const {
    return 2 * (warpgroups ? std::max<int64_t>(power_of_two_above(width), 32) : round_up(width, 16) + 8);
  }
  std::string settings() const {
    return format(
        "static constexpr bool warpgroups = {};\n"
        "static constexpr int threads = {}, tile = {}, stages = {};\n",
        warpgroups, threads(), tile, stages);
  }
};

/// Writes a step's operands, for a kernel in which `batch` is defined.
class AttentionWriter {
 public:
  AttentionWriter(const CallStep& step, const StepContext& context)
      : is_grouped_(step.op->id == Op::attend && is_half(step.inputs[q].dtype) &&
                    rows_of(step.inputs[q].window.shape) == 1),
        step_(is_grouped_ ? with_heads_as_queries(step) : step),
        hardware_(context.hardware),
        scratch_(context.scratch),
        is_open_(context.is_open),
        part_keys_(keys()) {
    if (is_grouped_) {
      share_out_group();
      return;
    }
    // Joining parts takes a second launch, which a few hundred keys do not pay for.
    if (step.op->id != Op::attend || keys() <= (block_queries() == 1 ? 4 : 8) * key_run) return;
    const int64_t wanted_blocks = int64_t{context.hardware.processors} * (block_queries() == 1 ? 8 : 2);
    const int64_t parts = std::min(wanted_blocks / (batches() * query_tiles()), keys() / (2 * key_run));
    part_keys_ = round_up(ceil_div(keys(), std::clamp<int64_t>(parts, 1, 64)), key_run);
  }

  Launches forward() const {
    const KernelLaunch first = is_grouped_ ? attention_by_group() : attention();
    if (parts() == 1) return {{first}};
    return {{first, join_parts()}, batches() * parts() * part_size() * bytes_in(f32)};
  }
  Launches backward() const {
    Launches launches = {{find_facts(), gradients(true), gradients(false)},
                         batches() * 2 * facts_pitch() * bytes_in(f32)};
    launches.kernels.back().is_beside_last = true;
    return launches;
  }

 private:
  /// Few heads leave processors idle, so a cluster shares their keys. Only very many are worth a second
  /// launch.
  void share_out_group() {
    const int64_t wanted = std::max<int64_t>(hardware_.processors / (batches() * query_tiles()), 1);
    if (hardware_.has_clusters() && keys() > 4 * key_run)
      cluster_ = std::min<int64_t>(std::bit_floor<std::uint64_t>(wanted), max_cluster_blocks);
    const int64_t parts = std::min(wanted / cluster_, keys() / (cluster_ * (cluster_ > 1 ? 8 : 4) * key_run));
    part_keys_ = round_up(ceil_div(keys(), std::clamp<int64_t>(parts, 1, 64)), key_run);
  }

  const Shape& shape(Input input) const { return step_.inputs[input].window.shape; }
  int64_t batch_rank() const { return std::ssize(shape(q)) - 2; }
  int64_t batches() const { return element_count(part(shape(q), 0, batch_rank())); }
  int64_t queries() const { return rows_of(shape(q)); }
  int64_t keys() const { return rows_of(shape(k)); }
  int64_t key_width() const { return shape(k).back(); }
  int64_t value_width() const { return shape(v).back(); }
  int64_t block_queries() const {
    if (is_grouped_) return std::min(queries(), largest_group);
    return attends_by_row(step_.inputs[q].dtype, queries()) ? 1 : forward_tiling().own_rows;
  }
  int64_t query_tiles() const { return ceil_div(queries(), block_queries()); }
  int64_t parts() const { return ceil_div(keys(), part_keys_); }
  int64_t part_size() const { return queries() * (value_width() + 2); }
  int64_t facts_pitch() const { return round_up(queries(), 4); }
  int64_t widest() const { return std::max(key_width(), value_width()); }
  /// Of a `TilePair`.
  int64_t row_bytes(const Tiling& tiling) const {
    return tiling.row_bytes(key_width()) + tiling.row_bytes(value_width());
  }

  Tiling forward_tiling() const {
    // A warpgroup takes 64 queries, however few there are. With few keys too, that is not worth a variant.
    if (!hardware_.has_warpgroups() || (queries() <= 32 && (!is_open_ || keys() > key_run))) return {};
    return {.warpgroups = true, .resident_blocks = widest() > 64 ? 2 : 4};
  }

  Tiling gradient_tiling(bool owns_keys) const {
    // Wide rows leave less room for the scores.
    if (!hardware_.has_warpgroups()) return {.tile = widest() > 64 ? 32 : 64};
    if (widest() <= 64)
      return {.warpgroups = true, .stages = 3, .resident_blocks = owns_keys && widest() > 32 ? 2 : 3};
    // Two warpgroups share what they fetch, which pays once there are blocks enough.
    const bool is_large =
        batches() * (owns_keys ? keys() : queries()) >= 3 * int64_t{128} * hardware_.processors;
    return is_large ? Tiling{.warpgroups = true, .own_rows = 128, .stages = 3}
                    : Tiling{.warpgroups = true, .resident_blocks = 2};
  }

  KernelWriter start(std::string name, std::string_view file, std::string_view settings = "") const {
    int64_t largest = batches() * std::max({parts() * part_size(), queries() * key_width(),
                                            keys() * std::max(key_width(), value_width())});
    for (const BufferView& input : step_.inputs) {
      if (input.buffer >= 0) largest = std::max(largest, reach(input.window.shape, input.window.strides));
    }
    KernelWriter out(std::move(name), file, largest);
    out.declare(format(
        "struct Plan {{\nusing T = {};\nstatic constexpr int key_width = {}, value_width = {};\n"
        "static constexpr bool zeroes_nan = {}, zeroes_idle = {}, scales_query = {}, is_split = {};\n{}}};",
        step_.inputs[q].dtype, key_width(), value_width(), step_.attributes.flag("zeroes_nan"),
        step_.attributes.flag("zeroes_idle"), step_.attributes.flag("scales_query"), parts() > 1, settings));
    return out;
  }

  /// The start of the current batch at `data`, and the strides of `count` axes after the batch.
  std::string rows(const std::string& data, const Window& window, KernelWriter& out, int count = 1) const {
    const Window batch = is_open_ ? window.axes(0, batch_rank()) : window.axes(0, batch_rank()).coalesced();
    const std::string first =
        batch.shape.empty() ? data : format("{} + {}(batch)", data, out.locator(batch, !is_open_));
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
    return "{" + rows(out.output(step_.outputs[position]), result_window(dense, step_.attributes), out) + "}";
  }
  std::string planes(const std::string& data, KernelWriter& out) const {
    return format("{{{}}}", join({format("{} + batch * {}", data, out.index(queries())),
                                  out.index(batches() * queries())}));
  }

  std::string facts(const std::string& data, KernelWriter& out) const {
    const std::string pitch = out.index(facts_pitch());
    return format("{{{} + batch * 2 * {}, {}}}", data, pitch, pitch);
  }

  void define_mask(KernelWriter& out) const {
    out.line("const KeyBounds bounds = {{{}}};", join({input(key_ends, out), input(open_keys, out)}));
    const BufferView& view = step_.inputs[mask];
    if (view.buffer < 0) return out.line("ComputedMask<{}> mask;", step_.attributes.flag("is_causal"));
    const bool has_vectors =
        keys() % 8 == 0 && is_packed({.strides = view.window.strides, .offset = view.window.offset}, 8);
    const BufferView& choice = step_.inputs[seen];
    const bool hides = choice.buffer >= 0;
    const std::string entries = rows(out.input(view), view.window, out, 2);
    const std::string flags = hides ? rows(out.input(choice), choice.window, out, 2) : "";
    out.line("StoredMask<{}, {}> mask = {{{}, {{{}}}}};", view.dtype, hides,
             join({entries, out.index(queries()), out.index(keys()),
                   is_open_ ? out.parameter("bool", {{has_vectors}}) : format("{}", has_vectors)}),
             flags);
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

  /// Gives block `number` its `batch` and its `first` row. Under a causal mask the lower numbers have the
  /// most work, so a tile of every batch goes before the next tile of any, in sections whose keys fit the
  /// cache.
  void locate_tile(std::string_view number, int64_t tiles, int64_t rows, KernelWriter& out) const {
    constexpr int64_t cached_bytes = 24 << 20;
    const int64_t all = batches() * parts(), head_bytes = keys() * (key_width() + value_width()) * 2;
    const bool is_uneven = step_.attributes.flag("is_causal") || step_.inputs[key_ends].buffer >= 0;
    int64_t section = is_uneven && !is_grouped_ ? std::clamp<int64_t>(cached_bytes / head_bytes, 1, all) : 1;
    while (all % section != 0) --section;
    const std::string width = out.divisor(section);
    out.line("Index batch = {};\nconst Index in_section = {}.split(batch);", number, width);
    out.line("const Index first = {}.split(batch) * {};", out.divisor(tiles), rows);
    out.line("batch = batch * Index({}.length) + in_section;", width);
  }

  /// The same for queries, with the block's part of the keys.
  void locate_block(std::string_view number, KernelWriter& out) const {
    locate_tile(number, query_tiles(), block_queries(), out);
    out.line("const Index part = {}.split(batch);", out.divisor(parts()));
    out.line("const Index part_keys = {}, room = {};", out.index(part_keys_), out.index(keys()));
    out.line("const Matrix<const Plan::T> k = {}, v = {};", input(k, out), input(v, out));
  }

  /// The keys end where they do for the first `bounded` queries. Gives the arguments that say so.
  std::string define_work(int64_t bounded, KernelWriter& out) const {
    define_mask(out);
    std::string own_queries = format("<{}, decltype(mask)>(first, {}, room)", bounded, out.index(queries()));
    out.line("const Index limit = bounds.end{};", own_queries);
    out.line("const Attention<Plan, decltype(mask)> work = {{{}}};",
             join({input(q, out), "k", "v", "mask", results(out),
                   out.number(step_.attributes.real("scale"), f32), "first", out.index(queries()),
                   "part * part_keys", "least(part * part_keys + part_keys, limit)"},
                  ",\n"));
    return own_queries;
  }

  KernelLaunch attention_by_group() const {
    const int64_t run_bytes = 32 * (round_up(key_width(), 16) + round_up(value_width(), 16) + 16);
    // For each warp. See `Inbox`.
    const int64_t sent_bytes =
        cluster_ == 1 ? 0 : block_queries() * cluster_ * (4 * ceil_div(value_width() / 8, cluster_) + 1) * 8;
    const int64_t warps =
        std::min<int64_t>(std::bit_floor<std::uint64_t>((96 << 10) / (2 * run_bytes + sent_bytes)), 8);
    // A block that has all of a head's keys needs more of them on their way.
    const int64_t stages =
        cluster_ == 1 && hardware_.block_shared_bytes > most_shared_bytes && keys() > 8 * key_run ? 3 : 2;
    KernelWriter out =
        start("attention", "attention_group.cu",
              format("static constexpr int threads = {}, stages = {}, group = {}, cluster = {};\n",
                     warps * warp_size, stages, block_queries(), cluster_));
    out.awaits_by_itself();
    locate_block(format("blockIdx.x / {}", cluster_), out);
    out.line("start_group<Plan>(k, v, part * part_keys, room);");
    define_work(1, out);
    out.call("attend_by_group", {"work"});
    out.keep_resident(2);
    KernelLaunch launch =
        out.finish(batches() * parts() * query_tiles() * cluster_, warps * warp_size, cluster_);
    launch.source.shared_bytes =
        static_cast<unsigned>(warps * std::max(stages * run_bytes + sent_bytes,
                                               block_queries() * (value_width() + 2) * bytes_in(f32)) +
                              8);
    launch.source.leaves_room = true;
    return launch;
  }

  KernelLaunch attention() const {
    const Tiling tiling = block_queries() == 1 ? Tiling() : forward_tiling();
    KernelWriter out = start("attention", "attention_tiles.cu", tiling.settings());
    // The last queries have the most keys under a causal mask, so they go first.
    locate_block("gridDim.x - 1 - blockIdx.x", out);
    const std::string own_queries = define_work(block_queries(), out);
    if (block_queries() == 1) {
      out.call(format("attend_by_row<{}>", tiling.threads()), {"work"});
    } else {
      out.call("attend_by_tile", {"work", tiling.warpgroups ? "bounds.masked_from" + own_queries : "0"});
    }
    out.keep_resident(tiling.resident_blocks);
    KernelLaunch launch = out.finish(batches() * parts() * query_tiles(), tiling.threads());
    const int64_t query_bytes = tiling.warpgroups ? tiling.own_rows * tiling.row_bytes(key_width()) : 0;
    if (block_queries() > 1)
      launch.source.shared_bytes =
          static_cast<unsigned>(tiling.stages * tiling.tile * row_bytes(tiling) + query_bytes);
    return launch;
  }

  KernelLaunch join_parts() const {
    const int64_t count = batches() * queries() * value_width();
    KernelWriter out = start("join_attention", "attention.cu");
    out.line("Index batch = Index(blockIdx.x) * blockDim.x + threadIdx.x, part = 0;");
    out.line("if (batch >= {}) return;", out.index(count));
    out.line("const int column = {}.split(batch);", out.divisor(value_width()));
    out.line("const Index query = {}.split(batch);", out.divisor(queries()));
    out.line("const auto results = {};", results(out));
    out.call("results.join<true>", {"query", "column", "results.part + query * results.part_width",
                                    out.index(part_size()), out.index(parts())});
    return out.finish(ceil_div(count, block_threads), block_threads);
  }

  KernelLaunch find_facts() const {
    constexpr int64_t threads = 256, block_rows = threads / 8;
    const int64_t tiles = ceil_div(facts_pitch(), block_rows);
    KernelWriter out = start("attention_facts", "attention_gradient.cu");
    out.line("Index batch = blockIdx.x;");
    out.line("const Index query = {}.split(batch) * {} + threadIdx.x / 8;", out.divisor(tiles), block_rows);
    out.call("find_facts<Plan, Plan::T>",
             {input(output, out), input(gradient, out), planes(out.input(step_.inputs[statistics]), out),
              facts(out.output(scratch_, f32), out), "query", out.index(queries())});
    return out.finish(batches() * tiles, threads);
  }

  KernelLaunch gradients(bool owns_keys) const {
    const Tiling tiling = gradient_tiling(owns_keys);
    const int64_t tiles = ceil_div(owns_keys ? keys() : queries(), tiling.own_rows);
    KernelWriter out =
        start(owns_keys ? "attention_to_keys" : "attention_to_queries", "attention_gradient.cu",
              tiling.settings() + format("static constexpr bool owns_keys = {};\n", owns_keys));
    locate_tile(owns_keys ? "blockIdx.x" : "gridDim.x - 1 - blockIdx.x", tiles, tiling.own_rows, out);
    define_mask(out);
    out.line("const AttentionGradient<Plan, decltype(mask)> work = {{{}}};",
             join({input(q, out), input(k, out), input(v, out), input(gradient, out), "mask", "bounds",
                   planes(out.input(step_.inputs[statistics]), out), facts(out.input(scratch_, f32), out),
                   result(0, q, q, out), result(1, k, k, out), result(2, v, v, out),
                   out.number(step_.attributes.real("scale"), f32), out.index(queries()), out.index(keys()),
                   "first"},
                  ",\n"));
    out.line("work.run();");
    out.keep_resident(tiling.resident_blocks);
    KernelLaunch launch = out.finish(batches() * tiles, tiling.threads());
    const int64_t streamed_bytes = row_bytes(tiling) + 2 * bytes_in(f32);
    launch.source.shared_bytes = static_cast<unsigned>(tiling.own_rows * row_bytes(tiling) +
                                                       tiling.stages * tiling.tile * streamed_bytes);
    return launch;
  }

  bool is_grouped_;
  CallStep step_;
  Hardware hardware_;
  int scratch_;
  bool is_open_;
  /// The keys that one block takes.
  int64_t part_keys_;
  int64_t cluster_ = 1;
};

}  // namespace

Launches attention_launches(const CallStep& step, const StepContext& context) {
  return AttentionWriter(step, context).forward();
}

Launches attention_gradient_launches(const CallStep& step, const StepContext& context) {
  return AttentionWriter(step, context).backward();
}

}  // namespace plait::detail::cuda
