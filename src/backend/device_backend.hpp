#pragma once

// What a back end adds if it has memory of its own, and queues its work on a stream.

#include <memory>
#include <vector>

#include "backend/backend.hpp"

namespace splitfuse::detail {

/// A plan's part on a device. It divides the work itself, for kernels of its own.
class DevicePlan {
 public:
  virtual ~DevicePlan() = default;

  /// Refuses what the device cannot do. If it throws, the plan is as it was.
  virtual void update(const CheckedBatch& batch) = 0;
  /// Refuses what the device cannot do, in a call that has passed `check_run`.
  virtual void check(const Call& call) const = 0;
  virtual void run(const Call& call, const View& out) = 0;
  [[nodiscard]] virtual std::vector<int64_t> work_costs() const = 0;
};

/// Its `write`, `read`, `copy` and `merge` may still refuse a call, before they queue anything.
/// Indices that lie on the device reach them unchecked.
class DeviceBackend : public Backend {
 public:
  /// These refuse what the device cannot do, before memory is taken or an option's array is read.
  virtual void check_cache(const CacheGeometry& geometry, const Format& keys, const Format& values,
                           const CacheOptions& options) const = 0;
  virtual void check_arrays(const KeySource& arrays) const = 0;
  virtual void check_options(const RunOptions& options) const = 0;

  /// Zeroed. Throws std::bad_alloc.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(int64_t num_bytes) const = 0;
  [[nodiscard]] virtual std::unique_ptr<DevicePlan> make_plan(const BatchRules& rules,
                                                              const PlanOptions& options) const = 0;

 private:
  // These take `Work` that was divided for threads, or arguments that were checked to be the CPU's.
  [[noreturn]] static void refuse(const char* name) { fail("{} runs only on the CPU", name); }
  void reserve(const BatchRules&, int64_t, Scratch&) const final { refuse("this plan"); }
  void scan_masks(const Call&, std::span<MaskedKeys>) const final { refuse("a mask"); }
  void attend(Call, const Work&, const View&, Scratch&) const final { refuse("this plan"); }
  void select_keys(IndexerCall, const Work&, const View&, Scratch&) const final {
    refuse("select_keys");
  }
  void convolve(const ConvolutionInputs&, const ConstView&, const View&,
                const ConvolutionOptions&) const final {
    refuse("convolve");
  }
};

}  // namespace splitfuse::detail
