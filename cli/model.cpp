#include "model.hpp"

#include <algorithm>
#include <plait/nn/layer.hpp>
#include <plait/onnx.hpp>

namespace plait::cli {
namespace {

bool is_onnx(const Options& options) {
  std::string extension = std::filesystem::path(options.model).extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension == ".onnx";
}

Executable import_onnx(const Options& options) {
  if (options.entry_point.value_or("main") != "main")
    throw Error("an ONNX model has one entry point, \"main\"");
  onnx::LoadOptions import{.trainable = options.trainable};
  if (options.precision) import.precision = parse_dtype(*options.precision);
  return compile(onnx::load(options.model, import).outputs,
                 {.device = options.device, .threads = options.threads});
}

LoadOptions load_options(const Options& options) {
  if (options.precision || options.trainable)
    throw Error("--precision and --trainable apply only to .onnx files");
  return {.device = options.device, .threads = options.threads, .entry_point = options.entry_point};
}

/// A misspelt name would otherwise leave a length at 1 in silence.
void check_names(const Graph& graph, const Options& options) {
  const std::vector<Tensor> inputs = graph.inputs();
  const auto check_inputs = [&](const auto& given) {
    for (const auto& [name, value] : given) {
      if (std::ranges::count(inputs, name, &Tensor::name) == 0)
        throw Error("the model has no input \"" + name + "\"");
    }
  };
  check_inputs(options.inputs);
  check_inputs(options.shapes);
  for (const auto& entry : options.lengths) {
    const auto has_it = [&](const Tensor& input) {
      return std::ranges::count(input.shape(), Dim(entry.first)) > 0;
    };
    if (std::ranges::none_of(inputs, has_it))
      throw Error("no input has a dimension named \"" + entry.first + "\"");
  }
}

}  // namespace

EntryPoints open_all(const Options& options) {
  return is_onnx(options) ? EntryPoints{{"main", import_onnx(options)}}
                          : load_all(options.model, load_options(options));
}

Executable open_one(const Options& options) {
  return is_onnx(options) ? import_onnx(options) : load(options.model, load_options(options));
}

NamedArrays read_inputs(const Options& options) {
  NamedArrays arrays;
  for (const auto& [name, path] : options.inputs) arrays[name] = load_npy(path);
  return arrays;
}

InputShapes choose_shapes(const Executable& executable, const NamedArrays& files, const Options& options) {
  check_names(executable.graph(), options);
  InputShapes given(options.shapes.begin(), options.shapes.end());
  for (const auto& [name, array] : files) given[name] = array.shape();
  std::map<std::string, std::int64_t> lengths = options.lengths;
  for (const auto& [name, shape] : given) {
    const Dims declared = executable.graph().tensor(name).shape();
    for (std::size_t axis = 0; axis < std::min(shape.size(), declared.size()); ++axis) {
      const std::string& dimension = declared[axis].name();
      if (!dimension.empty() && lengths.emplace(dimension, shape[axis]).first->second != shape[axis])
        throw Error("input \"" + name + "\" is " + to_string(shape) + ", but dimension \"" + dimension +
                    "\" is " + std::to_string(lengths[dimension]));
    }
  }

  InputShapes shapes;
  for (const Tensor& input : executable.inputs()) {
    Shape filled;
    for (const Dim& dim : input.shape())
      filled.push_back(dim.is_known() ? dim.size() : lengths.emplace(dim.name(), 1).first->second);
    shapes[input.name()] = given.emplace(input.name(), filled).first->second;
  }
  return shapes;
}

NamedArrays make_feeds(const Executable& executable, const Options& options) {
  NamedArrays feeds = read_inputs(options);
  for (std::uint64_t seed = 0; const auto& [name, shape] : choose_shapes(executable, feeds, options)) {
    if (feeds.contains(name)) continue;
    // A 1 is a valid token, label and mask.
    const DType dtype = executable.graph().tensor(name).dtype();
    feeds[name] = (is_floating(dtype) ? nn::normal() : nn::constant(1))({f32, shape}, seed++).to(dtype);
  }
  for (auto& [name, array] : feeds) array = array.to(executable.device());
  return feeds;
}

}  // namespace plait::cli
