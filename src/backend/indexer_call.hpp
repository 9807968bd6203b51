#pragma once

#include "backend/call.hpp"

namespace splitfuse::detail {

/// The most tokens in one of the indexer's spans.
inline constexpr int kMaxIndexerTokens = 16;

/// One call of `select_keys`, checked. Its `Work` has spans of a few neighbouring tokens, and an
/// item for each key split. A token's partials are its best keys in each of them.
struct IndexerCall : Call {
  TokenInput weights;
  TokenOutput positions;
  TokenOutput scores;
  int32_t count = 0;  ///< That of `positions`, or fewer where no request has as many keys.

  int32_t span_tokens = 0;   ///< At most.
  int32_t partial_keys = 0;  ///< At most.
  int32_t* partials = nullptr;

  /// A partial is its size, its keys' ranks and their local indices.
  [[nodiscard]] int64_t partial_words() const { return 1 + 2 * int64_t{partial_keys}; }
};

}  // namespace splitfuse::detail
