#pragma once

#include "c_api/boundary.hpp"

namespace plait::detail::c_api {

// An option's value as each type, or an error that names the option.
void convert(const plait_option& option, std::int64_t& value);
void convert(const plait_option& option, std::uint64_t& value);
void convert(const plait_option& option, int& value);
void convert(const plait_option& option, bool& value);
void convert(const plait_option& option, double& value);
void convert(const plait_option& option, std::string& value);
void convert(const plait_option& option, DType& value);
void convert(const plait_option& option, Device& value);
void convert(const plait_option& option, std::vector<std::int64_t>& value);
void convert(const plait_option& option, std::vector<double>& value);
void convert(const plait_option& option, Axes& value);
void convert(const plait_option& option, Dims& value);
void convert(const plait_option& option, Tensor& value);
void convert(const plait_option& option, std::vector<Tensor>& value);
void convert(const plait_option& option, std::vector<Event>& value);
void convert(const plait_option& option, std::optional<Queue>& value);
void convert(const plait_option& option, std::optional<Operand>& value);
void convert(const plait_option& option, NamedArrays& value);
void convert(const plait_option& option, OutputArrays& value);
template <class T>
void convert(const plait_option& option, std::optional<T>& value) {
  convert(option, value.emplace());
}

template <class T>
T as(const plait_option& option) {
  T value{};
  convert(option, value);
  return value;
}

/// The position of an option's text among the members of an enumeration.
std::int64_t as_choice(const plait_option& option, const std::vector<std::string_view>& members);
/// The pointer of a `PLAIT_HANDLE`.
void* as_handle(const plait_option& option);

/// The caller's options, each with a name of its own.
std::span<const plait_option> checked_options(const plait_option* options, std::size_t count);

/// Handles of one kind under names that the caller chooses.
template <class Opaque>
auto named_handles(const plait_option* options, std::size_t count) {
  std::map<std::string, Held<Opaque>, std::less<>> found;
  for (const plait_option& option : checked_options(options, count))
    found.emplace(option.name, held(static_cast<Opaque*>(as_handle(option))));
  return found;
}

/// Reads options by name, and remembers the names so that `finish` can refuse any others.
class Options {
 public:
  Options(const plait_option* options, std::size_t count) : options_(checked_options(options, count)) {}

  /// Null if it was not given.
  const plait_option* find(std::string_view name);
  const plait_option& at(std::string_view name);

  /// Leaves `field` at its default if the option was not given.
  template <class T>
  Options& read(std::string_view name, T& field) {
    if (const plait_option* option = find(name)) convert(*option, field);
    return *this;
  }
  template <class T>
  T get(std::string_view name, T fallback) {
    read(name, fallback);
    return fallback;
  }

  void finish() const;

 private:
  std::span<const plait_option> options_;
  std::vector<std::string_view> known_;
};

/// Reads what compiling and loading have in common.
template <class Settings>
Options& read_plan_options(Options& options, Settings& settings) {
  return options.read("device", settings.device)
      .read("threads", settings.threads)
      .read("deterministic", settings.deterministic)
      .read("allow_tf32", settings.allow_tf32)
      .read("max_plans", settings.max_plans);
}

}  // namespace plait::detail::c_api
