#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernel/plane.hpp"
#include "splitfuse/kv_cache.hpp"

namespace splitfuse {

/// Static int8 scales, spelled out as [heads, dim] and padded for vector loads.
struct ChannelScales {
  std::vector<float> scale;
  std::vector<float> offset;
  std::vector<float> bias;  ///< offset * scale
};

/// What the copies of a `KVCache` share.
struct CacheStorage {
  CacheGeometry geometry;
  KeySource planes;
  /// The arrays behind the planes, for checks on overlap.
  ConstView keys, rope, values, key_scale, value_scale;
  ChannelScales key_channels;
  ChannelScales value_channels;
  bool values_in_keys = false;
  bool read_only = false;
  std::shared_ptr<const void> owner;
};

const CacheStorage& storage_of(const KVCache& cache);

void check_geometry(const CacheGeometry& geometry);

/// Refuses an output that lies in the cache.
void require_apart(std::string_view name, const ConstView& output, const CacheStorage& cache);

}  // namespace splitfuse
