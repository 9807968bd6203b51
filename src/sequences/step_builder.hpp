#pragma once

#include <cstdint>
#include <vector>

#include "sequences/page_owners.hpp"
#include "splitfuse/step.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::detail {

/// Appends one step's tokens to their sequences, in two phases: `measure` checks and counts but
/// changes nothing, and `apply` cannot fail once it has begun to.
class StepBuilder {
 public:
  /// What a step takes from a pool, and what is free once it has made its own releases.
  struct Demand {
    int64_t needed = 0;
    int64_t free = 0;

    [[nodiscard]] bool is_met() const { return needed <= free; }
  };

  explicit StepBuilder(PageOwners& owners) : owners_(owners) {}

  void measure(const ConstView& ids, const ConstView& q_lens, const ConstView& parents);
  [[nodiscard]] const Demand& pages() const { return pages_; }
  [[nodiscard]] const Demand& rows() const { return rows_; }
  /// Carries out the step that was just measured. Both demands must be met.
  void apply(Step& step);

 private:
  struct Request {
    Sequence* sequence = nullptr;
    int64_t first_token = 0;
    int64_t q_len = 0;
    int64_t end = 0;  ///< The length after the step.
    bool branches = false;
    int64_t num_new_rows = 0;
  };

  void read_requests(const ConstView& ids, const ConstView& q_lens);
  void read_parents(const ConstView& parents);
  void count_pages();
  void count_rows();

  void reserve(Step& step);
  void release_expired(Sequence& sequence);
  void take_pages(const Request& request, PageCopies& copies);
  void describe(int64_t index, Step& step) const;
  void take_rows(int64_t index, Step& step);

  [[nodiscard]] int64_t num_expired_pages(const Sequence& sequence) const;
  /// Whether the request starts in the middle of a page that others may read.
  [[nodiscard]] bool must_copy(const Request& request) const;
  [[nodiscard]] bool saves_input(const Request& request, int64_t position) const;

  PageOwners& owners_;
  std::vector<Sequence*> sequences_;
  std::vector<Request> requests_;
  int64_t num_tokens_ = 0;
  std::vector<int64_t> parents_;
  std::vector<int32_t> releases_;
  Demand pages_;
  Demand rows_;
};

}  // namespace splitfuse::detail
