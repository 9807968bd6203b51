#include "sequences/step_builder.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::detail {

void StepBuilder::measure(const ConstView& ids, const ConstView& q_lens, const ConstView& parents) {
  read_requests(ids, q_lens);
  read_parents(parents);
  count_pages();
  rows_ = {};
  if (owners_.retention.history > 0 && pages_.is_met()) count_rows();
}

void StepBuilder::read_requests(const ConstView& ids, const ConstView& q_lens) {
  const Indices names("ids", ids, "requests", {kAnySize});
  const Indices lengths("q_lens", q_lens, "requests", {names.size()});
  owners_.find_all(names, sequences_);
  requests_.clear();
  num_tokens_ = 0;
  for (int64_t index = 0; index < names.size(); ++index) {
    Sequence& sequence = *sequences_[index];
    require(sequence.tree.empty(), "sequence {} ends in a tree of drafts: accept one branch first",
            names[index]);
    const int64_t q_len = lengths.checked(index, 0, limits::kMaxLength - sequence.length);
    requests_.push_back({.sequence = &sequence,
                         .first_token = num_tokens_,
                         .q_len = q_len,
                         .end = sequence.length + q_len});
    num_tokens_ += q_len;
  }
  require_range("the sum of q_lens", num_tokens_, 0, limits::kMaxTokens);
}

void StepBuilder::read_parents(const ConstView& parents) {
  parents_.clear();
  if (!parents) return;
  const Indices given("parents", parents, "tokens", {num_tokens_});
  for (Request& request : requests_) {
    for (int64_t token = 0; token < request.q_len; ++token) {
      parents_.push_back(given.checked(request.first_token + token, -1, token - 1));
      if (parents_.back() != token - 1) request.branches = true;
    }
  }
}

// A copy counts as one release and one page taken. So when all who share a page write to it in the
// same step, the last of them costs nothing, as in `take_pages`.
void StepBuilder::count_pages() {
  releases_.clear();
  pages_ = {};
  for (const Request& request : requests_) {
    const Sequence& sequence = *request.sequence;
    releases_.insert(releases_.end(), sequence.pages.begin(),
                     sequence.pages.begin() + num_expired_pages(sequence));
    if (must_copy(request)) {
      releases_.push_back(sequence.pages.back());
      ++pages_.needed;
    }
    pages_.needed += ceil_div(request.end, owners_.retention.page_span) - sequence.end_page();
  }
  pages_.free = owners_.pages.num_free_after(releases_);
}

void StepBuilder::count_rows() {
  releases_.clear();
  for (Request& request : requests_) {
    const Sequence& sequence = *request.sequence;
    for (const StateRow& input : sequence.rows) {
      if (!owners_.retention.holds_input(input.position, sequence.length)) {
        releases_.push_back(input.row);
      }
    }
    for (int64_t position = sequence.length; position < request.end; ++position) {
      if (saves_input(request, position)) ++request.num_new_rows;
    }
    rows_.needed += request.num_new_rows;
  }
  rows_.free = owners_.rows.num_free_after(releases_);
}

void StepBuilder::apply(Step& step) {
  reserve(step);
  for (Sequence* sequence : sequences_) release_expired(*sequence);
  for (int64_t index = 0; index < std::ssize(requests_); ++index) {
    const Request& request = requests_[index];
    Sequence& sequence = *request.sequence;
    take_pages(request, step.page_copies);
    describe(index, step);
    if (owners_.retention.history > 0) take_rows(index, step);
    sequence.step_start = sequence.length;
    sequence.length = request.end;
    if (request.branches) {
      const auto first = parents_.begin() + request.first_token;
      sequence.tree.assign(first, first + request.q_len);
    }
  }
}

