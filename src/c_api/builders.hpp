#pragma once

#include "c_api/options.hpp"

namespace plait::detail::c_api {

/// A public function that is not just one stored node, and so is called through its C++ builder.
struct Builder {
  /// Or -1 for any number.
  int operand_count;
  std::vector<Tensor> (*build)(const std::vector<Tensor>& operands, Options& attributes);
};

/// Null if there is none.
const Builder* find_builder(std::string_view name);

}  // namespace plait::detail::c_api
