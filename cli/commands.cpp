// The commands that measure no time.
#include "commands.hpp"

#include <plait/diagnostics.hpp>
#include <set>

#include "model.hpp"

namespace plait::cli {
namespace {

std::string output_name(const Executable& executable, std::size_t position) {
  const std::string name = executable.outputs()[position].name();
  return name.empty() ? fmt::format("output_{}", position) : name;
}

/// A plain file name that is not in `taken` yet. No output's name can lead out of the folder.
std::string file_name_for(std::string name, std::set<std::string>& taken) {
  name.resize(std::min<std::size_t>(name.size(), 200));
  for (char& letter : name) {
    if (std::isalnum(static_cast<unsigned char>(letter)) == 0) letter = '_';
  }
  std::string candidate = name;
  for (int count = 1; !taken.insert(candidate).second; ++count) candidate = fmt::format("{}_{}", name, count);
  return candidate + ".npy";
}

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
  const Executable executable = open_one(options);
  const Outputs outputs = executable.run(read_inputs(options));
  if (!options.output.empty()) std::filesystem::create_directories(options.output);
  Report report{{{"outputs", Json::array()}}};
  std::set<std::string> file_names;
  for (std::size_t position = 0; const Array& array : outputs) {
    const std::string name = output_name(executable, position++);
    Json entry = describe(name, array.dtype(), array.shape());
    std::string shown;
    if (options.output.empty()) {
      constexpr std::int64_t most = 8;
      const Array first = array.reshape({array.size()}).slice(0, {.stop = most});
      shown = fmt::format("= {:.7g}{}", fmt::join(first.to_vector<double>(), " "),
                          array.size() > most ? " ..." : "");
    } else {
      const std::string path = std::filesystem::path(options.output) / file_name_for(name, file_names);
      save_npy(path, array.dtype() == bf16 ? array.to(f32) : array);
      entry["file"] = path;
      shown = "-> " + path;
    }
    report.json["outputs"].push_back(entry);
    report.line("{} {} {}", name, to_string(array.descriptor()), shown);
  }
  return report;
}

Report check_command(const Options& options) {
  const Executable executable = open_one(options);
  const std::string device = executable.device().name();
  const std::optional<Difference> difference =
      compare_with_reference(executable, make_feeds(executable, options), {options.tolerance});
  Report report{{{"device", device}, {"agrees", !difference}}};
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
  const EntryPoints entry_points = open_all(options);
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
  save(options.output, open_all(options));
  const std::uintmax_t bytes = std::filesystem::file_size(options.output);
  Report report{{{"file", options.output}, {"bytes", bytes}}};
  report.line("wrote {}, {} bytes", options.output, bytes);
  return report;
}

Report devices_command(const Options& /*options*/) {
  Report report;
  for (const Device& device : devices()) {
    report.json["devices"].push_back({{"name", device.name()}, {"description", device.description()}});
    report.line("{:8} {}", device.name(), device.description());
  }
  return report;
}

}  // namespace plait::cli
