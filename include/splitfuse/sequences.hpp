#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "splitfuse/error.hpp"
#include "splitfuse/shard.hpp"
#include "splitfuse/step.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse {

/// A step needs more pages, or state rows, than are free. Nothing has changed.
class OutOfPages : public Error {
 public:
  using Error::Error;
};

struct SequencesOptions {
  /// The widest window of the layers served, the query's own key included. Pages that fall behind
  /// it are released.
  std::optional<int64_t> window{};
  /// How far below its greatest length so far a sequence can be cut back despite the window and the
  /// convolution: the number of drafts.
  int64_t max_rollback = 0;
  /// This rank's share. A page then stands for page_size * count positions, and ranks that make
  /// the same calls get the same tables.
  Shard shard{};

  /// The taps of the model's convolution over tokens; 1 if it has none.
  int64_t conv_width = 1;
  /// The rows of each layer's convolution state. A row holds the input of one token.
  int64_t num_state_rows = 0;
  /// Positions between the states that are saved for prefix hits and forks, rounded up to pages.
  int64_t state_interval = 128;
};

class Sequences;
namespace detail {
struct PageOwners;
PageOwners& owners_of(Sequences& sequences);
}  // namespace detail

/// Hands out the pages of every layer's cache, for callers that have no allocator of their own. It
/// keeps only the books: the caller carries out each step and each copy, in the order given.
/// Arrays are int32 or int64. A call that throws `Error` changes nothing. One thread at a time.
class Sequences {
 public:
  Sequences(int64_t num_pages, int64_t page_size, const SequencesOptions& options = {});
  /// A copy has the same sequences and prefixes, and goes with a copy of the caches' contents.
  Sequences(const Sequences& other);
  Sequences& operator=(const Sequences& other);
  Sequences(Sequences&& other) noexcept;
  Sequences& operator=(Sequences&& other) noexcept;
  ~Sequences();

  /// Starts a sequence and returns its id, which is never used again. Given the token ids of its
  /// `prompt`, it starts with the `find_prefix(prompt)` tokens that are cached already.
  int64_t add(const ConstView& prompt = {});
  /// Starts a sequence with the first `length` tokens of another, by default all. They share pages
  /// until one of them writes.
  int64_t fork(int64_t id, std::optional<int64_t> length = {});
  /// Drops all but the first `length` tokens.
  void truncate(int64_t id, int64_t length);
  void free(int64_t id);

  /// Appends q_lens[r] tokens to sequence ids[r], or throws `OutOfPages`. `parents` is as in
  /// `Batch`; a sequence whose new tokens branch must `accept` one branch before it goes on.
  Step extend(const ConstView& ids, const ConstView& q_lens, const ConstView& parents = {});
  /// The same into `step`, whose memory is reused.
  void extend(const ConstView& ids, const ConstView& q_lens, const ConstView& parents, Step& step);
  /// Whether `extend` would find the room.
  [[nodiscard]] bool fits(const ConstView& ids, const ConstView& q_lens,
                          const ConstView& parents = {}) const;

  /// Of the tokens that sequence ids[r] got in its last step, keeps number last_tokens[r] and its
  /// ancestors; -1 keeps none. Returns the copies that close the gaps, none for a chain.
  SlotCopies accept(const ConstView& ids, const ConstView& last_tokens);

  /// Offers the whole pages that hold `tokens`, the sequence's first token ids, to later prompts.
  /// They outlive the sequence until their room is needed, and the longest unused goes first.
  void keep_prefix(int64_t id, const ConstView& tokens);
  /// How many tokens of `prompt` are cached: whole pages, and never its last token.
  [[nodiscard]] int64_t find_prefix(const ConstView& prompt) const;
  /// Forgets every kept prefix, as when the weights change.
  void drop_prefixes();

  /// Raises the number of pages to `num_pages`, for caches that the caller has enlarged.
  void grow(int64_t num_pages);

  [[nodiscard]] bool contains(int64_t id) const;
  [[nodiscard]] int64_t length(int64_t id) const;
  /// The greatest length up to `length` that `fork` and `truncate` allow. Only a window or a
  /// convolution makes it smaller.
  [[nodiscard]] int64_t resumable_length(int64_t id, int64_t length) const;
  /// The pages that a sequence holds, shared ones included.
  [[nodiscard]] int64_t num_held_pages(int64_t id) const;

  [[nodiscard]] int64_t num_sequences() const;
  [[nodiscard]] int64_t num_pages() const;
  [[nodiscard]] int64_t page_size() const;
  /// Pages, and state rows, that no sequence holds. Those of kept prefixes count as free.
  [[nodiscard]] int64_t num_free_pages() const;
  [[nodiscard]] int64_t num_free_state_rows() const;

 private:
  friend detail::PageOwners& detail::owners_of(Sequences& sequences);
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace splitfuse
