#include "splitfuse/step.hpp"

#include "core/require.hpp"

namespace splitfuse {

Batch Step::batch() const& {
  const int64_t num_requests = std::ssize(q_lens);
  int64_t num_entries = 0;
  require(!__builtin_mul_overflow(num_requests, table_width, &num_entries) &&
              num_entries == std::ssize(page_table),
          "step.page_table has {} entries, but must have requests * table_width = {} * {}",
          page_table.size(), num_requests, table_width);
  return {.q_lens = q_lens,
          .kv_lens = kv_lens,
          .page_table = {page_table.data(), {num_requests, table_width}},
          .parents = parents.empty() ? ConstView{} : ConstView{parents},
          .shard = shard};
}

}  // namespace splitfuse
