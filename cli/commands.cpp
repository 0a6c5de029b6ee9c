// The commands that measure no time.
#include "commands.hpp"

#include <plait/diagnostics.hpp>
#include <plait/quantize_weights.hpp>

#include "model.hpp"
#include "outputs.hpp"

namespace plait::cli {
namespace {

Json describe(const std::string& name, DType dtype, const Dims& shape) {
  Json lengths = Json::array();
  for (const Dim& dim : shape)
    lengths.push_back(dim.is_known() ? Json(dim.size()) : dim.is_named() ? Json(dim.name()) : Json());
  return {{"name", name}, {"dtype", to_string(dtype)}, {"shape", lengths}};
}

Json inspect_entry_point(const Executable& executable, const InputShapes& shapes, Report& report) {
  Json entry = {{"inputs", Json::array()},
                {"outputs", Json::array()},
                {"updates", executable.updates().size()},
                {"training", executable.is_training()}};
  for (const Tensor& input : executable.inputs()) {
    entry["inputs"].push_back(describe(input.name(), input.dtype(), input.shape()));
    report.line("  input   {} {}", input.name(), to_string(input));
  }
  for (std::size_t position = 0; const Tensor& output : executable.outputs()) {
    const std::string name = output_name(executable, position++);
    entry["outputs"].push_back(describe(name, output.dtype(), output.shape()));
    report.line("  output  {} {}", name, to_string(output));
  }
  if (!executable.updates().empty()) report.line("  updates {}", executable.updates().size());

  std::string shown;
  for (const auto& [name, shape] : shapes) shown += fmt::format(", {} {}", name, to_string(shape));
  try {
    const PlanSummary plan = executable.specialize(shapes);
    entry["plan"] = {{"shapes", shapes},
                     {"steps", plan.step_count},
                     {"arena_bytes", plan.arena_bytes},
                     {"text", plan.text}};
    report.line("  plan for {}{}: {}", executable.device().name(), shown, plan.text);
  } catch (const Error& error) {
    // The inputs are what a user needs to see in order to choose better shapes.
    entry["plan"] = {{"shapes", shapes}, {"error", error.what()}};
    report.line("  no plan for {}{}: {}\n", executable.device().name(), shown, error.what());
  }
  return entry;
}

}  // namespace

Report run_command(const Options& options) {
  const Model model = open_one(options);
  const Executable& executable = model.executable();
  std::vector<std::filesystem::path> files;
  if (!options.output.empty()) files = output_files(executable, options.output);
  for (const std::filesystem::path& file : files) model.check_may_write(file);

  const Outputs outputs = executable.run(read_inputs(options));
  if (!options.output.empty()) std::filesystem::create_directories(options.output);
  Report report{{{"outputs", Json::array()}}};
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    const Array& array = outputs[position];
    const std::string name = output_name(executable, position);
    Json entry = describe(name, array.dtype(), array.shape());
    std::string shown;
    if (options.output.empty()) {
      shown = "= " + first_elements(array);
    } else {
      save_npy(files[position], array.dtype() == bf16 ? array.to(f32) : array);
      entry["file"] = files[position].string();
      shown = "-> " + files[position].string();
    }
    report.json["outputs"].push_back(entry);
    report.line("{} {} {}", name, to_string(array.descriptor()), shown);
  }
  return report;
}

Report check_command(const Options& options) {
  const Executable executable = open_one(options).executable();
  const std::string device = executable.device().name();
  const NamedArrays feeds = make_feeds(executable, options);
  const std::optional<Difference> difference = compare_with_reference(executable, feeds, {options.tolerance});
  Report report{{{"device", device}, {"agrees", !difference}}};
  if (const std::optional<NonFinite> found = find_non_finite(executable, feeds)) {
    report.json["non_finite"] = {{"operation", found->operation},
                                 {"name", found->name},
                                 {"site", found->site},
                                 {"is_backward", found->is_backward},
                                 {"is_nan", found->is_nan}};
    report.line("{} first comes from {}{} (node \"{}\", built at {})", found->is_nan ? "NaN" : "an infinity",
                found->is_backward ? "the gradient of " : "", found->operation, found->name, found->site);
  }
  if (!difference) {
    report.line("{} agrees with the reference back end", device);
    return report;
  }
  report.json["difference"] = {{"operation", difference->operation},
                               {"name", difference->name},
                               {"site", difference->site},
                               {"error", difference->error}};
  report.line("{} first differs from the reference back end at {} (node \"{}\", built at {})", device,
              difference->operation, difference->name, difference->site);
  report.line("{} is off by {:.3g} of its largest element", to_string(difference->actual.descriptor()),
              difference->error);
  report.exit_code = results_differ;
  return report;
}

