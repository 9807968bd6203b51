#include "splitfuse/device.hpp"

#include <charconv>

#include "core/require.hpp"

namespace splitfuse {

Device Device::cuda(int index) {
  require_range("the index of a device", index, 0, UINT8_MAX);
  return {DeviceType::kCuda, static_cast<uint8_t>(index)};
}

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : "cuda:" + std::to_string(device.index);
}

Device parse_device(std::string_view name) {
  if (name == "cpu") return {};
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    const char* end = name.data() + name.size();
    int index = 0;
    const auto [stop, error] = std::from_chars(name.data() + kPrefix.size(), end, index);
    if (error == std::errc() && stop == end) return Device::cuda(index);
  }
  fail("device is '{}', but must be cpu, or cuda with an index, such as cuda:0", name);
}

std::ostream& detail::operator<<(std::ostream& stream, Device device) {
  return stream << (device.is_cpu() ? "the CPU" : to_string(device));
}

}  // namespace splitfuse
