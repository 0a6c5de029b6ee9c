#include "formats/file_io.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>

#include "core/text.hpp"

namespace plait::detail {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "files hold elements as they lie in memory");

[[noreturn]] void fail_with_errno() { fail("{}", std::generic_category().message(errno)); }

/// A new file in `folder`, which is removed again unless it is renamed.
class TemporaryFile {
 public:
  explicit TemporaryFile(const fs::path& folder) {
    static std::atomic<unsigned> count = 0;
    do {
      path_ = folder / format(".plait-{}-{}.tmp", ::getpid(), count++);
      descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (descriptor_ < 0 && errno == EEXIST);
    if (descriptor_ < 0) fail_with_errno();
  }
  ~TemporaryFile() {
    ::close(descriptor_);
    if (!path_.empty()) ::unlink(path_.c_str());
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;

  const fs::path& path() const { return path_; }

  void write(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) fail_with_errno();
      bytes.remove_prefix(std::max<ssize_t>(written, 0));
    }
  }

  void rename_to(const fs::path& target) {
    // The contents must reach the disk before the name does.
    if (::fsync(descriptor_) != 0 || ::rename(path_.c_str(), target.c_str()) != 0) fail_with_errno();
    path_.clear();
  }

 private:
  fs::path path_;
  int descriptor_ = -1;
};

}  // namespace

void write_atomically(const fs::path& path, const std::vector<std::string_view>& pieces) {
  // A link is written through, rather than replaced.
  const fs::path target = fs::weakly_canonical(fs::absolute(path));
  const fs::file_status old = fs::status(target);
  if (fs::exists(old) && !fs::is_regular_file(old)) fail("it is not a regular file");
  TemporaryFile file(target.parent_path());
  if (fs::exists(old)) fs::permissions(file.path(), old.permissions());
  for (const std::string_view piece : pieces) file.write(piece);
  file.rename_to(target);
}

void working_on(std::string_view verb, const fs::path& path, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    fail_because(error, "cannot {} {}", verb, quote(path.string()));
  }
}

std::string_view bytes_in(const Array& array) {
  return {static_cast<const char*>(array.data()), array.descriptor().byte_size()};
}

void check_booleans(const Array& array) {
  if (array.dtype() == boolean && std::ranges::any_of(bytes_in(array), [](char byte) { return byte & ~1; }))
    fail("a bool is neither 0 nor 1");
}

}  // namespace plait::detail
