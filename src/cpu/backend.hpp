#pragma once

#include "backend/backend.hpp"

namespace splitfuse::detail {

/// Divides each operation among the threads, and calls the `Routines` of the target in use.
class CpuBackend final : public Backend {
 public:
  static const Backend& instance();

  void reserve(const BatchRules& rules, int64_t num_partials, Scratch& scratch) const override;
  void scan_masks(const Call& call, std::span<MaskedKeys> tokens) const override;
  void attend(Call call, const Work& work, const View& out, Scratch& scratch) const override;
  void select_keys(IndexerCall call, const Work& work, const View& out,
                   Scratch& scratch) const override;
  void merge(std::span<const ConstView> outs, std::span<const ConstView> lses, const View& out,
             const View& lse) const override;
  void write(const CacheStorage& cache, const Indices& slots, const ConstView& k,
             const ConstView& k_rope, const ConstView& v) const override;
  void read(const CacheStorage& cache, const Indices& slots, const View& k,
            const View& v) const override;
  void copy(const CacheStorage& cache, const Indices& sources, const Indices& targets,
            int64_t length) const override;
  void convolve(const ConvolutionInputs& inputs, const ConstView& weight, const View& out,
                const ConvolutionOptions& options) const override;
};

}  // namespace splitfuse::detail
