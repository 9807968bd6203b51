#include "file/tensor_file.hpp"

#include <bit>
#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/buffer.hpp"
#include "file/crc32.hpp"

namespace splitfuse::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// | header's length | kHeaderStart | checksum | rest of the header | tensors |
//                                             ^ The checksum covers all from here.
constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr int64_t kCoveredHeaderStart = kHeaderStart.size() + kBlankChecksum.size();
constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The limit of the safetensors library.
/// Small enough to be still in the CPU's cache when the checksum passes over it.
constexpr int64_t kChunkBytes = 256 << 10;

Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string to_hex(uint32_t crc) {
  char digits[kBlankChecksum.size() + 1];
  std::snprintf(digits, sizeof(digits), "%08" PRIx32, crc);
  return digits;
}

/// Gathers small pieces into large writes, and keeps their checksum.
class ChunkWriter {
 public:
  ChunkWriter(Sink& sink, int64_t offset) : sink_(sink), offset_(offset) {}

  void append(Bytes bytes) {
    while (!bytes.empty()) {
      const Bytes piece = bytes.first(std::min(bytes.size(), kChunkBytes - chunk_.size()));
      chunk_.insert(chunk_.end(), piece.begin(), piece.end());
      bytes = bytes.subspan(piece.size());
      if (chunk_.size() == kChunkBytes) flush();
    }
  }

  void flush() {
    crc_ = extend_crc32(crc_, chunk_);
    sink_.write(offset_, chunk_);
    offset_ += std::ssize(chunk_);
    chunk_.clear();
  }

  [[nodiscard]] uint32_t crc() const { return crc_; }

 private:
  Sink& sink_;
  int64_t offset_;
  std::vector<std::byte> chunk_;
  uint32_t crc_ = 0;
};

/// Starts on a cache line. Only a large tensor is worth a mapping of its own, for its huge pages.
std::shared_ptr<std::byte> allocate(int64_t num_bytes) {
  if (num_bytes >= kChunkBytes) return map_zeroed(num_bytes);
  const auto buffer = std::make_shared<Buffer>();
  buffer->reserve(std::max<int64_t>(1, num_bytes));
  return {buffer, buffer->data()};
}

}  // namespace

void write_tensor_file(Sink& sink, FileKind kind, Metadata metadata,
                       std::vector<OutgoingTensor> tensors) {
  Header header{std::move(metadata), {}};
  header.metadata["content"] = kind.content;
  header.metadata["version"] = std::to_string(kind.version);
  // The format allows no gaps, so only this order aligns every tensor for those who map the file.
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return a.info.element_bytes() > b.info.element_bytes();
  });
  int64_t data_bytes = 0;
  for (OutgoingTensor& tensor : tensors) {
    tensor.info.begin = data_bytes;
    tensor.info.end = data_bytes += tensor.info.num_bytes();
    header.tensors.push_back(tensor.info);
  }
  std::string json = to_json(header);
  json.resize(round_up(std::ssize(json), kLengthBytes), ' ');
  const int64_t length = std::ssize(json);
  require(length <= kMaxHeaderBytes, "the metadata makes a header of {} bytes, but {} are allowed",
          length, kMaxHeaderBytes);

  sink.reserve(kLengthBytes + length + data_bytes);
  ChunkWriter writer(sink, kLengthBytes + kCoveredHeaderStart);
  writer.append(bytes_of(json).subspan(kCoveredHeaderStart));
  for (const auto& [info, emit] : tensors) {
    int64_t left = info.end - info.begin;
    emit([&](Bytes bytes) {
      left -= std::ssize(bytes);
      if (left >= 0) writer.append(bytes);
    });
    require(left == 0, "the bytes of the tensor {} do not match its shape", info.name);
  }
  writer.flush();
  sink.write(0, std::as_bytes(std::span(&length, 1)));
  sink.write(kLengthBytes, bytes_of(std::string(kHeaderStart) + to_hex(writer.crc())));
}

