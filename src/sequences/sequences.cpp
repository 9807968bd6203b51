#include "splitfuse/sequences.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "sequences/page_owners.hpp"
#include "sequences/step_builder.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {
namespace {

/// The tokens from the root of a tree down to `last`.
std::vector<int64_t> branch_to(const std::vector<int64_t>& parents, int64_t last) {
  std::vector<int64_t> branch;
  for (int64_t token = last; token >= 0; token = parents[token]) branch.push_back(token);
  std::reverse(branch.begin(), branch.end());
  return branch;
}

/// Moves each token of the branch to the slot of its position. No source is an earlier target.
void append_copies(const PageOwners& owners, const Sequence& sequence,
                   const std::vector<int64_t>& branch, SlotCopies& copies) {
  for (int64_t depth = 0; depth < std::ssize(branch); ++depth) {
    if (branch[depth] == depth) continue;
    const int64_t source = sequence.step_start + branch[depth];
    const int64_t target = sequence.step_start + depth;
    copies.sources.push_back(owners.slot(sequence, source));
    copies.targets.push_back(owners.slot(sequence, target));
    copies.source_shards.push_back(owners.shard.owner(source));
    copies.target_shards.push_back(owners.shard.owner(target));
  }
}

/// State rows need no copy: the branch's rows trade positions with the rejected ones.
void move_rows(Sequence& sequence, const std::vector<int64_t>& branch) {
  if (sequence.rows.empty()) return;
  const auto drafts = sequence.rows.end() - std::ssize(sequence.tree);
  for (int64_t depth = 0; depth < std::ssize(branch); ++depth) {
    std::swap(drafts[depth].row, drafts[branch[depth]].row);
  }
}

Indices token_ids(std::string_view name, const ConstView& view) {
  const Indices tokens(name, view, "tokens", {kAnySize});
  require(tokens.size() <= limits::kMaxLength, "{} has {} tokens, but may have at most {}", name,
          tokens.size(), limits::kMaxLength);
  return tokens;
}

}  // namespace

class Sequences::State {
 public:
  State(int64_t num_pages, int64_t page_size, const SequencesOptions& options)
      : owners(num_pages, page_size, options), builder(owners) {}
  explicit State(const PageOwners& original) : owners(original), builder(owners) {}

  PageOwners owners;
  StepBuilder builder;
};

PageOwners& detail::owners_of(Sequences& sequences) { return sequences.state_->owners; }

Sequences::Sequences(int64_t num_pages, int64_t page_size, const SequencesOptions& options)
    : state_(std::make_unique<State>(num_pages, page_size, options)) {}
Sequences::Sequences(const Sequences& other)
    : state_(std::make_unique<State>(other.state_->owners)) {}
Sequences& Sequences::operator=(const Sequences& other) { return *this = Sequences(other); }
Sequences::Sequences(Sequences&& other) noexcept = default;
Sequences& Sequences::operator=(Sequences&& other) noexcept = default;
Sequences::~Sequences() = default;

int64_t Sequences::add(const ConstView& prompt) {
  PageOwners& owners = state_->owners;
  return owners.admit(prompt ? owners.prefixes.find(token_ids("prompt", prompt)) : Sequence{});
}

int64_t Sequences::fork(int64_t id, std::optional<int64_t> length) {
  PageOwners& owners = state_->owners;
  const Sequence& parent = owners.find(id);
  Sequence child{.length = length.value_or(parent.length)};
  owners.require_resumable(id, parent, child.length);
  if (child.length > 0) {
    const int64_t end_page = ceil_div(child.length, owners.retention.page_span);
    child.first_page = parent.first_page;
    child.pages.assign(parent.pages.begin(), parent.pages.begin() + (end_page - parent.first_page));
    child.rows.assign(parent.rows.begin(),
                      parent.rows.begin() + parent.num_rows_before(child.length));
  }
  return owners.admit(std::move(child));
}

void Sequences::truncate(int64_t id, int64_t length) {
  PageOwners& owners = state_->owners;
  Sequence& sequence = owners.find(id);
  owners.require_resumable(id, sequence, length);
  owners.cut(sequence, length);
}

void Sequences::free(int64_t id) {
  PageOwners& owners = state_->owners;
  owners.cut(owners.find(id), 0);
  owners.sequences.erase(id);
}

