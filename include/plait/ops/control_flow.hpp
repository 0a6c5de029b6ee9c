#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "plait/tensor.hpp"

// Branches and loops that are decided while a graph runs.
//
// Each callable is called once, now, and what it builds becomes the body. A body may use any tensor of the
// graph and may create variables, as layers do. What it makes leaves it only by being returned. It cannot
// write a variable: carry the value as state and assign it afterwards. Dropout and batch norm advance their
// state each time a body runs.
namespace plait {

using Branch = std::function<std::vector<Tensor>()>;

/// The results of one of two branches; the other does not run. `condition` is one `bool`. Both must give the
/// same number of tensors, of the same types and ranks.
std::vector<Tensor> if_else(const Tensor& condition, const Branch& then_branch, const Branch& else_branch,
                            Site = {});

// The body of a loop returns the next state, with the types and shapes of the first. It may return further
// tensors after those. The loop gives the last state, followed by each of them stacked along a new first
// axis.

using ForBody = std::function<std::vector<Tensor>(const Tensor& index, const std::vector<Tensor>& state)>;

/// Runs `body` with `index`, an `i64` scalar, from 0 to `count - 1`. `count` is a number, or a tensor of one
/// integer that may change from run to run.
std::vector<Tensor> for_loop(const Operand& count, const std::vector<Tensor>& state, const ForBody& body,
                             Site = {});

using WhileCondition = std::function<Tensor(const std::vector<Tensor>& state)>;
using WhileBody = std::function<std::vector<Tensor>(const std::vector<Tensor>& state)>;

/// Runs `body` for as long as `condition`, which gives one `bool`, holds for the state.
std::vector<Tensor> while_loop(const std::vector<Tensor>& state, const WhileCondition& condition,
                               const WhileBody& body, Site = {});

using ScanBody =
    std::function<std::vector<Tensor>(const std::vector<Tensor>& state, const std::vector<Tensor>& items)>;

struct ScanOptions {
  /// Runs from the last position to the first, and leaves each stacked result at its item's position.
  bool reverse = false;
};

/// Runs `body` for each position along the first axis of `sequences`, with their `items` at that position.
std::vector<Tensor> scan(const std::vector<Tensor>& state, const std::vector<Tensor>& sequences,
                         const ScanBody& body, const ScanOptions& options = {}, Site = {});

/// Tensors by the name of an input.
using NamedTensors = std::map<std::string, Tensor, std::less<>>;

/// Builds `outputs`, which may belong to another graph, again with `arguments` in place of the inputs that
/// they depend on. Both graphs then share their variables.
std::vector<Tensor> call(const std::vector<Tensor>& outputs, const NamedTensors& arguments, Site = {});

}  // namespace plait
