#pragma once

// Files on a disk. What the system refuses is thrown as a std::system_error that names the path.

#include <filesystem>
#include <string>

#include "file/streams.hpp"

namespace splitfuse::detail {

/// Closes a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  /// Only once with success. A failure leaves its cause in errno.
  bool open(const std::filesystem::path& path, int flags);
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_ = -1;
};

class InputFile final : public Source {
 public:
  explicit InputFile(std::string path);

  [[nodiscard]] int64_t size() const override { return size_; }
  void read(int64_t offset, std::span<std::byte> bytes) const override;

 private:
  void check(bool succeeded) const;

  std::string path_;
  Descriptor file_;
  int64_t size_ = 0;
};

/// A new file that takes the place of `path` in one step, at `commit`. Until then `path` is as it
/// was, whatever happens to the process, the disk or the machine.
class ReplacementFile final : public Sink {
 public:
  explicit ReplacementFile(std::string path);
  ~ReplacementFile() override;

  void reserve(int64_t num_bytes) override;
  void write(int64_t offset, Bytes bytes) override;
  void commit();

 private:
  void check(bool succeeded) const;

  std::string path_;
  std::filesystem::path target_;     ///< `path_` without its symbolic links.
  std::filesystem::path temporary_;  ///< Empty while the new file has no name.
  Descriptor file_;
};

}  // namespace splitfuse::detail
