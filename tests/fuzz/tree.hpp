#pragma once

#include <nlohmann/json.hpp>

#include "fuzz.hpp"

// Every format with a structure is taken apart into a JSON tree, so that one mutator serves them all.
namespace plait::fuzz {

using Json = nlohmann::json;

/// Changes, adds or removes one value, or changes all values that are like it. What it puts in is mostly what
/// it has seen in the same place in other trees.
void mutate_tree(Json& tree, Dice& dice);

/// The values under `key`, at any depth.
std::vector<Json*> find_all(Json& tree, const std::string& key);

/// The number of elements in a shape, or nothing unless they are few.
std::optional<std::size_t> small_count(const Json& shape);

}  // namespace plait::fuzz
