// A .plait file is a safetensors file with a version, a graph and a checksum for each array.
#include <charconv>

#include "core/text.hpp"
#include "formats/file_io.hpp"
#include "formats/graph_json.hpp"
#include "formats/safetensors.hpp"
#include "ir/limits.hpp"

namespace plait {

using namespace detail;

namespace {

constexpr int format_version = 1;
constexpr const char* default_entry_point = "main";

/// Covers the type and the shape too.
std::string checksum(const Array& array) {
  return format("{} {}", array.descriptor(), digest(bytes_in(array)));
}
std::string checksum_key(const std::string& array) { return "checksum/" + array; }

std::string_view entry_of(const Metadata& metadata, const std::string& key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? std::string_view() : found->second;
}

void check_version(const Metadata& metadata) {
  if (entry_of(metadata, "format") != "plait") fail("it is a safetensors file, but not a .plait file");
  const std::string_view text = entry_of(metadata, "version");
  int version = 0;
  if (std::from_chars(text.begin(), text.end(), version).ptr != text.end() || version < 1)
    fail("it is damaged: its version is {}", quote(text));
  if (version > format_version) {
    fail("it has version {} of the format, and this Plait reads up to version {}: use a newer Plait", version,
         format_version);
  }
}

StoredEntryPoints read_file(const std::filesystem::path& path, const MappedFile& file) {
  StoredEntryPoints entry_points;
  working_on("load", path, [&] {
    const auto [arrays, metadata] = read_safetensors(file, check_version);
    for (const auto& [name, array] : arrays) {
      if (entry_of(metadata, checksum_key(name)) != checksum(array))
        fail("it is damaged: array {} does not match its checksum", quote(name));
    }
    if (!arrays.contains("graph")) fail("it has no graph");
    entry_points = read_graph(bytes_in(arrays.at("graph")), arrays);
  });
  return entry_points;
}

Executable compile_entry_point(const std::filesystem::path& path, const StoredEntryPoints& entry_points,
                               const std::string& name, const LoadOptions& options) {
  const auto found = entry_points.find(name);
  if (found == entry_points.end()) {
    fail("{} has no entry point {}; choose one of {}", quote(path.string()), quote(name),
         join(entry_points, ", ", [](const auto& entry) { return quote(entry.first); }));
  }
  const auto& [outputs, updates, training] = found->second;
  return compile(outputs, {.updates = updates,
                           .device = options.device,
                           .threads = options.threads,
                           .training = training,
                           .deterministic = options.deterministic,
                           .allow_tf32 = options.allow_tf32,
                           .max_plans = options.max_plans});
}

}  // namespace

void save(const std::filesystem::path& path, const EntryPoints& entry_points) {
  working_on("save", path, [&] {
    WrittenGraph graph = write_graph(entry_points);
    Safetensors contents{std::move(graph.constants),
                         {{"format", "plait"}, {"version", std::to_string(format_version)}}};
    contents.arrays["graph"] = Array::wrap(graph.json.data(), {u8, {std::ssize(graph.json)}});

    // All locks are held at once, so that no training step lands between two variables. They are taken by
    // address, as runs take them.
    std::map<Variable*, std::string> by_address;
    for (const auto& [name, variable] : graph.variables) by_address[variable] = name;
    std::vector<std::shared_lock<LongMutex>> locks;
    for (const auto& [variable, name] : by_address) {
      locks.emplace_back(variable->lock());
      contents.arrays[name] = Array::wrap(variable->address_on(host_driver()), variable->descriptor());
    }
    for (const auto& [name, array] : contents.arrays) contents.metadata[checksum_key(name)] = checksum(array);
    write_safetensors(path, contents);
  });
}

void Executable::save(const std::filesystem::path& path) const {
  plait::save(path, {{default_entry_point, *this}});
}

Executable load(const std::filesystem::path& path, const LoadOptions& options) {
  const MappedFile file(path);
  const Allowance allowance = Allowance::for_file(file.bytes().size());
  const StoredEntryPoints stored = read_file(path, file);
  const std::string usual = stored.size() == 1 ? stored.begin()->first : default_entry_point;
  return compile_entry_point(path, stored, options.entry_point.value_or(usual), options);
}

EntryPoints load_all(const std::filesystem::path& path, const LoadOptions& options) {
  if (options.entry_point) return {{*options.entry_point, load(path, options)}};
  const MappedFile file(path);
  const Allowance allowance = Allowance::for_file(file.bytes().size());
  const StoredEntryPoints stored = read_file(path, file);
  EntryPoints compiled;
  for (const auto& [name, entry] : stored)
    compiled.emplace(name, compile_entry_point(path, stored, name, options));
  return compiled;
}

}  // namespace plait
