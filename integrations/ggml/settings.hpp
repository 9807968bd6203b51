#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace splitfuse::ggml {

/// SPLITFUSE_APPROXIMATE. llama.cpp's cache has no room for a sketch, so only prompts gain.
inline bool approximates() {
  static const bool is_on = [] {
    const char* setting = std::getenv("SPLITFUSE_APPROXIMATE");
    const std::string value = setting == nullptr || *setting == '\0' ? "0" : setting;
    if (value != "0" && value != "1")
      throw std::runtime_error("SPLITFUSE_APPROXIMATE is '" + value + "', but must be 0 or 1");
    return value == "1";
  }();
  return is_on;
}

}  // namespace splitfuse::ggml
