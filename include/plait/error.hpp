#pragma once

#include <cstdint>
#include <source_location>
#include <stdexcept>
#include <string>

namespace plait {

/// Later versions may add kinds.
enum class ErrorKind : std::uint8_t { failed, out_of_memory, cancelled };

/// The base of everything Plait throws. The object that threw stays usable.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, ErrorKind kind = ErrorKind::failed)
      : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

/// The line that built a node, quoted in errors. Builders take one as a last parameter: leave it out.
struct Site {
  Site(std::source_location location = std::source_location::current())
      : file(location.file_name()), line(static_cast<int>(location.line())) {}
  explicit Site(const char* file_name, int line_number) : file(file_name), line(line_number) {}

  const char* file;
  int line;
};

/// Attributes every node that this thread builds to one site, so that a layer or a language binding
/// reports its caller's line instead of its own. The outermost scope wins.
class SiteScope {
 public:
  explicit SiteScope(Site site);
  ~SiteScope();
  SiteScope(const SiteScope&) = delete;
  SiteScope& operator=(const SiteScope&) = delete;

 private:
  Site site_;
};

}  // namespace plait
