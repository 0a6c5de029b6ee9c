#include "c_api/options.hpp"

#include <set>
#include <utility>

namespace plait::detail::c_api {
namespace {

void expect(bool holds, const plait_option& option, const char* what) {
  if (!holds) refuse("{} must be {}", quote(option.name), what);
}

template <class Item>
std::span<const Item> items_of(const plait_option& option, int type, const char* what) {
  expect(option.type == type, option, what);
  return list_of(static_cast<const Item*>(option.pointer), option.count, option.name);
}

template <class Opaque>
std::vector<Opaque*> handles_of(const plait_option& option) {
  if (option.type == PLAIT_OPTION_HANDLE) return {static_cast<Opaque*>(as_handle(option))};
  const auto handles = items_of<Opaque*>(option, PLAIT_OPTION_HANDLES, "a list of handles");
  return {handles.begin(), handles.end()};
}

std::string listed(const std::vector<std::string_view>& names) {
  return names.empty() ? "none" : join(names, ", ", [](std::string_view name) { return name; });
}

}  // namespace

void convert(const plait_option& option, std::int64_t& value) {
  expect(option.type == PLAIT_OPTION_INTEGER, option, "an integer");
  value = option.integer;
}

void convert(const plait_option& option, std::uint64_t& value) {
  value = static_cast<std::uint64_t>(as<std::int64_t>(option));
}

void convert(const plait_option& option, int& value) {
  expect(std::in_range<int>(as<std::int64_t>(option)), option, "an integer of 32 bits");
  value = static_cast<int>(option.integer);
}

void convert(const plait_option& option, bool& value) {
  expect(option.type == PLAIT_OPTION_INTEGER && (option.integer == 0 || option.integer == 1), option,
         "the integer 0 or 1");
  value = option.integer == 1;
}

void convert(const plait_option& option, double& value) {
  expect(option.type == PLAIT_OPTION_REAL || option.type == PLAIT_OPTION_INTEGER, option, "a number");
  value = option.type == PLAIT_OPTION_REAL ? option.real : static_cast<double>(option.integer);
}

void convert(const plait_option& option, std::string& value) {
  expect(option.type == PLAIT_OPTION_TEXT && option.pointer != nullptr, option, "text");
  value = static_cast<const char*>(option.pointer);
}

void convert(const plait_option& option, DType& value) { value = dtype_from(as<std::int64_t>(option)); }

void convert(const plait_option& option, Device& value) { value = as<std::string>(option); }

void convert(const plait_option& option, std::vector<std::int64_t>& value) {
  const auto items = option.type == PLAIT_OPTION_INTEGER
                         ? std::span(&option.integer, 1)
                         : items_of<std::int64_t>(option, PLAIT_OPTION_INTEGERS, "a list of integers");
  value.assign(items.begin(), items.end());
}

void convert(const plait_option& option, std::vector<double>& value) {
  if (option.type == PLAIT_OPTION_REAL || option.type == PLAIT_OPTION_INTEGER) {
    value = {as<double>(option)};
  } else {
    const auto items = items_of<double>(option, PLAIT_OPTION_REALS, "a list of reals");
    value.assign(items.begin(), items.end());
  }
}

void convert(const plait_option& option, Axes& value) { value = as<std::vector<std::int64_t>>(option); }

void convert(const plait_option& option, Dims& value) {
  value = option.type == PLAIT_OPTION_DIMS
              ? dims_from(static_cast<const plait_dim*>(option.pointer), option.count)
              : Dims(as<Shape>(option));
}

void convert(const plait_option& option, Tensor& value) {
  value = held(static_cast<plait_tensor*>(as_handle(option)));
}

void convert(const plait_option& option, std::vector<Tensor>& value) {
  for (plait_tensor* handle : handles_of<plait_tensor>(option)) value.push_back(held(handle));
}

void convert(const plait_option& option, std::vector<Event>& value) {
  for (plait_event* handle : handles_of<plait_event>(option)) value.push_back(held(handle));
}

void convert(const plait_option& option, std::optional<Queue>& value) {
  value = held(static_cast<plait_queue*>(as_handle(option)));
}

void convert(const plait_option& option, std::optional<Operand>& value) {
  switch (option.type) {
    case PLAIT_OPTION_HANDLE: value = as<Tensor>(option); break;
    case PLAIT_OPTION_INTEGER: value = option.integer; break;
    default: value = as<double>(option);
  }
}

void convert(const plait_option& option, NamedArrays& value) {
  const auto entries = items_of<plait_option>(option, PLAIT_OPTION_OPTIONS, "a list of named arrays");
  value = named_handles<plait_array>(entries.data(), entries.size());
}

void convert(const plait_option& option, OutputArrays& value) {
  for (int position = 0; plait_array * handle : handles_of<plait_array>(option)) {
    if (handle != nullptr) value.emplace(position, held(handle));
    ++position;
  }
}

std::int64_t as_choice(const plait_option& option, const std::vector<std::string_view>& members) {
  const auto text = as<std::string>(option);
  const auto member = std::ranges::find(members, text);
  if (member == members.end())
    refuse("{} must be one of {}, got {}", quote(option.name), listed(members), quote(text));
  return member - members.begin();
}

void* as_handle(const plait_option& option) {
  expect(option.type == PLAIT_OPTION_HANDLE && option.pointer != nullptr, option, "a handle");
  return const_cast<void*>(option.pointer);
}

std::span<const plait_option> checked_options(const plait_option* options, std::size_t count) {
  const auto list = list_of(options, count, "a list of options");
  std::set<std::string_view> names;
  for (const plait_option& option : list) {
    if (!names.insert(required(option.name, "the name of an option")).second)
      refuse("{} is given twice", quote(option.name));
  }
  return list;
}

const plait_option* Options::find(std::string_view name) {
  if (std::ranges::count(known_, name) == 0) known_.push_back(name);
  const auto option = std::ranges::find(options_, name, &plait_option::name);
  return option != options_.end() ? &*option : nullptr;
}

const plait_option& Options::at(std::string_view name) {
  const plait_option* option = find(name);
  if (option == nullptr) refuse("{} must be given", quote(name));
  return *option;
}

void Options::finish() const {
  for (const plait_option& option : options_) {
    if (std::ranges::count(known_, std::string_view(option.name)) == 0)
      refuse("{} is unknown; the names here are: {}", quote(option.name), listed(known_));
  }
}

}  // namespace plait::detail::c_api