// Every allocation of the step, so that running out of memory leaves the set of owners as it was.
void StepBuilder::reserve(Step& step) {
  const Retention& retention = owners_.retention;
  const int64_t num_requests = std::ssize(requests_);
  owners_.pages.reserve(pages_.needed);
  owners_.rows.reserve(rows_.needed);
  int64_t table_width = 0;
  for (const Request& request : requests_) {
    Sequence& sequence = *request.sequence;
    const int64_t end_page = ceil_div(request.end, retention.page_span);
    table_width = std::max(table_width, end_page);
    reserve_for(sequence.pages, end_page - sequence.first_page);
    reserve_for(sequence.rows, std::ssize(sequence.rows) + request.num_new_rows);
    if (request.branches) reserve_for(sequence.tree, request.q_len);
  }

  const auto reset = [](auto& items, int64_t size) {
    items.clear();
    items.resize(size, -1);  // Unlike `assign`, this leaves room to grow.
  };
  reset(step.page_table, num_requests * table_width);
  step.table_width = table_width;
  reset(step.q_lens, num_requests);
  reset(step.kv_lens, num_requests);
  step.parents = parents_;
  step.shard = owners_.shard;
  reset(step.positions, num_tokens_);
  reset(step.slots, num_tokens_);
  for (std::vector<int64_t>* side : {&step.page_copies.sources, &step.page_copies.targets}) {
    side->clear();
    reserve_for(*side, num_requests);
  }
  reset(step.state_reads, num_requests * retention.history);
  reset(step.state_writes, num_tokens_);
  step.conv_width = retention.history + 1;
}

void StepBuilder::release_expired(Sequence& sequence) {
  const int64_t count = num_expired_pages(sequence);
  for (int64_t index = 0; index < count; ++index) owners_.pages.release(sequence.pages[index]);
  sequence.pages.erase(sequence.pages.begin(), sequence.pages.begin() + count);
  sequence.first_page += count;

  std::erase_if(sequence.rows, [&](const StateRow& input) {
    if (owners_.retention.holds_input(input.position, sequence.length)) return false;
    owners_.rows.release(input.row);
    return true;
  });
}

void StepBuilder::take_pages(const Request& request, PageCopies& copies) {
  Sequence& sequence = *request.sequence;
  if (must_copy(request)) {
    // The source may be taken again at once. It is still read first, since pages are copied in
    // order and before any write; and if this request gets it back there is nothing to copy.
    const int32_t source = sequence.pages.back();
    owners_.pages.release(source);
    sequence.pages.back() = owners_.take_page();
    if (sequence.pages.back() != source) {
      copies.sources.push_back(source);
      copies.targets.push_back(sequence.pages.back());
    }
  }
  while (sequence.end_page() * owners_.retention.page_span < request.end) {
    sequence.pages.push_back(owners_.take_page());
  }
}

void StepBuilder::describe(int64_t index, Step& step) const {
  const Request& request = requests_[index];
  const Sequence& sequence = *request.sequence;
  step.q_lens[index] = request.q_len;
  step.kv_lens[index] = request.end;
  std::copy(sequence.pages.begin(), sequence.pages.end(),
            step.page_table.begin() + index * step.table_width + sequence.first_page);
  for (int64_t token = 0; token < request.q_len; ++token) {
    const int64_t row = request.first_token + token;
    const int64_t parent = request.branches ? parents_[row] : token - 1;
    step.positions[row] =
        parent < 0 ? sequence.length : step.positions[request.first_token + parent] + 1;
    step.slots[row] = owners_.slot(sequence, sequence.length + token);
  }
}

void StepBuilder::take_rows(int64_t index, Step& step) {
  const Request& request = requests_[index];
  Sequence& sequence = *request.sequence;
  const int64_t history = owners_.retention.history;
  for (const StateRow& input : sequence.state_at(sequence.length, history)) {
    step.state_reads[(index + 1) * history - (sequence.length - input.position)] = input.row;
  }
  for (int64_t token = 0; token < request.q_len; ++token) {
    if (!saves_input(request, sequence.length + token)) continue;
    sequence.rows.push_back({sequence.length + token, owners_.rows.take()});
    step.state_writes[request.first_token + token] = sequence.rows.back().row;
  }
}

int64_t StepBuilder::num_expired_pages(const Sequence& sequence) const {
  const Retention& retention = owners_.retention;
  const int64_t first_page =
      retention.first_needed_page(retention.last_safe_checkpoint(sequence.length));
  return std::max<int64_t>(0, first_page - sequence.first_page);
}

bool StepBuilder::must_copy(const Request& request) const {
  const Sequence& sequence = *request.sequence;
  return request.q_len > 0 && sequence.length % owners_.retention.page_span != 0 &&
         !owners_.pages.is_private(sequence.pages.back());
}

// Any token of a tree may turn out to be the last.
bool StepBuilder::saves_input(const Request& request, int64_t position) const {
  return request.branches || owners_.retention.saves_input(position, request.end);
}

}  // namespace splitfuse::detail
