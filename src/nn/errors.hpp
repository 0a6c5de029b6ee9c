#pragma once

#include <string>

#include "plait/error.hpp"

namespace plait::detail {

inline std::string in_quotes(const std::string& name) { return '"' + name + '"'; }

/// `subject: message (built at train.cpp:31)`, like the errors of operations.
inline Error building_error(const std::string& subject, const std::string& message, const Site& site) {
  const std::string path = site.file;
  return Error(subject + ": " + message + " (built at " + path.substr(path.find_last_of("/\\") + 1) + ":" +
               std::to_string(site.line) + ")");
}

/// Throws an error that names the layer being applied, and the line that applied the outermost one.
[[noreturn]] void fail_in_layer(const std::string& message);

}  // namespace plait::detail
