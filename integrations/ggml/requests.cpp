#include "requests.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace splitfuse::ggml {
namespace {

/// Reading a key takes about as long as multiplying it with the heads of this many queries.
constexpr int64_t kQueriesPerRead = 8;

int64_t cost_of(int64_t num_queries, int64_t num_keys) {
  return num_keys * (num_queries + kQueriesPerRead);
}

/// The columns that one set has and another lacks.
struct Difference {
  Difference(Columns set, Columns other) {
    for (size_t word = 0; word < set.size() && count < 2; ++word) {
      const uint64_t bits = set[word] & ~other[word];
      if (bits == 0) continue;
      count += std::popcount(bits);
      column = static_cast<int32_t>(64 * word + std::countr_zero(bits));
    }
  }

  int count = 0;       ///< Exact up to 1.
  int32_t column = 0;  ///< If there is just one.
};

/// Takes queries for as long as they make one request. Its keys come in three parts: those of the
/// first query that the window drops, in that order; the rest of them; and one for each later
/// query.
class RequestBuilder {
 public:
  RequestBuilder(Columns first, int64_t window)
      : window_(window), last_(first), kept_(first.begin(), first.end()) {
    for (const uint64_t word : first) num_first_ += std::popcount(word);
  }

  bool try_add(Columns next) {
    const Difference gained(next, last_);
    const Difference lost(last_, next);
    if (gained.count == 0 && lost.count == 0 && added_.empty()) {
      is_causal_ = false;
    } else if (is_causal_ && gained.count == 1 &&
               (lost.count == 0 || (lost.count == 1 && try_drop(lost.column)))) {
      added_.push_back(gained.column);
    } else {
      return false;
    }
    last_ = next;
    ++num_queries_;
    return true;
  }

  Request finish() && {
    std::vector<int32_t> keys = std::move(dropped_first_);
    keys.reserve(num_first_ + added_.size());
    for (size_t word = 0; word < kept_.size(); ++word) {
      for (uint64_t bits = kept_[word]; bits != 0; bits &= bits - 1) {
        keys.push_back(static_cast<int32_t>(64 * word + std::countr_zero(bits)));
      }
    }
    keys.insert(keys.end(), added_.begin(), added_.end());
    return {num_queries_, is_causal_, num_dropped_ > 0, std::move(keys)};
  }

 private:
  /// A window drops a key only when it is full, and then the oldest.
  bool try_drop(int32_t column) {
    if (num_first_ + std::ssize(added_) - num_dropped_ != window_) return false;
    if (num_dropped_ < num_first_) {
      const uint64_t bit = uint64_t{1} << (column % 64);
      if ((kept_[column / 64] & bit) == 0) return false;
      kept_[column / 64] &= ~bit;
      dropped_first_.push_back(column);
    } else if (added_[num_dropped_ - num_first_] != column) {
      return false;
    }
    ++num_dropped_;
    return true;
  }

  int64_t window_;
  Columns last_;
  int64_t num_queries_ = 1;
  int64_t num_first_ = 0;
  int64_t num_dropped_ = 0;
  bool is_causal_ = true;
  std::vector<int32_t> dropped_first_;
  std::vector<uint64_t> kept_;
  std::vector<int32_t> added_;
};

}  // namespace

ColumnRange visible_range(const VisibleColumns& visible, int64_t slice, int64_t num_queries) {
  ColumnRange range{INT64_MAX, 0};
  const auto is_used = [](uint64_t word) { return word != 0; };
  for (int64_t query = 0; query < num_queries; ++query) {
    const Columns set = visible.of(slice, query);
    const auto first = std::find_if(set.begin(), set.end(), is_used);
    if (first == set.end()) continue;
    const auto last = std::find_if(set.rbegin(), set.rend(), is_used);
    range.begin =
        std::min<int64_t>(range.begin, 64 * (first - set.begin()) + std::countr_zero(*first));
    range.end = std::max<int64_t>(range.end, 64 * (set.rend() - last) - std::countl_zero(*last));
  }
  return range.end != 0 ? range : ColumnRange{};
}

std::optional<std::vector<Request>> find_requests(const VisibleColumns& visible, int64_t slice,
                                                  int64_t num_queries, int64_t window) {
  int64_t budget = cost_of(num_queries, visible_range(visible, slice, num_queries).size());
  std::vector<Request> requests;
  for (int64_t query = 0; query < num_queries;) {
    RequestBuilder builder(visible.of(slice, query++), window);
    while (query < num_queries && builder.try_add(visible.of(slice, query))) ++query;
    const Request& request = requests.emplace_back(std::move(builder).finish());
    budget -= cost_of(request.num_queries, std::ssize(request.keys));
    if (budget < 0) return std::nullopt;
  }
  return requests;
}

}  // namespace splitfuse::ggml
