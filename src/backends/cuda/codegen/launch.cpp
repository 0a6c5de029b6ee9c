#include "backends/cuda/codegen/launch.hpp"

#include <limits>

#include "backends/cuda/driver/gpu.hpp"

namespace plait::detail::cuda {
namespace {

constexpr std::size_t map_words = 16;

void encode_tile_map(int64_t* words) {
  alignas(128) std::array<int64_t, map_words> map = {};
  const std::array<unsigned, 2> tile = {64, static_cast<unsigned>(words[4])}, steps = {1, 1};
  check(driver_api().cuTensorMapEncodeTiled(map.data(), code::tile_of_u16, 2, std::bit_cast<void*>(words[0]),
                                            &words[1], &words[3], tile.data(), steps.data(), 0,
                                            code::tile_swizzle, code::tile_promotion, 0),
        "describe a matrix");
  std::ranges::copy(map, words);
}

}  // namespace

KernelLaunch KernelLaunch::compiled(Handle loaded) const {
  return {{.shared_bytes = source.shared_bytes},
          blocks,
          threads,
          has_clusters,
          cooperative,
          needs_free_processors,
          is_beside_last,
          words,
          parameters,
          tile_maps,
          loaded};
}

KernelNode ParameterBlock::fill(const KernelLaunch& launch, const Addresses& addresses) {
  values_.clear();
  pointers_.clear();
  for (const Word& word : launch.words) values_.push_back(word.resolve(addresses));
  for (const std::size_t first : launch.tile_maps) encode_tile_map(&values_[first]);
  // A parameter narrower than a word takes its first bytes, which are the low ones.
  for (const std::size_t first : launch.parameters) pointers_.push_back(&values_[first]);
  return {.function = launch.function,
          .grid = {launch.blocks, 1, 1},
          .block = {launch.threads, 1, 1},
          .shared_bytes = launch.source.shared_bytes,
          .parameters = pointers_.data()};
}

void ParameterBlock::start(const KernelLaunch& launch, const Addresses& addresses) {
  const KernelNode node = fill(launch, addresses);
  check(driver_api().cuLaunchKernel(node.function, launch.blocks, 1, 1, launch.threads, 1, 1,
                                    node.shared_bytes, thread_stream(), node.parameters, nullptr),
        "launch a kernel");
}

KernelWriter::KernelWriter(std::string name, std::string_view file, int64_t largest_index)
    : launch_{.source = {.name = "plait_" + std::move(name)}} {
  // Every new shape writes its kernels again, so growing these would be much of its cost.
  body_.reserve(4096), declarations_.reserve(512), signature_.reserve(512);
  launch_.words.reserve(64), launch_.parameters.reserve(32);
  append_formatted(declarations_, "using Index = {};\n#include \"{}\"\n",
                   largest_index <= largest_narrow_index ? "int" : "long long", file);
}

std::string KernelWriter::parameter(std::string_view type, std::span<const Word> words) {
  std::string name = 'a' + std::to_string(launch_.parameters.size());
  signature_.append(signature_.empty() ? "" : ", ").append(type).append(" ").append(name);
  launch_.parameters.push_back(launch_.words.size());
  launch_.words.insert(launch_.words.end(), words.begin(), words.end());
  return name;
}

std::string KernelWriter::number(const Scalar& value, DType dtype) {
  return parameter(wide_type(dtype), {Word::number(value, dtype)});
}

std::string KernelWriter::input(int buffer, DType dtype, int64_t offset, bool is_settled) {
  return parameter(format("const {}*{}", stored_type(dtype), is_settled ? " __restrict__" : ""),
                   {Word::address(buffer, dtype, offset)});
}

std::string KernelWriter::output(int buffer, DType dtype, int64_t offset) {
  return parameter(stored_type(dtype) + "*", {Word::address(buffer, dtype, offset)});
}

std::string KernelWriter::status() {
  if (status_.empty()) status_ = parameter("Status*", {{0, Word::status_buffer}});
  return status_;
}

std::string KernelWriter::tile_map(const Word& address, int64_t lines, int64_t pitch, int64_t depth,
                                   int64_t tile_lines) {
  std::vector<Word> words = {address, {depth}, {lines}, {2 * pitch}, {tile_lines}};
  words.resize(map_words);
  launch_.tile_maps.push_back(launch_.words.size());
  return parameter("const __grid_constant__ TileMap", words);
}

std::string KernelWriter::divisor(int64_t length) {
  return parameter("Divisor", {{length}, Word::reciprocal(length)});
}

std::string KernelWriter::unravel(std::string_view linear, std::span<const int64_t> lengths, int first_axis) {
  std::string text = format("Index c{} = {};", first_axis, linear);
  for (int64_t axis = std::ssize(lengths) - 1; axis > 0; --axis) {
    text +=
        format(" const Index c{} = {}.split(c{});", first_axis + axis, divisor(lengths[axis]), first_axis);
  }
  return text;
}

std::vector<std::string> KernelWriter::strides(const Strides& strides, bool has_literals) {
  std::vector<std::string> expressions;
  for (const int64_t stride : strides) {
    expressions.push_back(has_literals && (stride == 0 || stride == 1) ? std::to_string(stride)
                                                                       : index(stride));
  }
  return expressions;
}

std::string KernelWriter::locator(const Window& window, bool has_literals) {
  const std::string coordinates = unravel("at", window.shape);
  return format("[&](Index at) -> Index {{ {} return {}; }}", coordinates,
                position(strides(window.strides, has_literals), window.shape.size()));
}

void KernelWriter::call(std::string_view function, const std::vector<std::string>& arguments) {
  line("{}({});", function, join(arguments));
}

KernelLaunch KernelWriter::finish(int64_t blocks, int64_t threads, int64_t cluster) {
  if (blocks > std::numeric_limits<std::int32_t>::max())
    throw Error(format("{} blocks are too many for one launch", blocks), ErrorKind::out_of_memory);
  launch_.blocks = static_cast<unsigned>(blocks);
  launch_.threads = static_cast<unsigned>(threads);
  launch_.has_clusters = cluster > 1;
  append_formatted(declarations_, "extern \"C\" __global__ void __launch_bounds__({}{}) {}{}(", threads,
                   resident_blocks_ > 0 ? format(", {}", resident_blocks_) : "",
                   cluster > 1 ? format("__cluster_dims__({}) ", cluster) : "", launch_.source.name);
  const std::array<std::string_view, 5> pieces = {
      declarations_, signature_, awaits_by_itself_ ? ") {\n" : ") {\nawait_earlier_kernels();\n", body_,
      "}\n"};
  launch_.source.text.reserve(declarations_.size() + signature_.size() + body_.size() + 32);
  for (const std::string_view piece : pieces) launch_.source.text.append(piece);
  return std::move(launch_);
}

std::string position(const std::vector<std::string>& strides, std::size_t count) {
  std::string sum;
  for (std::size_t axis = 0; axis < count; ++axis) {
    if (strides[axis] != "0")
      sum.append(sum.empty() ? "(c" : " + c")
          .append(std::to_string(axis))
          .append(" * ")
          .append(strides[axis]);
  }
  return sum.empty() ? "0" : sum + ")";
}

std::string stored_type(DType dtype) { return dtype == boolean ? "boolean" : to_string(dtype); }
std::string wide_type(DType dtype) { return to_string(held_as(dtype)); }

}  // namespace plait::detail::cuda
