// A serving loop: continuous batching, chunked prefill, a shared prefix, drafts with rollback, and
// preemption. The model is a stand-in whose Q, K and V follow from a token and its position, and
// every row that yields a token is checked against plain attention.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <iostream>
#include <numeric>
#include <span>
#include <splitfuse/splitfuse.hpp>
#include <stdexcept>
#include <utility>
#include <vector>

namespace sf = splitfuse;

namespace {

constexpr int64_t kHeads = 4;  // Over one KV head.
constexpr int64_t kDim = 32;
constexpr int64_t kVocabulary = 3;

constexpr int64_t kNumPages = 12;
constexpr int64_t kPageSize = 16;
constexpr int64_t kMaxRequests = 4;
constexpr int64_t kTokenBudget = 32;
constexpr int64_t kNumDrafts = 3;

using Tokens = std::vector<int64_t>;

// The model

enum class Role { kQuery, kKey, kValue };

void append_projection(Role role, int64_t token, int64_t position, std::vector<float>& rows) {
  const int64_t phase = 101 * static_cast<int64_t>(role) + 37 * token + 11 * position;
  for (int64_t channel = 0; channel < (role == Role::kQuery ? kHeads : 1) * kDim; ++channel) {
    rows.push_back(static_cast<float>(std::sin(static_cast<double>(phase * (channel + 1)))));
  }
}

int64_t sample(const float* row) { return std::lround(std::abs(row[0]) * 1000) % kVocabulary; }

/// Compares `row` with the attention of the last of `tokens` to all of them.
void check(const float* row, const Tokens& tokens) {
  const int64_t length = std::ssize(tokens);
  std::vector<float> q;
  std::vector<float> k;
  std::vector<float> v;
  append_projection(Role::kQuery, tokens.back(), length - 1, q);
  for (int64_t position = 0; position < length; ++position) {
    append_projection(Role::kKey, tokens[position], position, k);
    append_projection(Role::kValue, tokens[position], position, v);
  }
  for (int64_t head = 0; head < kHeads; ++head) {
    const float* query = &q[head * kDim];
    double total = 0;
    std::vector<double> sum(kDim);
    for (int64_t key = 0; key < length; ++key) {
      const double score = std::inner_product(query, query + kDim, &k[key * kDim], 0.0);
      const double weight = std::exp(score / std::sqrt(kDim));
      total += weight;
      for (int64_t channel = 0; channel < kDim; ++channel) {
        sum[channel] += weight * v[key * kDim + channel];
      }
    }
    for (int64_t channel = 0; channel < kDim; ++channel) {
      const bool is_close = std::abs(row[head * kDim + channel] - sum[channel] / total) < 1e-5;
      if (!is_close) throw std::runtime_error("a row differs from plain attention");
    }
  }
}

// The server

struct Request {
  Tokens tokens;  // The prompt, then what was generated.
  int64_t final_length = 0;
  int64_t id = -1;

  Tokens fed{};  // This step's tokens. Drafts come last.
  int64_t num_drafts = 0;
};

struct Counts {
  int64_t steps = 0;
  int64_t cached_tokens = 0;
  int64_t accepted_drafts = 0;
  int64_t rejected_drafts = 0;
  int64_t preemptions = 0;
};

class Server {
 public:
  void submit(Request request) { waiting_.push_back(std::move(request)); }

  Counts run() {
    while (!waiting_.empty() || !running_.empty()) {
      admit();
      // The youngest request gives way until the step fits.
      for (schedule(); !sequences_.fits(ids_, q_lens_); schedule()) preempt();
      sequences_.extend(ids_, q_lens_, {}, step_);
      forward();
      verify();
      retire();
      ++counts_.steps;
    }
    if (sequences_.num_free_pages() != kNumPages) throw std::runtime_error("a page was lost");
    return counts_;
  }

 private:
  void admit() {
    if (waiting_.empty() || std::ssize(running_) == kMaxRequests) return;
    if (sequences_.num_free_pages() < 2) return;
    Request& request = running_.emplace_back(std::move(waiting_.front()));
    waiting_.pop_front();
    request.id = sequences_.add(request.tokens);
    counts_.cached_tokens += sequences_.length(request.id);
  }

