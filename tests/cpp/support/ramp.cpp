#include "support/ramp.hpp"

#include <algorithm>
#include <numeric>

namespace splitfuse::test {

Ramp::Ramp(const std::vector<int64_t>& new_tokens, const std::vector<int64_t>& lengths)
    : Ramp(new_tokens, lengths, Sizes{}) {}

Ramp::Ramp(const std::vector<int64_t>& new_tokens, const std::vector<int64_t>& lengths,
           const Sizes& sizes)
    : q_lens(indices(new_tokens)),
      kv_lens(indices(lengths)),
      page_table(
          consecutive({std::ssize(lengths), std::ranges::max(lengths) / sizes.page_size + 1})),
      keys(DType::kFloat32,
           {page_table.shape[0] * page_table.shape[1], sizes.page_size, 1, sizes.head_dim}),
      values(DType::kFloat32, shape_of(keys)),
      cache(KVCache::wrap(keys, values, {.layout = Layout::kNHD})),
      batch{.q_lens = q_lens, .kv_lens = kv_lens, .page_table = page_table, .shard = sizes.shard},
      q(array_of(
          DType::kFloat32,
          {std::accumulate(new_tokens.begin(), new_tokens.end(), sizes.padding), 1, sizes.head_dim},
          {0})),
      out(DType::kFloat32, shape_of(q)),
      lse(DType::kFloat32, {q.shape[0], 1}) {
  for (int64_t request = 0; request < std::ssize(lengths); ++request) {
    for (int64_t key = 0; key < sizes.shard.local_length(lengths[request]); ++key) {
      const int64_t page = get_integer(page_table, {request, key / sizes.page_size});
      for (int64_t channel = 0; channel < sizes.head_dim; ++channel) {
        const Index index{page, key % sizes.page_size, 0, channel};
        set(keys, index, 1);
        set(values, index, static_cast<double>(sizes.shard.position(key)));
      }
    }
  }
}

void Ramp::attend(const PlanOptions& plan, RunOptions run) const {
  out.reset();
  lse.reset();
  run.lse = lse;
  attention(q, cache, batch, out, plan, run);
}

::testing::AssertionResult Ramp::saw(const std::vector<Seen>& rows, int64_t first_row) const {
  const int64_t dim = out.shape[2];
  Result expected{Tensor(std::ssize(rows), 1, dim), {}};
  for (const Seen& row : rows) {
    std::fill_n(expected.out.row(std::ssize(expected.lse), 0), dim, row.mean);
    expected.lse.push_back(std::log(row.count));
  }
  const int64_t end = first_row + std::ssize(rows);
  return is_close(out.slice(0, first_row, end), lse.slice(0, first_row, end), expected,
                  epsilon({DType::kFloat32}));
}

}  // namespace splitfuse::test