TensorReader::TensorReader(const Source& source, FileKind kind) : source_(source) {
  const int64_t size = source.size();
  require(size > kLengthBytes, "it has only {} bytes, so it is cut short or is no cache", size);
  uint64_t length = 0;
  char first = 0;
  source.read(0, std::as_writable_bytes(std::span(&length, 1)));
  source.read(kLengthBytes, std::as_writable_bytes(std::span(&first, 1)));
  require(first == '{' && length <= kMaxHeaderBytes,
          "it is no safetensors file, or its start is damaged");
  data_start_ = kLengthBytes + static_cast<int64_t>(length);
  require(data_start_ <= size, "it is cut short: it has {} bytes, but its header alone takes {}",
          size, data_start_);

  std::string json(length, ' ');
  source.read(kLengthBytes, std::as_writable_bytes(std::span(json)));
  header_ = parse_header(json);
  check_kind(kind);
  check_sizes();
  require(json.starts_with(kHeaderStart) && text("checksum").size() == kBlankChecksum.size(),
          "it does not start with its checksum, so it is damaged or another program rewrote it");
  header_crc_ = extend_crc32(0, bytes_of(json).subspan(kCoveredHeaderStart));
}

void TensorReader::check_kind(FileKind kind) const {
  require(header_.metadata.contains("content"), "it holds tensors, but no {}", kind.content);
  require(text("content") == kind.content, "it holds a {}, not a {}", text("content"),
          kind.content);
  const int64_t version = number("version");
  require(version >= 1, "it is damaged: its version is {}", version);
  require(version <= kind.version,
          "it has version {}, but this release of splitfuse reads only up to version {}", version,
          kind.version);
}

void TensorReader::check_sizes() const {
  int64_t end = 0;
  for (const TensorInfo& tensor : header_.tensors) {
    require(tensor.begin == end && tensor.end - tensor.begin == tensor.num_bytes(),
            "it is damaged: the tensor {} of shape {} takes {} bytes from {} on, not those from {} "
            "to {}",
            tensor.name, list_to_json(tensor.shape), tensor.num_bytes(), end, tensor.begin,
            tensor.end);
    end = tensor.end;
  }
  const int64_t described = data_start_ + end;
  require(described == source_.size(), "it is {}: it has {} bytes, but its header describes {}",
          described > source_.size() ? "cut short" : "damaged", source_.size(), described);
}

std::vector<std::shared_ptr<std::byte>> TensorReader::read_tensors() const {
  std::vector<std::shared_ptr<std::byte>> memory;
  memory.reserve(header_.tensors.size());
  for (const TensorInfo& tensor : header_.tensors) memory.push_back(allocate(tensor.num_bytes()));
  uint32_t crc = header_crc_;
  for (size_t index = 0; index < memory.size(); ++index) {
    const TensorInfo& tensor = header_.tensors[index];
    for (int64_t offset = tensor.begin; offset < tensor.end; offset += kChunkBytes) {
      const std::span chunk(memory[index].get() + (offset - tensor.begin),
                            std::min(kChunkBytes, tensor.end - offset));
      source_.read(data_start_ + offset, chunk);
      crc = extend_crc32(crc, chunk);
    }
  }
  require(to_hex(crc) == text("checksum"), "it is damaged: its checksum is {}, but should be {}",
          to_hex(crc), text("checksum"));
  return memory;
}

const std::string& TensorReader::text(std::string_view key) const {
  const auto entry = header_.metadata.find(key);
  require(entry != header_.metadata.end(), "it is damaged: its metadata lacks '{}'", key);
  return entry->second;
}

int64_t TensorReader::number(std::string_view key) const {
  const std::string& digits = text(key);
  int64_t value = -1;
  const char* end = digits.data() + digits.size();
  require(std::from_chars(digits.data(), end, value).ptr == end && value >= 0,
          "it is damaged: its {} is '{}', but must be a whole number", key, digits);
  return value;
}

}  // namespace splitfuse::detail
