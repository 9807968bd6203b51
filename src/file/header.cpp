#include "file/header.hpp"

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "core/arithmetic.hpp"

namespace splitfuse::detail {
namespace {

constexpr std::pair<std::string_view, int> kElementBytes[] = {
    {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"I16", 2}, {"F16", 2},
    {"BF16", 2}, {"I32", 4}, {"F32", 4}, {"I64", 8},     {"F64", 8},     {"C64", 8}};
constexpr size_t kMaxRank = 16;

bool is_printable(char letter) { return letter >= ' ' && letter <= '~'; }

std::string quote(std::string_view text) {
  require(std::ranges::all_of(text, is_printable), "names and metadata must be printable ASCII");
  std::string json = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += letter;
  }
  return json + '"';
}

/// Reads the JSON that a header can hold. The caller says what comes next, so nothing recurses.
class JsonReader {
 public:
  explicit JsonReader(std::string_view json) : json_(json) {}

  /// Calls `read_value(key)` for each member.
  template <class ReadValue>
  void object(const ReadValue& read_value) {
    std::set<std::string> keys;
    sequence('{', '}', [&] {
      const auto [key, is_new] = keys.insert(string());
      check(is_new, "a name that has not come before");
      expect(':');
      read_value(*key);
    });
  }

  std::vector<int64_t> sizes() {
    std::vector<int64_t> numbers;
    sequence('[', ']', [&] {
      check(numbers.size() < kMaxRank, "the end of a list");
      numbers.push_back(size());
    });
    return numbers;
  }

  std::string string() {
    expect('"');
    std::string text;
    for (char letter = next(); letter != '"'; letter = next()) {
      if (letter == '\\') {
        letter = next();
        if (letter != '"' && letter != '\\') letter = '?';
      }
      text += is_printable(letter) ? letter : '?';
    }
    return text;
  }

  void finish() {
    skip_blanks();
    check(position_ == json_.size(), "its end");
  }

  void check(bool is_there, std::string_view expected) const {
    require(is_there, "it is damaged: byte {} of its header should be {}", position_, expected);
  }

 private:
  template <class ReadItem>
  void sequence(char opening, char closing, const ReadItem& read_item) {
    expect(opening);
    if (accept(closing)) return;
    do {
      read_item();
    } while (accept(','));
    expect(closing);
  }

  int64_t size() {
    skip_blanks();
    int64_t number = -1;
    const char* first = json_.data();
    const char* end = std::from_chars(first + position_, first + json_.size(), number).ptr;
    check(number >= 0 && number <= kMaxBytes, "a size from 0 to 2^56");
    position_ = end - first;
    return number;
  }

  char next() {
    check(position_ < json_.size(), "the rest of a string");
    return json_[position_++];
  }

  bool accept(char mark) {
    skip_blanks();
    if (position_ == json_.size() || json_[position_] != mark) return false;
    ++position_;
    return true;
  }

  void expect(char mark) { check(accept(mark), std::string{'\'', mark, '\''}); }

  void skip_blanks() {
    position_ = std::min(json_.size(), json_.find_first_not_of(" \t\r\n", position_));
  }

  std::string_view json_;
  size_t position_ = 0;
};

TensorInfo read_tensor(JsonReader& reader, const std::string& name) {
  TensorInfo tensor{.name = name, .dtype = {}, .shape = {}};
  std::vector<int64_t> offsets;
  int num_fields = 0;
  reader.object([&](const std::string& field) {
    if (field == "dtype") {
      tensor.dtype = reader.string();
    } else {
      reader.check(field == "shape" || field == "data_offsets", "after a field of a tensor");
      (field == "shape" ? tensor.shape : offsets) = reader.sizes();
    }
    ++num_fields;
  });
  reader.check(num_fields == 3 && offsets.size() == 2, "after a type, a shape and two offsets");
  tensor.begin = offsets[0];
  tensor.end = offsets[1];
  return tensor;
}

}  // namespace

int64_t TensorInfo::element_bytes() const {
  for (const auto& [known, bytes] : kElementBytes) {
    if (dtype == known) return bytes;
  }
  fail("the tensor {} has the unknown type '{}'", name, dtype);
}

int64_t TensorInfo::num_bytes() const {
  int64_t bytes = element_bytes();
  // Empty axes come last, or they would hide an overflow of the strides.
  for (const int64_t size : shape)
    bytes = checked_product(name, {bytes, std::max<int64_t>(1, size)});
  return std::ranges::count(shape, 0) == 0 ? bytes : 0;
}

std::string list_to_json(const std::vector<int64_t>& numbers) {
  std::string list;
  for (const int64_t number : numbers) {
    list.append(list.empty() ? "" : ",").append(std::to_string(number));
  }
  return '[' + list + ']';
}

std::string to_json(const Header& header) {
  std::string json = std::string(kHeaderStart).append(kBlankChecksum) + '"';
  for (const auto& [key, value] : header.metadata) json += ',' + quote(key) + ':' + quote(value);
  json += '}';
  for (const TensorInfo& tensor : header.tensors) {
    json += ',' + quote(tensor.name) + R"(:{"dtype":)" + quote(tensor.dtype) + R"(,"shape":)" +
            list_to_json(tensor.shape) + R"(,"data_offsets":)" +
            list_to_json({tensor.begin, tensor.end}) + '}';
  }
  return json + '}';
}

Header parse_header(std::string_view json) {
  Header header;
  JsonReader reader(json);
  reader.object([&](const std::string& name) {
    if (name == "__metadata__") {
      reader.object([&](const std::string& key) { header.metadata[key] = reader.string(); });
    } else {
      header.tensors.push_back(read_tensor(reader, name));
    }
  });
  reader.finish();
  return header;
}

}  // namespace splitfuse::detail
