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
///
/// An item that may skip has one head. If it has all the head's splits, it weighs them itself, and
/// the weights never leave its core's cache.
class SkippedKeys {
 public:
  using Attend = std::function<void(const WorkItem&, const KeyList&)>;

  /// Runs the first two passes.
  SkippedKeys(const Call& call, const Work& work, int workers, Buffer& scratch);

  /// If not, the item is an ordinary one.
  [[nodiscard]] bool serves(const WorkItem& item) const;
  /// Calls attend(part of the item, its list) for each key split.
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
  [[nodiscard]] KeyList choose(const WorkItem& item, float* weights, int worker,
                               KeyChoice& choice) const;
  void weigh(const WorkItem& item, float* weights) const;
  template <class Visit>
  void for_each_split(const WorkItem& item, const Visit& visit) const;
  [[nodiscard]] bool is_whole(const WorkItem& item) const;
  [[nodiscard]] float* shared_weights(const WorkItem& item) const;
  [[nodiscard]] KeyRange cached(const Span& span, KeyRange keys) const;
  [[nodiscard]] SketchWeights weights_of(const WorkItem& item, int64_t key_split,
                                         float* first) const;
  [[nodiscard]] Head& head_of(int64_t span, int64_t head) const {
    return heads_[span * num_kv_heads_ + head];
  }

  const Call& call_;
  const Work& work_;
  const Routines& code_ = routines();
  int32_t num_kv_heads_;
  Head* heads_ = nullptr;
  float* weights_ = nullptr;
  float* own_weights_ = nullptr;  ///< Both by worker.
  int32_t* lists_ = nullptr;
  int64_t own_stride_ = 0;
  int64_t list_stride_ = 0;
};

}  // namespace splitfuse::detail
