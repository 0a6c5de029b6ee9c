#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "plait/executable.hpp"

// Every save writes a temporary file and renames it, so a failure leaves the old file as it was.
namespace plait {

/// Reads NumPy's format, in either memory order and byte order, into a new row-major array.
Array load_npy(const std::filesystem::path& path);
/// NumPy's format has no `bf16`.
void save_npy(const std::filesystem::path& path, const Array& array);

using Metadata = std::map<std::string, std::string, std::less<>>;

struct SafetensorsOptions {
  Metadata metadata = {};
};

/// The arrays are read-only and lie in the mapped file, which must not be changed in place while they live.
NamedArrays load_safetensors(const std::filesystem::path& path);
Metadata load_safetensors_metadata(const std::filesystem::path& path);
void save_safetensors(const std::filesystem::path& path, const NamedArrays& arrays,
                      const SafetensorsOptions& options = {});

/// Executables of one graph, by name.
using EntryPoints = std::map<std::string, Executable, std::less<>>;

/// Writes a `.plait` file: the part of the graph that the entry points need, and its variables as they are
/// now. Runs that write those variables wait until it is done.
void save(const std::filesystem::path& path, const EntryPoints& entry_points);

/// The first five are those of `CompileOptions`.
struct LoadOptions {
  Device device = {};
  int threads = 0;
  bool deterministic = true;
  bool allow_tf32 = false;
  int max_plans = 64;
  /// The only entry point to compile. `load` defaults to the file's only one, or else to "main".
  std::optional<std::string> entry_point = {};
};

/// Compiles one entry point of a `.plait` file. Constants lie in the mapped file, which must not be changed
/// in place while the graph lives. Saving over it is safe.
Executable load(const std::filesystem::path& path, const LoadOptions& options = {});
/// Compiles every entry point. They share one graph and its variables.
EntryPoints load_all(const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace plait
