#include "sequences/page_owners.hpp"

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::detail {
namespace {

Retention checked_retention(int64_t num_pages, int64_t page_size, const SequencesOptions& options) {
  const Shard& shard = options.shard;
  require_range("num_pages", num_pages, 1, limits::kMaxPages);
  require_range("page_size", page_size, 1, limits::kMaxLength);
  require_range("shard.count", shard.count, 1, limits::kMaxLength / page_size);
  require_range("shard.index", shard.index, 0, shard.count - 1);
  require_range("shard.interleave", shard.interleave, 1, limits::kMaxLength);
  require(shard.count == 1 || page_size % shard.interleave == 0,
          "shard.interleave is {}, but must divide page_size ({})", shard.interleave, page_size);
  require(options.window.value_or(1) >= 1, "window is {}, but must be at least 1",
          options.window.value_or(1));
  require_range("max_rollback", options.max_rollback, 0, limits::kMaxLength);
  require_range("conv_width", options.conv_width, 1, limits::kMaxConvWidth);
  require_range("num_state_rows", options.num_state_rows, 0, limits::kMaxPages);
  require(options.num_state_rows > 0 || options.conv_width == 1,
          "num_state_rows is 0, but a conv_width of {} needs some", options.conv_width);
  require_range("state_interval", options.state_interval, 1, limits::kMaxLength);

  const int64_t span = page_size * shard.count;
  return {.page_span = span,
          .reach = std::min(options.window.value_or(INT64_MAX) - 1, Retention::kNoWindow),
          .history = options.conv_width - 1,
          .max_rollback = options.max_rollback,
          .interval = options.conv_width == 1 ? span : round_up(options.state_interval, span)};
}

}  // namespace

PageOwners::PageOwners(int64_t num_pages, int64_t slots_per_page, const SequencesOptions& options)
    : page_size(slots_per_page),
      shard(options.shard),
      retention(checked_retention(num_pages, slots_per_page, options)),
      pages(num_pages),
      rows(options.num_state_rows),
      prefixes(retention, pages, rows) {}

PageOwners::PageOwners(const PageOwners& other)
    : page_size(other.page_size),
      shard(other.shard),
      retention(other.retention),
      pages(other.pages),
      rows(other.rows),
      prefixes(other.prefixes, retention, pages, rows),
      sequences(other.sequences),
      next_id_(other.next_id_) {}

void PageOwners::transfer(Archive& archive) {
  archive(page_size, shard.index, shard.count, shard.interleave, retention.page_span,
          retention.reach, retention.history, retention.max_rollback, retention.interval, pages,
          rows, prefixes, next_id_);
  std::vector<int64_t> ids;
  ids.reserve(sequences.size());
  for (const auto& [id, sequence] : sequences) ids.push_back(id);
  archive(ids);
  for (const int64_t id : ids) archive(sequences[id]);
}

Sequence& PageOwners::find(int64_t id) {
  const auto found = sequences.find(id);
  require(found != sequences.end(),
          "id is {}, but must come from add or fork, and not have been freed", id);
  return found->second;
}

void PageOwners::find_all(const Indices& ids, std::vector<Sequence*>& found) {
  require_range("the number of ids", ids.size(), 0, limits::kMaxRequests);
  found.clear();
  sorted_ids_.clear();
  for (int64_t request = 0; request < ids.size(); ++request) {
    sorted_ids_.push_back(ids[request]);
    found.push_back(&find(sorted_ids_.back()));
  }
  std::sort(sorted_ids_.begin(), sorted_ids_.end());
  const auto twice = std::adjacent_find(sorted_ids_.begin(), sorted_ids_.end());
  if (twice != sorted_ids_.end()) fail("ids holds {} twice, but must name each once", *twice);
}

int64_t PageOwners::admit(Sequence sequence) {
  sequence.step_start = sequence.length;
  const Sequence& admitted = sequences.emplace(next_id_, std::move(sequence)).first->second;
  for (const int32_t page : admitted.pages) pages.retain(page);
  for (const StateRow& input : admitted.rows) rows.retain(input.row);
  return next_id_++;
}

void PageOwners::require_resumable(int64_t id, const Sequence& sequence, int64_t length) const {
  require_range("length", length, 0, sequence.length);
  require(length <= sequence.settled_length(),
          "length is {}, but sequence {} branches after {} tokens: accept one branch first", length,
          id, sequence.settled_length());
  const char* lost = !sequence.has_pages_at(length, retention)           ? "the keys in its window"
                     : !sequence.has_state_at(length, retention.history) ? "its convolution state"
                                                                         : nullptr;
  if (lost == nullptr) return;
  fail(
      "sequence {} cannot go back from length {} to {}: it no longer has {} there. It can go back "
      "to {}, or raise max_rollback ({})",
      id, sequence.length, length, lost, sequence.resumable_length(length, retention),
      retention.max_rollback);
}

void PageOwners::cut(Sequence& sequence, int64_t length) {
  // From the back, so that a kept prefix loses its last page first.
  const int64_t end_page = ceil_div(length, retention.page_span);
  for (; !sequence.pages.empty() && sequence.end_page() > end_page; sequence.pages.pop_back()) {
    pages.release(sequence.pages.back());
  }
  for (; !sequence.rows.empty() && sequence.rows.back().position >= length;
       sequence.rows.pop_back()) {
    rows.release(sequence.rows.back().row);
  }
  if (length == 0) sequence.first_page = 0;
  sequence.length = sequence.step_start = length;
  sequence.tree.clear();
}

int32_t PageOwners::take_page() {
  const int32_t page = pages.take();
  prefixes.evict(page);
  return page;
}

int64_t PageOwners::slot(const Sequence& sequence, int64_t position) const {
  if (shard.owner(position) != shard.index) return -1;
  return sequence.page(position / retention.page_span) * page_size +
         shard.local_length(position) % page_size;
}

}  // namespace splitfuse::detail
