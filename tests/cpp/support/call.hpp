#pragma once

#include <map>

#include "splitfuse/splitfuse.hpp"
#include "support/oracle.hpp"

namespace splitfuse::test {

/// The arguments of `KVCache::wrap` and of `attention`.
struct Call {
  View keys;
  View values;
  WrapOptions wrap;
  ConstView q;
  Batch batch;
  View out;
  PlanOptions plan;
  RunOptions run;
};

/// What the headers say that a call gives, padding rows included. It is worked out from the
/// caller's arrays alone, and a key that they do not hold counts as NaN.
Result expected_result(const Call& call);

struct IndexScore {
  double score = 0;
  double size = 0;  ///< The sum of |weight| |q| |k|, by which its rounding goes.
};
/// The same for `select_keys`: for each row of `q`, the visible keys by position.
std::vector<std::map<int64_t, IndexScore>> expected_index_scores(const Call& call,
                                                                 const ConstView& weights);

/// The positions of a request's queries, and the parent of each. Without a tree they form a chain.
struct Queries {
  std::vector<int64_t> positions;
  std::vector<int64_t> parents;
  bool branch = false;
};
Queries queries_of(const Batch& batch, int64_t request);

}  // namespace splitfuse::test