Report inspect_command(const Options& options) {
  const EntryPoints entry_points = open_all(options).entry_points;
  const Graph graph = entry_points.begin()->second.graph();
  if (options.dot) {
    const std::string dot = to_dot(graph);
    return {{{"dot", dot}}, dot};
  }
  Report report;
  const NamedArrays files = read_inputs(options);
  for (const auto& [name, executable] : entry_points) {
    report.line("entry point {}{}", name, executable.is_training() ? " (training)" : "");
    report.json["entry_points"][name] =
        inspect_entry_point(executable, choose_shapes(executable, files, options), report);
  }
  report.json["variables"] = Json::array();
  for (const Tensor& variable : graph.variables()) {
    report.json["variables"].emplace_back(
        describe(variable.name(), variable.dtype(), variable.shape()))["trainable"] = variable.is_trainable();
    report.line("{} {} {}", variable.is_trainable() ? "parameter" : "state    ", variable.name(),
                to_string(variable));
  }
  return report;
}

Report pack_command(const Options& options) {
  const Model model = open_all(options);
  // A .plait file may be packed in place.
  if (model.is_onnx) model.check_may_write(options.output);
  save(options.output, model.entry_points);
  const std::uintmax_t bytes = std::filesystem::file_size(options.output);
  Report report{{{"file", options.output.string()}, {"bytes", bytes}}};
  report.line("wrote {}, {} bytes", options.output.string(), bytes);
  return report;
}

Report quantize_command(const Options& options) {
  if (!options.weights.starts_with("int")) return quantize_language_model(options);
  if (options.adapter) throw Error("--adapter applies only to a language model");
  const Model model = open_one(options);
  model.check_may_write(options.output);
  const Executable& original = model.executable();
  if (!original.updates().empty() || original.is_training())
    throw Error("this entry point trains or updates variables, so it cannot be quantised");
  const QuantizeWeightsOptions settings = {options.weights == "int4" ? 4 : 8, options.block_size,
                                           options.activations == "int8"};
  const Executable quantized = compile(quantize_weights(original.outputs(), settings),
                                       {.device = options.device, .threads = options.threads});
  // Bad inputs should fail before anything is written.
  const std::vector<Deviation> deviations = options.inputs.empty()
                                                ? std::vector<Deviation>()
                                                : compare_outputs(quantized, original, read_inputs(options));
  quantized.save(options.output);

  const std::uintmax_t bytes = std::filesystem::file_size(options.output);
  Report report{{{"file", options.output.string()}, {"bytes", bytes}, {"outputs", Json::array()}}};
  report.line("wrote {}, {} bytes", options.output.string(), bytes);
  for (const auto& [position, largest, relative] : deviations) {
    const std::string name = output_name(original, position);
    report.json["outputs"].push_back({{"name", name}, {"relative", relative}, {"largest", largest}});
    report.line("{} moved by {:.3g}% in norm, and at most by {:.3g}% of its largest element", name,
                100 * relative, 100 * largest);
  }
  return report;
}

Report devices_command(const Options& /*options*/) {
  std::vector<Device> usable = devices();
  std::erase_if(usable, [](const Device& device) { return device.name().starts_with("vulkan"); });
  try {
    for (int ordinal = 0;; ++ordinal) usable.emplace_back(fmt::format("vulkan:{}", ordinal));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the usable ones come first.
  }
  Report report;
  for (const Device& device : usable) {
    report.json["devices"].push_back({{"name", device.name()}, {"description", device.description()}});
    report.line("{:8} {}", device.name(), device.description());
  }
  return report;
}

}  // namespace plait::cli
