#include "plait/catalog.hpp"

#include "ops/build.hpp"

namespace plait {

using namespace detail;

namespace {

const char* gradient_source(const OpDef& op) {
  // The compiler itself expands or differentiates these.
  if (contains(std::to_array<std::string_view>({"complex", "real", "imag", "gradients", "if", "loop"}),
               op.name))
    return "decomposition";
  if (!op.gradient) return op.decompose ? "decomposition" : "none";
  const auto* rule = op.gradient.target<decltype(&no_gradient)>();
  return rule != nullptr && *rule == no_gradient ? "none" : "rule";
}

}  // namespace

std::vector<OperationInfo> operations() {
  std::vector<OperationInfo> found;
  for (const auto& [name, op] : all_ops()) {
    if (op.signature.empty()) continue;
    found.push_back(
        {std::string(name), op.signature, gradient_source(op), {op.kernels.begin(), op.kernels.end()}});
  }
  return found;
}

}  // namespace plait
