// Compiled once per target.

#include <algorithm>
#include <span>

#include "cpu/attention/tile_walk.hpp"
#include "cpu/indexer/best_keys.hpp"
#include "cpu/indexer/key_scores.hpp"
#include "cpu/indexer/routines.hpp"

SPLITFUSE_TARGET_BEGIN
namespace {

int64_t indexer_bytes(const IndexerCall& call) {
  const int64_t best = std::max(call.span_tokens, 1) * BestKeys::words_for(call.count);
  return round_up(KeyScores::words_for(call) + best, kLine) * 4;
}

void write_output(const IndexerCall& call, TokenPlace place, const BestKeys& best) {
  const auto write_positions = [&]<class Position>(Position* row) {
    for (int32_t index = 0; index < best.size(); ++index) {
      row[index] = static_cast<Position>(
          call.batch->requests[place.request].keys.position(best.keys()[index]));
    }
    std::fill(row + best.size(), row + call.positions.dim, -1);
  };
  std::byte* positions = call.positions.at(place, 0);
  call.positions.dtype == DType::kInt32 ? write_positions(reinterpret_cast<int32_t*>(positions))
                                        : write_positions(reinterpret_cast<int64_t*>(positions));
  if (!call.scores) return;
  auto* scores = reinterpret_cast<float*>(call.scores.at(place, 0));
  for (int32_t index = 0; index < best.size(); ++index)
    scores[index] = to_score(best.ranks()[index]);
  std::fill(scores + best.size(), scores + call.scores.dim, -kInfinity);
}

void write_partial(const IndexerCall& call, int64_t number, const BestKeys& best) {
  int32_t* partial = call.partials + number * call.partial_words();
  partial[0] = best.size();
  std::copy_n(best.keys(), best.size(), std::copy_n(best.ranks(), best.size(), partial + 1));
}

/// `ranks` are those of `keys`, all of which lie in the token's range.
void hide_other_branches(const IndexerCall& call, TokenPlace place, KeyRange keys, int32_t* ranks) {
  const Request& request = call.batch->requests[place.request];
  if (!request.branches()) return;
  const DraftNode* tree = &call.batch->nodes[request.first_node];
  const int32_t first_draft = request.keys.count_below(request.q_start);
  for (int32_t key = std::max(keys.lo, first_draft); key < keys.hi; ++key) {
    const DraftNode& draft = tree[request.keys.position(key) - request.q_start];
    if (!sees_draft(tree[place.index], draft, request.band)) ranks[key - keys.lo] = kHiddenRank;
  }
}

void select_best(const IndexerCall& call, const WorkItem& item, std::byte* workspace) {
  const Span& span = call.spans[item.span];
  const std::span tokens(call.tokens + span.first_token, span.num_tokens);
  const TileWalk walk(call, item, {}, KeyScores::kTileKeys);
  Prefetcher prefetcher;
  prefetcher.start({.keys = walk.first()}, 1).advance(1);
  KeyScores scores(call, item, reinterpret_cast<float*>(workspace));
  int32_t* const memory = reinterpret_cast<int32_t*>(workspace) + KeyScores::words_for(call);
  BestKeys best[kMaxIndexerTokens];
  for (int64_t token = 0; token < span.num_tokens; ++token) {
    best[token] = {call.count, memory + token * BestKeys::words_for(call.count)};
  }

  KeyTile tile;
  int32_t ranks[KeyScores::kTileKeys];
  for (Region next = walk.first(); !next.keys.empty();) {
    tile.locate(next);
    next = walk.after(tile);
    scores.begin_tile(tile, prefetcher, next);
    for (int64_t token = 0; token < span.num_tokens; ++token) {
      const KeyRange keys = tile.keys & tokens[token].visible;
      if (keys.empty()) continue;
      scores.rank(tile, token, ranks);
      int32_t* seen = ranks + (keys.lo - tile.keys.lo);
      hide_other_branches(call, tokens[token].place, keys, seen);
      best[token].offer(seen, keys.size(), [&](int32_t index) { return keys.lo + index; });
    }
  }

  for (int64_t token = 0; token < span.num_tokens; ++token) {
    best[token].keep_best();
    if (span.num_splits == 1) {
      write_output(call, tokens[token].place, best[token]);
    } else {
      write_partial(call, tokens[token].partials.first + item.key_split, best[token]);
    }
  }
}

void merge_best(const IndexerCall& call, const SplitToken& token, std::byte* workspace) {
  BestKeys best(call.count, reinterpret_cast<int32_t*>(workspace));
  for (int32_t key_split = 0; key_split < token.partials.count; ++key_split) {
    const int32_t* partial =
        call.partials + (token.partials.first + key_split) * call.partial_words();
    const int32_t* keys = partial + 1 + partial[0];
    best.offer(partial + 1, partial[0], [&](int32_t index) { return keys[index]; });
  }
  best.keep_best();
  write_output(call, token.place, best);
}

}  // namespace

extern const IndexerRoutines kIndexerRoutines;
constinit const IndexerRoutines kIndexerRoutines{indexer_bytes, select_best, merge_best};

SPLITFUSE_TARGET_END
