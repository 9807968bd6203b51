#include "file/disk.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "core/require.hpp"

namespace splitfuse::detail {
namespace {

namespace fs = std::filesystem;

void require_path(const std::string& path) {
  require(!path.empty() && path.find('\0') == std::string::npos,
          "path is empty or holds a NUL, but must name a file");
}

[[noreturn]] void fail_with_errno(const char* action, const std::string& path) {
  const int code = errno;
  throw std::system_error(code, std::generic_category(), format("cannot {} {}", action, path));
}

/// Whether it is an ordinary file. A folder gets its usual errno.
bool is_ordinary(const struct stat& status, const std::string& path) {
  require(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode),
          "path is {}, but must be an ordinary file, not a device or a pipe", path);
  errno = EISDIR;
  return S_ISREG(status.st_mode);
}

/// Also where the last link leads to no file yet.
fs::path without_links(fs::path path) {
  constexpr int kMaxLinks = 40;  // As in Linux, whose `stat` has refused any longer chain.
  for (int count = 0; count < kMaxLinks && fs::is_symlink(path); ++count) {
    path = path.parent_path() / fs::read_symlink(path);
  }
  return fs::absolute(path);
}

fs::path temporary_beside(const fs::path& target) {
  std::random_device random;
  return target.parent_path() / format(".splitfuse-{}-{}.tmp", random(), random());
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

bool Descriptor::open(const fs::path& path, int flags) {
  number_ = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
  return number_ >= 0;
}

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  require_path(path_);
  struct stat status {};
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  check(file_.open(path_, O_RDONLY | O_NONBLOCK) && fstat(file_.get(), &status) == 0 &&
        is_ordinary(status, path_));
  size_ = status.st_size;
}

void InputFile::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(file_.get(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    check(count >= 0);
    require(count > 0, "it was cut short while it was being read");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void InputFile::check(bool succeeded) const {
  if (!succeeded) fail_with_errno("load", path_);
}

ReplacementFile::ReplacementFile(std::string path) : path_(std::move(path)) {
  require_path(path_);
  struct stat old {};
  const bool exists = stat(path_.c_str(), &old) == 0;
  check(exists
            ? is_ordinary(old, path_) && faccessat(AT_FDCWD, path_.c_str(), W_OK, AT_EACCESS) == 0
            : errno == ENOENT);
  target_ = without_links(path_);
  // A file without a name vanishes with a process that is killed. Not every file system has them,
  // and naming one takes /proc.
  if (access("/proc/self/fd", F_OK) != 0 ||
      !file_.open(target_.parent_path(), O_WRONLY | O_TMPFILE)) {
    temporary_ = temporary_beside(target_);
    check(file_.open(temporary_, O_WRONLY | O_CREAT | O_EXCL));
  }
  // A cache tells of its prompt, so a private file stays so. Some file systems have no modes.
  if (exists) fchmod(file_.get(), old.st_mode & 0777U);
}

ReplacementFile::~ReplacementFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void ReplacementFile::reserve(int64_t num_bytes) {
  // Only to learn early that there is no room: the writes report any other trouble.
  check(fallocate(file_.get(), 0, 0, num_bytes) == 0 || (errno != ENOSPC && errno != EDQUOT));
}

void ReplacementFile::write(int64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file_.get(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    check(count > 0);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void ReplacementFile::commit() {
  check(fsync(file_.get()) == 0);
  if (temporary_.empty()) {
    temporary_ = temporary_beside(target_);
    const std::string nameless = format("/proc/self/fd/{}", file_.get());
    check(linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0);
  }
  check(rename(temporary_.c_str(), target_.c_str()) == 0);
  temporary_.clear();
  // The new file is in place, so a folder that cannot be synchronised is no failure to save.
  Descriptor folder;
  if (folder.open(target_.parent_path(), O_RDONLY | O_DIRECTORY)) fsync(folder.get());
}

void ReplacementFile::check(bool succeeded) const {
  if (!succeeded) fail_with_errno("save", path_);
}

}  // namespace splitfuse::detail
