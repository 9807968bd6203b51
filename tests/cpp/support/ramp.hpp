#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "support/harness.hpp"

namespace splitfuse::test {

/// Attention whose answer can be read off: Q is 0 and value j is j in every channel, so a row's
/// output is the mean of the positions that it sees, and its LSE the log of their count.
/// There is one head. Request r has its own run of pages, and all other slots hold NaN.
struct Ramp {
  struct Sizes {
    int64_t head_dim = 64;
    int64_t page_size = 16;
    int64_t padding = 0;
    Shard shard{};
  };
  /// What a row should have seen. A count of 0 stands for the empty result.
  struct Seen {
    double mean;
    double count;
  };

  Ramp(const std::vector<int64_t>& new_tokens, const std::vector<int64_t>& lengths);
  Ramp(const std::vector<int64_t>& new_tokens, const std::vector<int64_t>& lengths,
       const Sizes& sizes);

  void attend(const PlanOptions& plan = {}, RunOptions run = {}) const;
  /// Checks the rows from `first_row` on.
  [[nodiscard]] ::testing::AssertionResult saw(const std::vector<Seen>& rows,
                                               int64_t first_row = 0) const;

  Array q_lens;
  Array kv_lens;
  Array page_table;
  Array keys;  ///< [pages, page_size, 1, head_dim]
  Array values;
  KVCache cache;
  Batch batch;
  Array q;
  Array out;
  Array lse;
};

}  // namespace splitfuse::test
