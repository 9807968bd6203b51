#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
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

  /// Makes a call that must not allocate. All ranks get here together.
  using Watch = std::function<void(const std::function<void()>&)>;

  /// Runs one rank's part. Describes its first fault, and is empty if there is none. With `watch`,
  /// the plan has a capacity that the steps just fit.
  [[nodiscard]] std::string run(Communicator& communicator, const Watch& watch = {}) const;

 private:
  /// How a request finds its slots.
  enum class Paging : uint8_t { kTable, kOwnPage, kPacked };
  /// What keeps every row from the keys that hold NaN.
  enum class Poison : uint8_t { kNone, kMasked, kUnselected };

  struct Step {
    Array q_lens, kv_lens, q_starts, parents, causal;
    Array q, k, v, mask, bias, selected;
    /// For each token, its request and the position of its key, or -1 if that has no place.
    std::vector<std::pair<int64_t, int64_t>> keys;
    bool runs_again = false;  ///< Without k and v.
    Result expected;
  };
  /// Where one rank keeps its shard.
  struct Places {
    std::vector<int64_t> pages;
    std::vector<int64_t> offsets;
  };
  /// A cache and the arrays that it wraps.
  struct Store {
    std::vector<Array> arrays;
    KVCache cache;
  };

  void draw_model(Random& random);
  void draw_features(Random& random);
  Step draw_step(Random& random, std::vector<int64_t>& lengths) const;
  void draw_numbers(Random& random, Step& step) const;
  Array draw_scores(Random& random, DType dtype, const Step& step) const;
  Array draw_selected(Random& random, const Step& step) const;
  [[nodiscard]] bool is_poisoned(int64_t position) const;
  [[nodiscard]] Store make_store(Paging paging, HeadRange heads) const;
  [[nodiscard]] Places draw_places(int rank) const;
  [[nodiscard]] PlanOptions with_capacity(PlanOptions options) const;
  void write_shard(const Step& step, int rank, const Places& places, KVCache& cache) const;
  [[nodiscard]] std::string attend(const Step& step, int rank, ParallelPlan& plan, KVCache& cache,
                                   const Watch& watch) const;
  [[nodiscard]] RunOptions run_options(const Step& step, HeadRange q_heads,
                                       HeadRange kv_heads) const;
  [[nodiscard]] Array page_table(const Step& step, const Shard& shard, const Places& places) const;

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
  bool has_capacity_ = false;
  bool has_offsets_ = false;
  Paging paging_ = Paging::kTable;
  Poison poison_ = Poison::kNone;
  int64_t selected_block_ = 1;
  Array static_scale_, static_offset_;
  Array slopes_, sink_logits_, sink_keys_, sink_values_;
  RunOptions numbers_;
  PlanOptions plan_options_;
  ParallelOptions options_;
  std::vector<Step> steps_;
};

}  // namespace splitfuse::test
