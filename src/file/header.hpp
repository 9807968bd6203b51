#pragma once

// The JSON at the start of a safetensors file.

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace splitfuse::detail {

/// Printable ASCII. Any other character of a foreign file is read as '?', for messages.
using Metadata = std::map<std::string, std::string, std::less<>>;

struct TensorInfo {
  std::string name;
  std::string dtype;  ///< As safetensors names it: "F32", "BF16", "U8".
  std::vector<int64_t> shape;
  /// Its bytes, counted from the end of the header.
  int64_t begin = 0;
  int64_t end = 0;

  /// Both refuse an unknown type, and the second a size that no machine could hold.
  [[nodiscard]] int64_t element_bytes() const;
  [[nodiscard]] int64_t num_bytes() const;
};

struct Header {
  Metadata metadata;
  std::vector<TensorInfo> tensors;
};

/// Every header that we write starts so, which gives the checksum a fixed place in the file.
inline constexpr std::string_view kHeaderStart = R"({"__metadata__":{"checksum":")";
inline constexpr std::string_view kBlankChecksum = "00000000";

/// The checksum is left blank.
std::string to_json(const Header& header);
/// Checks the syntax only.
Header parse_header(std::string_view json);

/// As in JSON and in messages: "[2,8,64]".
std::string list_to_json(const std::vector<int64_t>& numbers);

}  // namespace splitfuse::detail