  /// Each request gets a chunk of its prompt, or its last token and some drafts.
  void schedule() {
    ids_.clear();
    q_lens_.clear();
    const int64_t share = kTokenBudget / std::ssize(running_);
    for (Request& request : running_) {
      const auto rest = std::span(request.tokens).subspan(sequences_.length(request.id));
      request.fed.assign(rest.begin(), rest.begin() + std::min(share, std::ssize(rest)));
      const int64_t room = request.final_length - std::ssize(request.tokens) - 1;
      request.num_drafts = rest.size() == 1 ? std::min(kNumDrafts, room) : 0;
      request.fed.insert(request.fed.end(), request.num_drafts, rest.back());  // Guess a repeat.
      ids_.push_back(request.id);
      q_lens_.push_back(std::ssize(request.fed));
    }
  }

  void preempt() {
    if (running_.size() == 1) throw std::runtime_error("one request outgrew the cache");
    sequences_.free(running_.back().id);
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
    ++counts_.preemptions;
  }

  void forward() {
    std::vector<float> q;
    std::vector<float> k;
    std::vector<float> v;
    int64_t rows = 0;
    for (const Request& request : running_) {
      for (const int64_t token : request.fed) {
        const int64_t position = step_.positions[rows++];
        append_projection(Role::kQuery, token, position, q);
        append_projection(Role::kKey, token, position, k);
        append_projection(Role::kValue, token, position, v);
      }
    }
    plan_.update(step_.batch());

    // A real model repeats this for each layer, with that layer's cache.
    cache_.copy_pages(step_.page_copies.sources, step_.page_copies.targets);
    cache_.write({k.data(), {rows, 1, kDim}}, {v.data(), {rows, 1, kDim}}, step_.slots);
    plan_.run({q.data(), {rows, kHeads, kDim}}, cache_, {out_.data(), {rows, kHeads, kDim}});
  }

  /// Samples after each request's last known token, and after each draft that proves right.
  void verify() {
    int64_t first_row = 0;
    for (Request& request : running_) {
      const int64_t q_len = std::ssize(request.fed);
      const int64_t start = sequences_.length(request.id) - q_len;
      int64_t kept = q_len - request.num_drafts;
      while (start + kept == std::ssize(request.tokens)) {
        const float* row = &out_[(first_row + kept - 1) * kHeads * kDim];
        check(row, request.tokens);
        request.tokens.push_back(sample(row));
        if (kept == q_len || request.fed[kept] != request.tokens.back()) break;
        ++kept;
        ++counts_.accepted_drafts;
      }
      counts_.rejected_drafts += q_len - kept;
      sequences_.truncate(request.id, start + kept);
      if ((start + kept) / kPageSize > start / kPageSize) {
        sequences_.keep_prefix(request.id, std::span(request.tokens).first(start + kept));
      }
      first_row += q_len;
    }
  }

  void retire() {
    std::erase_if(running_, [&](const Request& request) {
      if (std::ssize(request.tokens) < request.final_length) return false;
      sequences_.free(request.id);
      return true;
    });
  }

  sf::Sequences sequences_{kNumPages, kPageSize};
  sf::KVCache cache_{kNumPages, kPageSize, 1, kDim, sf::DType::kFloat32};
  sf::Step step_;
  sf::Plan plan_{step_.batch(),
                 cache_,
                 kHeads,
                 {.max_requests = kMaxRequests,
                  .max_tokens = kTokenBudget,
                  .max_kv_len = kNumPages * kPageSize}};
  std::vector<float> out_ = std::vector<float>(kTokenBudget * kHeads * kDim);

  std::deque<Request> waiting_;
  std::vector<Request> running_;
  std::vector<int64_t> ids_;
  std::vector<int64_t> q_lens_;
  Counts counts_;
};

}  // namespace

int main() try {
  Server server;
  for (int64_t user = 0; user < 8; ++user) {
    constexpr int64_t kSystemPrompt = 40;
    Tokens prompt;
    for (int64_t position = 0; position < kSystemPrompt + 3 + 2 * user; ++position) {
      prompt.push_back(position / (position < kSystemPrompt ? 2 : user + 1) % kVocabulary);
    }
    server.submit({.tokens = prompt, .final_length = std::ssize(prompt) + 40});
  }
  const Counts counts = server.run();
  std::cout << counts.steps << " steps, " << counts.cached_tokens << " tokens found in the cache, "
            << counts.accepted_drafts << " drafts accepted and " << counts.rejected_drafts
            << " rolled back, " << counts.preemptions << " preemptions\n";
  const bool showed_all = std::min({counts.cached_tokens, counts.accepted_drafts,
                                    counts.rejected_drafts, counts.preemptions}) > 0;
  return showed_all ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
