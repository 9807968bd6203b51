#include <utility>
#include <vector>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using List = std::vector<int64_t>;

/// Requests are (cached tokens, new tokens).
AttentionState state_of(const std::vector<std::pair<int64_t, int64_t>>& requests,
                        const List& num_drafts = {}, bool chunked_prefill = true) {
  List q_lens;
  List kv_lens;
  for (const auto& [cached, q_len] : requests) {
    q_lens.push_back(q_len);
    kv_lens.push_back(cached + q_len);
  }
  return attention_state({.q_lens = q_lens, .kv_lens = kv_lens},
                         num_drafts.empty() ? ConstView{} : ConstView{num_drafts}, chunked_prefill);
}

TEST(Replay, ABatchReportsItsState) {
  EXPECT_EQ(state_of({{0, 7}, {0, 1}}), AttentionState::kPrefillNoCache);
  EXPECT_EQ(state_of({{9, 1}, {0, 1}}), AttentionState::kDecodeOnly);
  EXPECT_EQ(state_of({{9, 3}, {4, 1}}, {2, 0}), AttentionState::kSpecDecoding);
  EXPECT_EQ(state_of({{9, 3}, {4, 1}}), AttentionState::kChunkedPrefill);
  EXPECT_EQ(state_of({{9, 1}, {0, 7}}), AttentionState::kChunkedPrefill);
  EXPECT_EQ(state_of({{128, 5}}, {}, false), AttentionState::kPrefillCacheHit);
  EXPECT_EQ(state_of({{9, 1}, {0, 0}}), AttentionState::kDecodeOnly);
  EXPECT_TRUE(refuses([] { state_of({{9, 3}}, {4}); }, {"num_drafts[0] is 4"}));
  EXPECT_TRUE(refuses([] { state_of({{9, -1}}); }, {"q_lens[0] is -1"}));
}

TEST(Replay, TheDecodeFirstOrderIsStable) {
  const List q_lens = {5, 1, 0, 9, 1, 2};
  const Batch batch{.q_lens = q_lens, .kv_lens = q_lens};
  EXPECT_EQ(decode_first_order(batch).requests, (List{1, 4, 0, 3, 5, 2}));
  EXPECT_EQ(decode_first_order(batch).num_decodes, 2);
  EXPECT_EQ(decode_first_order(batch, 2).requests, (List{1, 4, 5, 0, 3, 2}));
  EXPECT_EQ(decode_first_order(batch, 2).num_decodes, 3);  // Requests, not tokens.
  EXPECT_TRUE(refuses([&] { decode_first_order(batch, 0); }, {"decode_threshold is 0"}));
}

TEST(Replay, Buckets) {
  const List sizes = bucket_sizes(24);
  EXPECT_EQ(sizes, (List{1, 2, 4, 8, 16, 24}));
  EXPECT_EQ(bucket_sizes(1), List{1});
  EXPECT_EQ(bucket_sizes(11), (List{1, 2, 4, 8, 11}));
  EXPECT_EQ(bucket_for(3, sizes), 4);
  EXPECT_EQ(bucket_for(16, sizes), 16);
  EXPECT_EQ(bucket_for(25, sizes), std::nullopt);
  EXPECT_EQ(bucket_for(3, indices({8, 4, 2})), 4);
  EXPECT_TRUE(refuses([] { bucket_sizes(0); }, {"largest is 0"}));
}

TEST(Replay, PaddingWritesNothingAndGivesZero) {
  Sequences sequences(2, 4);
  KVCache cache(2, 4, 1, 1, DType::kFloat32);
  const List ids = {sequences.add(), sequences.add()};
  Step step = sequences.extend(ids, indices({3, 2}), indices({-1, 0, 0, -1, 0}));
  EXPECT_TRUE(refuses([&] { pad(step, 4); }, {"num_tokens is 4", "from 5"}));
  EXPECT_TRUE(refuses([&] { pad(step, 8, 1); }, {"num_requests is 1", "from 2"}));
  pad(step, 8, 4);
  EXPECT_EQ(step.q_lens, (List{3, 2, 0, 0}));
  EXPECT_EQ(step.kv_lens, (List{3, 2, 0, 0}));
  EXPECT_EQ(step.slots, (List{0, 1, 2, 4, 5, -1, -1, -1}));
  EXPECT_EQ(step.positions, (List{0, 1, 1, 0, 1, 0, 0, 0}));

  const Array q = array_of(DType::kFloat32, {8, 1, 1}, {0, 0, 0, 0, 0, kNaN, kNaN, kNaN});
  const Array v = array_of(DType::kFloat32, {8, 1, 1}, {2, 4, 6, 8, 10, kNaN, kNaN, kNaN});
  const Array out(DType::kFloat32, {8, 1, 1});
  cache.write(q, v, step.slots);
  attention(q, cache, step.batch(), out);
  const std::vector<double> expected = {2, 3, 4, 8, 9, 0, 0, 0};
  for (int64_t row = 0; row < 8; ++row) {
    EXPECT_NEAR(get(out, {row}), expected[row], 2e-5 * expected[row]);
  }
  cache.read(consecutive({8}), {}, out);
  EXPECT_EQ(elements(out), (std::vector<double>{2, 4, 6, 0, 8, 10, 0, 0}));
}

}  // namespace
}  // namespace splitfuse::test
