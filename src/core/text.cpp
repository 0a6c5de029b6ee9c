#define FMT_HEADER_ONLY
#define XXH_INLINE_ALL
#include "core/text.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <array>
#include <filesystem>

namespace plait {
namespace {
thread_local const Site* outermost_site = nullptr;
}

SiteScope::SiteScope(Site site) : site_(site) {
  if (outermost_site == nullptr) outermost_site = &site_;
}

SiteScope::~SiteScope() {
  if (outermost_site == &site_) outermost_site = nullptr;
}

namespace detail {

namespace {

/// Made while there is still memory, and never destroyed. Copies share its text.
const Error* const no_memory = new Error("out of memory", ErrorKind::out_of_memory);

}  // namespace

Error as_error(const std::exception& thrown) noexcept try {
  if (const auto* error = dynamic_cast<const Error*>(&thrown)) return *error;
  if (dynamic_cast<const std::bad_alloc*>(&thrown) != nullptr) return *no_memory;
  return Error(thrown.what());
} catch (const std::bad_alloc&) {
  return *no_memory;
}

std::string format_arguments(std::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

void append_arguments(std::string& text, std::string_view pattern, fmt::format_args arguments) {
  fmt::memory_buffer buffer;
  fmt::vformat_to(fmt::appender(buffer), pattern, arguments);
  text.append(buffer.data(), buffer.size());
}

std::string quote(std::string_view text) { return fmt::format("{:?}", text); }

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string describe_site(const Site& site) {
  const Site& chosen = outermost_site != nullptr ? *outermost_site : site;
  const std::string_view path = chosen.file;
  constexpr std::array<char, 3> separators = {'/', std::filesystem::path::preferred_separator};
  return fmt::format("{}:{}", path.substr(path.find_last_of(separators.data()) + 1), chosen.line);
}

}  // namespace detail
}  // namespace plait
