#include "tree.hpp"

#include <array>
#include <limits>

namespace plait::fuzz {
namespace {

/// A value, with a label that it shares with those that mean the same, such as "pad/mode".
struct Place {
  Json* value;
  std::string label;
};

void list_places(Json& value, const std::string& label, std::string owner, std::vector<Place>& places) {
  places.push_back({&value, label});
  if (value.is_array()) {
    for (Json& item : value) list_places(item, label + "[]", owner, places);
  } else if (value.is_object()) {
    for (const char* key : {"operation", "op_type", "attribute_name"}) {
      if (value.contains(key)) owner = value[key].dump(-1, ' ', false, Json::error_handler_t::ignore);
    }
    for (const auto& [key, item] : value.items()) {
      const bool names_owner = key == "operation" || key == "op_type";
      list_places(item, names_owner ? key : owner + "/" + key, owner, places);
    }
  }
}

/// Changing a name mostly breaks a reference, and teaches nothing.
bool is_dull(const Place& place) {
  for (const char* word : {"/site", "/name", "/input[", "/output[", "/seed", "/scopes", "attribute_name"}) {
    if (place.label.find(word) != std::string::npos) return true;
  }
  return false;
}

/// Some of the values that have been seen under a label.
std::vector<Json>& seen(const std::string& label) {
  static std::map<std::string, std::vector<Json>> by_label;
  return by_label[label];
}

void remember(const Place& place, Dice& dice) {
  constexpr std::size_t most_kept = 200, most_kept_trees = 8;
  std::vector<Json>& values = seen(place.label);
  if (std::ranges::count(values, *place.value) != 0) return;
  const bool is_full = values.size() >= (place.value->is_structured() ? most_kept_trees : most_kept);
  (is_full ? dice.pick(values) : values.emplace_back()) = *place.value;
}

Json changed(Json value, const std::string& label, Dice& dice) {
  static const Json strangers = Json::parse(R"([null, 0, -1, 0.5, true, "", "operand", "n", [], [0], {}])");
  if (dice.one_in(40)) return dice.pick(strangers);
  if (value.is_number_integer()) return dice.integer(value);
  if (value.is_number_float()) return dice.real();
  if (value.is_boolean()) return !value;
  if (value.is_binary() && !value.get_binary().empty()) {
    Json::binary_t& bytes = value.get_binary();
    const std::size_t width = std::min(std::size_t{1} << dice.below(4), bytes.size());
    const std::int64_t number = dice.integer(0);
    std::memcpy(&bytes[dice.below(bytes.size() / width) * width], &number, width);
    return value;
  }
  if (value.is_string() && dice.one_in(6)) {
    auto& text = value.get_ref<std::string&>();
    constexpr std::string_view letters = "abij.,->/ 019";
    text.replace(dice.below(text.size() + 1), dice.below(2), dice.below(3), dice.pick(letters));
    return value;
  }
  const Json known = seen(label).empty() ? value : dice.pick(seen(label));
  if (!value.is_structured() || value.type() != known.type() || dice.one_in(4)) return known;
  if (!value.empty() && dice.one_in(2)) {
    value.erase(std::next(value.begin(), dice.below(value.size())));
  } else if (value.is_array()) {
    const Json item = known.empty() ? Json(1) : dice.pick(known);
    value.insert(value.begin() + dice.below(value.size() + 1), item);
  } else if (!known.empty()) {
    const auto entry = std::next(known.begin(), dice.below(known.size()));
    value[entry.key()] = *entry;
  }
  return value;
}

}  // namespace

std::int64_t Dice::integer(std::int64_t old) {
  const auto near = [&](std::uint64_t middle) { return static_cast<std::int64_t>(middle + below(3) - 1); };
  switch (below(10)) {
    case 0:
    case 1: return near(old);
    case 2:
    case 3: return near(std::uint64_t{1} << (2 + below(7)));
    case 4: return near(std::uint64_t{1} << below(64));
    case 5: {
      static constexpr std::array bits = {31, 32, 56, 62, 63, 63};
      const std::uint64_t edge = std::uint64_t{1} << pick(bits);
      return near(one_in(3) ? -edge : edge);
    }
    default: return static_cast<std::int64_t>(below(10)) - 2;
  }
}

double Dice::real() {
  using Limits = std::numeric_limits<double>;
  static constexpr std::array values = {0.0,
                                        0.3,
                                        0.5,
                                        1.0,
                                        1.5,
                                        2.0,
                                        7.0,
                                        1e-30,
                                        1e4,
                                        1e10,
                                        1e19,
                                        3e38,
                                        Limits::max(),
                                        Limits::infinity(),
                                        Limits::quiet_NaN()};
  return pick(values) * (one_in(4) ? -1 : 1);
}

void mutate_tree(Json& tree, Dice& dice) {
  std::vector<Place> places;
  list_places(tree, "", "", places);
  for (int i = 0; i < 8; ++i) remember(dice.pick(places), dice);

  // Numbers and lists of them are where the arithmetic is.
  const auto appeal = [](const Place& place) {
    const Json& value = *place.value;
    if (is_dull(place)) return 1;
    if (place.label.find("/operands") != std::string::npos) return 4;
    if (value.is_primitive()) return value.is_number() ? 40 : 20;
    return value.empty() || value.front().is_primitive() ? 8 : 3;
  };
  const Place* place = &dice.pick(places);
  while (std::cmp_greater_equal(dice.below(40), appeal(*place))) place = &dice.pick(places);

  const Json before = *place->value;
  const Json after = changed(before, place->label, dice);
  // Operands must agree on their lengths and types, so those change together.
  const bool changes_all = before.is_primitive() && dice.one_in(2);
  for (const Place& other : places) {
    if (&other == place || (changes_all && other.label == place->label && *other.value == before)) {
      *other.value = after;
      if (!changes_all) return;
    }
  }
}

std::vector<Json*> find_all(Json& tree, const std::string& key) {
  std::vector<Json*> found;
  if (tree.is_primitive()) return found;
  if (tree.contains(key)) found.push_back(&tree[key]);
  for (Json& item : tree) std::ranges::copy(find_all(item, key), std::back_inserter(found));
  return found;
}

std::optional<std::size_t> small_count(const Json& shape) {
  double count = 1;
  for (const Json& length : shape) count *= length.get<double>();
  return count >= 0 && count <= 1024 ? std::optional<std::size_t>(count) : std::nullopt;
}

}  // namespace plait::fuzz
