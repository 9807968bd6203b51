#pragma once

#include <atomic>
#include <functional>

#include "backend/backend.hpp"
#include "backend/sketch_weights.hpp"
#include "cpu/routines.hpp"

namespace splitfuse::detail {

/// `skip_mass`, in three passes. A probe of a few keys finds the heads that have something to skip.
/// All keys of those are weighed on the sketch. Then each key split skips its share of the weight,
/// by its share of the keys, so no pass waits for a search over the whole request.
class SkippedKeys {
 public:
  using Attend = std::function<void(const WorkItem&, const KeyList&)>;

  /// Runs the first two passes.
  SkippedKeys(const Call& call, const Work& work, int workers, Buffer& scratch);

  /// Whether any of the item's heads does.
  [[nodiscard]] bool skips(const WorkItem& item) const;
  /// Calls attend(part of the item, its list) for each head.
  void for_each_list(const WorkItem& item, int worker, const Attend& attend) const;
  /// Of the sketch and the cache, afterwards. 0 if the span skipped nothing.
  [[nodiscard]] int64_t bytes_read(int64_t span) const;

 private:
  struct Head {
    bool skips;
    std::atomic<int64_t> keys_read;
  };

  void lay_out(int workers, Buffer& buffer);
  [[nodiscard]] bool probe(int32_t span, int32_t head, int worker) const;
  [[nodiscard]] KeyList choose(const WorkItem& item, int worker, KeyChoice& choice) const;
  [[nodiscard]] KeyRange cached(const Span& span, KeyRange keys) const;
  [[nodiscard]] SketchWeights weights_of(const Span& span, int64_t key_split) const;
  [[nodiscard]] Head& head_of(int64_t span, int64_t head) const {
    return heads_[span * num_kv_heads_ + head];
  }

  const Call& call_;
  const Work& work_;
  const Routines& code_ = routines();
  int32_t num_kv_heads_;
  Head* heads_ = nullptr;
  float* weights_ = nullptr;
  float* probes_ = nullptr;  ///< Both by worker.
  int32_t* lists_ = nullptr;
  int64_t list_stride_ = 0;
};

}  // namespace splitfuse::detail
