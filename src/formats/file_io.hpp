#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

#include "plait/array.hpp"

// What the readers and writers of every format share.
namespace plait::detail {

/// Replaces the file with the concatenation of `pieces`, whole or not at all.
void write_atomically(const std::filesystem::path& path, const std::vector<std::string_view>& pieces);

/// Runs `work`, and turns whatever it throws into an `Error` that starts `cannot <verb> "<path>": `.
void working_on(std::string_view verb, const std::filesystem::path& path, const std::function<void()>& work);

/// The elements of a dense host array.
std::string_view bytes_in(const Array& array);
/// Refuses a dense host array of `bool` that holds other bytes than 0 and 1, which kernels rely on.
void check_booleans(const Array& array);

}  // namespace plait::detail
