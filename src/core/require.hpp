#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

#include "splitfuse/dtype.hpp"
#include "splitfuse/error.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::detail {

inline std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << to_string(dtype);
}

std::ostream& operator<<(std::ostream& stream, Device device);

/// In a message a view stands for its shape: "[2, 8, 64]".
std::ostream& operator<<(std::ostream& stream, const ConstView& view);

/// Replaces each "{}" with the next argument. GCC 12 has no std::format.
template <class... Args>
std::string format(std::string_view pattern, const Args&... args) {
  std::ostringstream text;
  [[maybe_unused]] const auto substitute = [&](const auto& arg) {
    const size_t hole = pattern.find("{}");
    text << pattern.substr(0, hole) << arg;
    pattern.remove_prefix(hole == std::string_view::npos ? pattern.size() : hole + 2);
  };
  (substitute(args), ...);
  text << pattern;
  return text.str();
}

template <class Exception = Error, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view pattern, const Args&... args) {
  throw Exception(detail::format(pattern, args...));
}

/// The check at the door, in every build. It allocates only when it throws.
template <class Exception = Error, class... Args>
void require(bool condition, std::string_view pattern, const Args&... args) {
  if (!condition) fail<Exception>(pattern, args...);
}

inline void require_range(std::string_view name, int64_t value, int64_t least, int64_t most) {
  require(least <= value && value <= most, "{} is {}, but must be from {} to {}", name, value,
          least, most);
}

}  // namespace splitfuse::detail

// The library's own files see its internals without the prefix. Users never include this header.
namespace splitfuse {
using namespace detail;  // NOLINT(google-build-using-namespace)
}
