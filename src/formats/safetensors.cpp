// The size of a JSON header, the header, and the elements of each array with no gaps between them.
#include "formats/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "formats/file_io.hpp"
#include "formats/json.hpp"

namespace plait {
namespace detail {
namespace {

constexpr std::uint64_t largest_header = 100'000'000;
constexpr std::size_t alignment = 64;
constexpr const char* metadata_key = "__metadata__";

constexpr auto type_names = std::to_array<std::pair<DType, std::string_view>>({{boolean, "BOOL"},
                                                                               {i8, "I8"},
                                                                               {i16, "I16"},
                                                                               {i32, "I32"},
                                                                               {i64, "I64"},
                                                                               {u8, "U8"},
                                                                               {u16, "U16"},
                                                                               {u32, "U32"},
                                                                               {u64, "U64"},
                                                                               {f16, "F16"},
                                                                               {bf16, "BF16"},
                                                                               {f32, "F32"},
                                                                               {f64, "F64"},
                                                                               {complex64, "C64"}});

DType parse_type(std::string_view name) {
  const auto found = std::ranges::find(type_names, name, [](const auto& entry) { return entry.second; });
  if (found == type_names.end()) fail("Plait has no element type {}", quote(name));
  return found->first;
}

std::string_view type_name(DType dtype) {
  return std::ranges::find(type_names, dtype, [](const auto& entry) { return entry.first; })->second;
}

/// The header, and the bytes after it.
std::pair<Json, std::string_view> split(std::string_view bytes) {
  std::uint64_t size = 0;
  if (bytes.size() <= sizeof size) fail("it is truncated: it has only {} bytes", bytes.size());
  std::memcpy(&size, bytes.data(), sizeof size);
  bytes.remove_prefix(sizeof size);
  if (size > largest_header || bytes.front() != '{') fail("it is not a safetensors or .plait file");
  if (size > bytes.size()) fail("it is truncated: the header needs {} more bytes", size - bytes.size());
  return {parse_json(bytes.substr(0, size), "the header"), bytes.substr(size)};
}

Metadata metadata_in(const Json& header) {
  Metadata metadata;
  if (const Json* stored = find_field(header, metadata_key); stored != nullptr && !stored->is_null()) {
    for (const auto& [key, value] : as_object(*stored)) metadata[key] = as_text(value);
  }
  return metadata;
}

/// Where an array's elements begin and end in `data`.
Ints extent_of(const Json& entry, std::string_view data) {
  Ints extent = as_integers(field(entry, "data_offsets"));
  if (extent.size() != 2 || extent[0] < 0 || extent[0] > extent[1]) fail("offsets {} are no range", extent);
  if (extent[1] > std::ssize(data))
    fail("the file is truncated: it needs {} more bytes", extent[1] - data.size());
  return extent;
}

}  // namespace

Safetensors read_safetensors(const MappedFile& file,
                             const std::function<void(const Metadata&)>& check_metadata) {
  const auto [header, data] = split(file.bytes());
  Safetensors contents{.metadata = metadata_in(header)};
  if (check_metadata) check_metadata(contents.metadata);

  // The extents come first, so that arrays which overlap cannot multiply the work.
  std::vector<std::pair<Ints, std::string>> extents;
  const auto about = [](const std::string& name, const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      fail_because(error, "array {}", quote(name));
    }
  };
  for (const auto& entry : as_object(header)) {
    if (entry.first == metadata_key) continue;
    about(entry.first,
          [&, data = data] { extents.emplace_back(extent_of(entry.second, data), entry.first); });
  }
  std::ranges::sort(extents);
  int64_t end = 0;
  for (const auto& [extent, name] : extents) {
    if (extent[0] != end)
      fail("array {} starts at byte {}, but the one before ends at {}", quote(name), extent[0], end);
    const Json& entry = field(header, name);
    const std::string_view elements = data.substr(end, extent[1] - end);
    Array& array = contents.arrays[name];
    about(name, [&] {
      array = file.array(elements,
                         {parse_type(as_text(field(entry, "dtype"))), as_integers(field(entry, "shape"))});
      check_booleans(array);
    });
    end = extent[1];
  }
  if (end != std::ssize(data)) fail("{} bytes follow the last array", data.size() - end);
  return contents;
}

void write_safetensors(const std::filesystem::path& path, const Safetensors& contents) {
  if (contents.arrays.contains(metadata_key)) fail("an array cannot be named {}", quote(metadata_key));
  std::vector<std::pair<std::string, Array>> arrays(contents.arrays.begin(), contents.arrays.end());
  // Gaps are not allowed, but in this order each array starts at a multiple of whatever divides its size.
  std::ranges::stable_sort(arrays, std::greater(), [](const auto& entry) {
    return std::countr_zero(entry.second.descriptor().byte_size() | alignment);
  });

  Json header = Json::object();
  for (const auto& [key, value] : contents.metadata) header[metadata_key][key] = value;
  std::vector<std::string_view> pieces(2);
  for (std::size_t offset = 0; auto& [name, array] : arrays) {
    array = array.to(Device()).contiguous();
    const std::size_t begin = std::exchange(offset, offset + pieces.emplace_back(bytes_in(array)).size());
    header[name] = {
        {"dtype", type_name(array.dtype())}, {"shape", array.shape()}, {"data_offsets", {begin, offset}}};
  }
  std::string text = header.dump();
  text.append(-(sizeof(std::uint64_t) + text.size()) % alignment, ' ');
  const std::uint64_t size = text.size();
  if (size > largest_header) fail("the header would take {} bytes, but may have {}", size, largest_header);
  pieces[0] = {reinterpret_cast<const char*>(&size), sizeof size};
  pieces[1] = text;
  write_atomically(path, pieces);
}

}  // namespace detail

using namespace detail;

NamedArrays load_safetensors(const std::filesystem::path& path) {
  const MappedFile file(path);
  NamedArrays arrays;
  working_on("read", path, [&] { arrays = read_safetensors(file).arrays; });
  return arrays;
}

Metadata load_safetensors_metadata(const std::filesystem::path& path) {
  const MappedFile file(path);
  Metadata metadata;
  working_on("read", path, [&] { metadata = metadata_in(split(file.bytes()).first); });
  return metadata;
}

void save_safetensors(const std::filesystem::path& path, const NamedArrays& arrays,
                      const SafetensorsOptions& options) {
  working_on("write", path, [&] { write_safetensors(path, {arrays, options.metadata}); });
}

}  // namespace plait
