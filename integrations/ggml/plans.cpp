#include "plans.hpp"

#include <algorithm>
#include <utility>

namespace splitfuse::ggml {
namespace {

/// A model has a few kinds of layer. Older plans are for sizes that its cache has outgrown.
constexpr size_t kMaxPlans = 6;

splitfuse_batch batch_of(const Pass& pass) {
  const int64_t count = std::ssize(pass.q_lens);
  const auto per_request = [&](const std::vector<int64_t>& numbers) {
    return view_of(numbers.data(), SPLITFUSE_INT64, {{count, 1}});
  };
  auto batch = defaults<splitfuse_batch>();
  batch.q_lens = per_request(pass.q_lens);
  batch.kv_lens = per_request(pass.kv_lens);
  batch.q_starts = per_request(pass.q_starts);
  batch.kv_offsets = per_request(pass.kv_offsets);
  if (pass.page_size) {
    batch.page_table =
        view_of(pass.pages.data(), SPLITFUSE_INT32, {{count, 0}, {std::ssize(pass.pages), 1}});
  }
  return batch;
}

splitfuse_view causal_flags_of(const Pass& pass) {
  return view_of(pass.causal.data(), SPLITFUSE_INT32, {{std::ssize(pass.causal), 1}});
}

Owned<splitfuse_plan> new_plan(const Pass& pass, const splitfuse_cache_geometry& geometry,
                               int64_t num_q_heads) {
  auto options = defaults<splitfuse_plan_options>();
  options.causal_per_request = causal_flags_of(pass);
  if (pass.window) options.window_left = SPLITFUSE_SOME(*pass.window - 1);
  const splitfuse_batch batch = batch_of(pass);
  splitfuse_plan* plan = nullptr;
  check(splitfuse_plan_create(&batch, &geometry, num_q_heads, &options, &plan));
  return Owned<splitfuse_plan>(plan);
}

}  // namespace

splitfuse_plan* Plans::for_pass(const Pass& pass, const splitfuse_kv_cache* cache,
                                int64_t num_q_heads) {
  Shape shape{{}, num_q_heads, pass.window};
  check(splitfuse_kv_cache_geometry(cache, &shape.geometry));
  const auto found = std::ranges::find(entries_, shape.fields(),
                                       [](const Entry& entry) { return entry.shape.fields(); });
  if (found != entries_.end()) {
    std::rotate(found, found + 1, entries_.end());
  } else {
    if (entries_.size() == kMaxPlans) entries_.erase(entries_.begin());
    entries_.push_back({shape, pass.id, new_plan(pass, shape.geometry, num_q_heads)});
  }

  Entry& entry = entries_.back();
  if (entry.pass_id != pass.id) {
    const splitfuse_batch batch = batch_of(pass);
    const splitfuse_causal causal{false, causal_flags_of(pass)};
    check(splitfuse_plan_update(entry.plan.get(), &batch, &causal));
    entry.pass_id = pass.id;
  }
  return entry.plan.get();
}

}  // namespace splitfuse::ggml
