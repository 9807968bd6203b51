#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/call.hpp"
#include "backend/convolution_inputs.hpp"
#include "backend/indexer_call.hpp"
#include "core/buffer.hpp"
#include "splitfuse/convolution.hpp"

namespace splitfuse::detail {

class Backend;

/// Static scales, spelled out as [heads, dim] and padded for vector loads.
struct ChannelScales {
  std::vector<float> scale;
  std::vector<float> offset;
  std::vector<float> bias;  ///< offset * scale
};

/// What the copies of a `KVCache` share.
struct CacheStorage {
  const Backend* backend = nullptr;  ///< Of the device that holds the pages.
  CacheGeometry geometry;
  KeySource arrays;
  ConstView keys, rope, values, key_scale, value_scale;  ///< The same, for checks on overlap.
  ChannelScales key_channels;
  ChannelScales value_channels;
  std::vector<float> key_center;  ///< [heads, head_dim], or empty.
  Basis basis;
  Sketch sketch;
  ConstView sketch_array;
  KeySource attended;  ///< `arrays`, as the kernels read them fastest.
  bool read_only = false;
  std::shared_ptr<const void> owner;
};

inline int64_t num_slots_of(const CacheStorage& cache) {
  return cache.geometry.num_pages * cache.geometry.page_size;
}

/// The memory that a plan keeps for its back end.
struct Scratch {
  Buffer workspaces;
  Buffer partials;
  Buffer lists;
  Buffer sketch_weights;
};

/// All that a device does. Every argument has been checked, so only a lack of memory may throw.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Takes all that `attend` needs for work with up to this many partials.
  virtual void reserve(const BatchRules& rules, int64_t num_partials, Scratch& scratch) const = 0;
  /// Reads the call's mask and bias once, so that the work can leave out the keys that they hide.
  virtual void scan_masks(const Call& call, std::span<MaskedKeys> tokens) const = 0;
  /// The work items, then the merges, then the padding rows of `out`.
  virtual void attend(Call call, const Work& work, const View& out, Scratch& scratch) const = 0;
  /// The same for the indexer.
  virtual void select_keys(IndexerCall call, const Work& work, const View& out,
                           Scratch& scratch) const = 0;
  virtual void merge(std::span<const ConstView> outs, std::span<const ConstView> lses,
                     const View& out, const View& lse) const = 0;

  virtual void write(const CacheStorage& cache, const Indices& slots, const ConstView& k,
                     const ConstView& k_rope, const ConstView& v) const = 0;
  virtual void read(const CacheStorage& cache, const Indices& slots, const View& k,
                    const View& v) const = 0;
  /// Copies runs of `length` slots that start at multiples of `length`: pages, or single slots.
  virtual void copy(const CacheStorage& cache, const Indices& sources, const Indices& targets,
                    int64_t length) const = 0;

  virtual void convolve(const ConvolutionInputs& inputs, const ConstView& weight, const View& out,
                        const ConvolutionOptions& options) const = 0;
};

}  // namespace splitfuse::detail
