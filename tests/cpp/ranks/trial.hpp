#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "splitfuse/splitfuse.hpp"
#include "support/array.hpp"
#include "support/call.hpp"
#include "support/formats.hpp"

namespace splitfuse::test {

/// A few steps of a few requests, with every option drawn at once, and what the oracle gives for
/// them on one rank. Later steps read what earlier ones stored, so they check the writes too.
class Trial {
 public:
  static constexpr int64_t kPageSize = 32;

  Trial(const Grid& grid, uint64_t seed);

  /// Runs one rank's part. Describes its first wrong row, and is empty if there is none.
  [[nodiscard]] std::string run(Communicator& communicator) const;

 private:
  struct Step {
    Array q_lens, kv_lens, parents, causal;
    Array q, k, v, mask, bias;
    Result expected;
  };
  /// A cache and the arrays that it wraps.
  struct Store {
    std::vector<Array> arrays;
    KVCache cache;
  };

  void draw_model(Random& random);
  Step draw_step(Random& random, std::vector<int64_t>& lengths) const;
  Array draw_scores(Random& random, DType dtype, const Step& step) const;
  [[nodiscard]] Store make_store(int64_t num_pages, HeadRange heads) const;
  [[nodiscard]] RunOptions run_options(const Step& step, HeadRange q_heads,
                                       HeadRange kv_heads) const;
  [[nodiscard]] Array page_table(const Step& step, const Shard& shard,
                                 const std::vector<int64_t>& pages) const;

  Grid grid_;
  int64_t num_requests_ = 0;
  int64_t num_q_heads_ = 0;
  int64_t num_kv_heads_ = 0;
  int64_t head_dim_ = 0;
  int64_t value_dim_ = 0;
  int64_t key_rope_dim_ = 0;
  int64_t q_rope_dim_ = 0;
  int64_t num_spare_rows_ = 0;
  DType q_type_ = DType::kFloat32;
  DType cache_type_ = DType::kFloat32;
  std::optional<Formats> formats_;  ///< Then `cache_type_` only stands for their promise.
  bool values_in_keys_ = false;
  bool mixes_causality_ = false;
  Array static_scale_, static_offset_;
  Array slopes_, sink_logits_, sink_keys_, sink_values_;
  RunOptions numbers_;
  PlanOptions plan_options_;
  ParallelOptions options_;
  std::vector<Step> steps_;
};

}  // namespace splitfuse::test
