#pragma once

#include <string>
#include <vector>

namespace plait {

/// A kind of node that graphs and files hold. Most have the name of the function that builds them.
struct OperationInfo {
  std::string name = {};
  /// Its operands and attributes, in the notation of docs/stored-operations.md.
  std::string signature = {};
  /// "rule" if it has one of its own, "decomposition" if its formula is differentiated, or "none".
  std::string gradient = {};
  /// The hand-written kernels that back ends may compute it with.
  std::vector<std::string> kernels = {};
};

/// Every operation of this version, sorted by name.
std::vector<OperationInfo> operations();

}  // namespace plait
