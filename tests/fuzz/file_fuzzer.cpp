// Feeds the loader any bytes. It must refuse them with an `Error`, or give a cache whose every row
// can be read, and which comes back the same from a file of its own.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>

#include "cache/file.hpp"
#include "cpu/backend.hpp"
#include "file/crc32.hpp"
#include "file/header.hpp"

namespace splitfuse::detail {

// Loading and saving compute nothing, so this program is built without the kernels.
const Backend& CpuBackend::instance() {
  alignas(Backend) static const std::byte never_called[sizeof(Backend)]{};
  return *reinterpret_cast<const Backend*>(never_called);
}

namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);

struct StringSink final : Sink {
  void reserve(int64_t num_bytes) override { bytes.resize(num_bytes); }
  void write(int64_t offset, Bytes piece) override {
    std::ranges::copy(piece, std::as_writable_bytes(std::span(bytes)).subspan(offset).begin());
  }

  std::string bytes;
};

KVCache loaded(const std::string& file) {
  return read_cache(MemorySource(std::as_bytes(std::span(file))), "the input");
}

std::string saved(const KVCache& cache) {
  StringSink sink;
  write_cache(cache, {}, sink);
  return sink.bytes;
}

/// Makes the header's length and the checksum right, or hardly a mutation would get past them.
std::string repaired(std::string file) {
  const size_t checksum_at = kLengthBytes + kHeaderStart.size();
  const size_t covered = checksum_at + kBlankChecksum.size();
  const size_t last_braces = file.find("]}}");
  if (file.size() < covered || last_braces == std::string::npos) return file;
  const uint64_t length =
      std::min(file.size(), file.find_first_not_of(' ', last_braces + 3)) - kLengthBytes;
  std::memcpy(file.data(), &length, kLengthBytes);
  char digits[kBlankChecksum.size() + 1];
  std::snprintf(digits, sizeof(digits), "%08x",
                extend_crc32(0, std::as_bytes(std::span(file)).subspan(covered)));
  return file.replace(checksum_at, kBlankChecksum.size(), digits);
}

void fuzz(const std::string& file) {
  std::optional<KVCache> cache;
  try {
    cache = loaded(file);
  } catch (const Error&) {
    return;
  }
  const std::string again = saved(*cache);
  if (saved(loaded(again)) != again) std::abort();
}

}  // namespace
}  // namespace splitfuse::detail

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string file(reinterpret_cast<const char*>(data), size);
  splitfuse::detail::fuzz(file);
  splitfuse::detail::fuzz(splitfuse::detail::repaired(file));
  return 0;
}