Step Sequences::extend(const ConstView& ids, const ConstView& q_lens, const ConstView& parents) {
  Step step;
  extend(ids, q_lens, parents, step);
  return step;
}

void Sequences::extend(const ConstView& ids, const ConstView& q_lens, const ConstView& parents,
                       Step& step) {
  StepBuilder& builder = state_->builder;
  builder.measure(ids, q_lens, parents);
  require<OutOfPages>(builder.pages().is_met(),
                      "out of pages: the step needs {}, but {} of num_pages ({}) are free",
                      builder.pages().needed, builder.pages().free, num_pages());
  require<OutOfPages>(
      builder.rows().is_met(),
      "out of state rows: the step needs {}, but {} of num_state_rows ({}) are free",
      builder.rows().needed, builder.rows().free, state_->owners.rows.size());
  builder.apply(step);
}

bool Sequences::fits(const ConstView& ids, const ConstView& q_lens,
                     const ConstView& parents) const {
  StepBuilder& builder = state_->builder;
  builder.measure(ids, q_lens, parents);
  return builder.pages().is_met() && builder.rows().is_met();
}

SlotCopies Sequences::accept(const ConstView& ids, const ConstView& last_tokens) {
  PageOwners& owners = state_->owners;
  const Indices names("ids", ids, "requests", {kAnySize});
  const Indices lasts("last_tokens", last_tokens, "requests", {names.size()});
  std::vector<Sequence*> sequences;
  owners.find_all(names, sequences);

  std::vector<int64_t> lengths(names.size());
  std::vector<std::vector<int64_t>> branches(names.size());
  SlotCopies copies;
  for (int64_t index = 0; index < names.size(); ++index) {
    const Sequence& sequence = *sequences[index];
    const int64_t last = lasts.checked(index, -1, sequence.length - sequence.step_start - 1);
    if (sequence.tree.empty()) {
      lengths[index] = sequence.step_start + last + 1;
      owners.require_resumable(names[index], sequence, lengths[index]);
    } else {
      branches[index] = branch_to(sequence.tree, last);
      lengths[index] = sequence.step_start + std::ssize(branches[index]);
      append_copies(owners, sequence, branches[index], copies);
    }
  }
  for (int64_t index = 0; index < names.size(); ++index) {
    move_rows(*sequences[index], branches[index]);
    owners.cut(*sequences[index], lengths[index]);
  }
  return copies;
}

void Sequences::keep_prefix(int64_t id, const ConstView& tokens) {
  PageOwners& owners = state_->owners;
  const Sequence& sequence = owners.find(id);
  const Indices ids = token_ids("tokens", tokens);
  require(ids.size() <= sequence.settled_length(),
          "tokens has {} entries, but only {} tokens of sequence {} are in the cache", ids.size(),
          sequence.settled_length(), id);
  owners.prefixes.insert(sequence, ids);
}

int64_t Sequences::find_prefix(const ConstView& prompt) const {
  return state_->owners.prefixes.find(token_ids("prompt", prompt)).length;
}

void Sequences::drop_prefixes() { state_->owners.prefixes.clear(); }

void Sequences::grow(int64_t num_pages) {
  Pool& pages = state_->owners.pages;
  require_range("num_pages", num_pages, pages.size(), limits::kMaxPages);
  pages.grow(num_pages);
}

bool Sequences::contains(int64_t id) const { return state_->owners.sequences.contains(id); }

int64_t Sequences::length(int64_t id) const { return state_->owners.find(id).length; }

int64_t Sequences::resumable_length(int64_t id, int64_t length) const {
  const Sequence& sequence = state_->owners.find(id);
  require_range("length", length, 0, sequence.length);
  return sequence.resumable_length(length, state_->owners.retention);
}

int64_t Sequences::num_held_pages(int64_t id) const {
  return std::ssize(state_->owners.find(id).pages);
}

int64_t Sequences::num_sequences() const { return std::ssize(state_->owners.sequences); }
int64_t Sequences::num_pages() const { return state_->owners.pages.size(); }
int64_t Sequences::page_size() const { return state_->owners.page_size; }
int64_t Sequences::num_free_pages() const { return state_->owners.pages.num_free(); }
int64_t Sequences::num_free_state_rows() const { return state_->owners.rows.num_free(); }

}  // namespace splitfuse
