#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace splitfuse {

enum class DeviceType : uint8_t { kCpu, kCuda };

/// Where memory lies, and so what computes on it. The default is the CPU.
struct Device {
  DeviceType type = DeviceType::kCpu;
  uint8_t index = 0;

  /// The GPU that the CUDA runtime knows by this index.
  static Device cuda(int index = 0);

  [[nodiscard]] constexpr bool is_cpu() const { return type == DeviceType::kCpu; }

  friend bool operator==(const Device&, const Device&) = default;
};

/// "cpu", "cuda:0", "cuda:1" and so on.
std::string to_string(Device device);
/// The inverse of `to_string`.
Device parse_device(std::string_view name);

}  // namespace splitfuse
