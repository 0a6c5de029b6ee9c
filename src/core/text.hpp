#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

#include "plait/error.hpp"
#include "plait/shape.hpp"

namespace plait::detail {

using plait::to_string;

std::string format_arguments(std::string_view pattern, fmt::format_args arguments);
void append_arguments(std::string& text, std::string_view pattern, fmt::format_args arguments);

/// Any exception as an `Error`. For `std::bad_alloc` it allocates nothing.
Error as_error(const std::exception& thrown) noexcept;

template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_convertible_v<T, std::string_view>) {
    return value;
  } else {
    return to_string(value);
  }
}

/// `fmt::format` that also takes whatever has a `to_string`, and keeps fmt's heavy headers in one file. It is
/// an object, so that a call never finds `std::format` through its arguments.
inline constexpr auto format = [](std::string_view pattern, const auto&... arguments) -> std::string {
  return [&](const auto&... values) {
    return format_arguments(pattern, fmt::make_format_args(values...));
  }(printable(arguments)...);
};

/// `text += format(...)`, with no string in between.
template <class... Arguments>
void append_formatted(std::string& text, std::string_view pattern, const Arguments&... arguments) {
  [&](const auto&... values) {
    append_arguments(text, pattern, fmt::make_format_args(values...));
  }(printable(arguments)...);
}

template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view pattern, const Arguments&... arguments) {
  throw Error(format(pattern, arguments...));
}

/// Throws `cause` again, of the same kind, as "<context>: <its message>".
template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void fail_because(const std::exception& cause,
                                                         std::string_view context,
                                                         const Arguments&... arguments) {
  const Error error = as_error(cause);
  throw Error(format(context, arguments...) + ": " + error.what(), error.kind());
}

template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, const Show& show) {
  std::string text;
  std::string_view between;
  for (const auto& item : items) {
    text.append(between).append(show(item));
    between = separator;
  }
  return text;
}

inline std::string join(const std::vector<std::string>& items, std::string_view separator = ", ") {
  return join(items, separator, [](std::string_view item) { return item; });
}

/// In double quotes, with quotes and control characters escaped.
std::string quote(std::string_view text);

/// A 128-bit hash in hexadecimal.
std::string digest(std::string_view bytes);

/// "train.cpp:31" for `site`, or for the outermost `SiteScope` if there is one.
std::string describe_site(const Site& site);

}  // namespace plait::detail
