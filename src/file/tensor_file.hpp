#pragma once

// A safetensors file with a name for its content, a version and a checksum.
// docs/cache-files.md describes it.

#include <memory>

#include "core/require.hpp"
#include "file/header.hpp"
#include "file/streams.hpp"

namespace splitfuse::detail {

struct FileKind {
  std::string_view content;  ///< Such as "splitfuse.KVCache".
  int64_t version = 0;       ///< What this release writes. It reads every earlier one too.
};

using Append = std::function<void(Bytes)>;

struct OutgoingTensor {
  TensorInfo info;  ///< Without its offsets.
  /// Appends the row-major bytes, in pieces of any size.
  std::function<void(const Append&)> emit;
};

void write_tensor_file(Sink& sink, FileKind kind, Metadata metadata,
                       std::vector<OutgoingTensor> tensors);

/// Its errors speak of the file as "it": see `naming_the_file`.
class TensorReader {
 public:
  /// Reads only the header, and checks its kind, and its sizes against that of the file.
  TensorReader(const Source& source, FileKind kind);

  [[nodiscard]] const Header& header() const { return header_; }
  /// The memory of each of the header's tensors, once the checksum has proved right.
  [[nodiscard]] std::vector<std::shared_ptr<std::byte>> read_tensors() const;

  /// Entries of the metadata that must be there.
  [[nodiscard]] const std::string& text(std::string_view key) const;
  [[nodiscard]] int64_t number(std::string_view key) const;

 private:
  void check_kind(FileKind kind) const;
  void check_sizes() const;

  const Source& source_;
  Header header_;
  int64_t data_start_ = 0;
  uint32_t header_crc_ = 0;
};

/// Calls `load`, and puts the file's name before the cause of a refusal.
template <class Load>
auto naming_the_file(std::string_view name, const Load& load) {
  try {
    return load();
  } catch (const Error& error) {
    fail("cannot load {}: {}", name, error.what());
  }
}

}  // namespace splitfuse::detail
