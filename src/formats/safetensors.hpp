#pragma once

#include "formats/mapped_file.hpp"
#include "plait/files.hpp"

// The errors of these two leave the path to the caller.
namespace plait::detail {

struct Safetensors {
  NamedArrays arrays;
  Metadata metadata;
};

/// `check_metadata` sees the metadata before any array is looked at.
Safetensors read_safetensors(const MappedFile& file,
                             const std::function<void(const Metadata&)>& check_metadata = {});
void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);

}  // namespace plait::detail
