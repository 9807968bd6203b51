#pragma once

#include "backend/indexer_call.hpp"

namespace splitfuse::detail {

/// The indexer's share of the code that is compiled once per target.
struct IndexerRoutines {
  /// Of one thread, in whole cache lines.
  int64_t (*workspace_bytes)(const IndexerCall& call);
  /// Finds the best keys of one work item, for the output or for its partials.
  void (*select)(const IndexerCall& call, const WorkItem& item, std::byte* workspace);
  /// Writes the best keys of all of a token's partials to the output. It may have none.
  void (*merge)(const IndexerCall& call, const SplitToken& token, std::byte* workspace);
};

}  // namespace splitfuse::detail
