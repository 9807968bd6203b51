#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace splitfuse::detail {

/// The CRC-32 of zlib and PNG. `crc` is that of the bytes before these, and 0 at the start.
uint32_t extend_crc32(uint32_t crc, std::span<const std::byte> bytes);

}  // namespace splitfuse::detail
