#include "batch/visibility.hpp"

#include "core/require.hpp"

namespace splitfuse {

Band Band::from(const Window& window) {
  if (const auto size = window.size()) {
    require(*size >= 1, "window is {}, but must show at least 1 key", *size);
    return {std::min(*size - 1, kOpen), 0};
  }
  const Band band{std::clamp(window.left().value_or(kOpen), -kOpen, kOpen),
                  std::clamp(window.right().value_or(kOpen), -kOpen, kOpen)};
  require(band.left + band.right >= 0,
          "window is ({}, {}), which shows no key: left + right must be at least 0", band.left,
          band.right);
  return band;
}

}  // namespace splitfuse
