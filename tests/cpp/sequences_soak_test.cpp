// Random calls against a model of the cache in which a slot, or a state row, holds a fingerprint of
// its token and all the tokens before it. Whatever a step would read must hold the right one.

#include <malloc.h>

#include <map>
#include <set>
#include <vector>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using List = std::vector<int64_t>;

struct Request {
  List tokens{};
  std::vector<uint64_t> prints{};
  int64_t greatest_length = 0;
  bool may_roll_back = true;  ///< Whether `max_rollback` promises anything.

  void append(int64_t token) {
    prints.push_back(Random(prints.empty() ? 0 : prints.back(), {token}).bits());
    tokens.push_back(token);
    greatest_length = std::max(greatest_length, length());
  }
  void cut(int64_t count) {
    tokens.resize(count);
    prints.resize(count);
  }
  [[nodiscard]] int64_t length() const { return std::ssize(tokens); }
};

struct Rank {
  Sequences sequences;
  std::vector<uint64_t> slots;
  std::vector<uint64_t> rows;
  Step step{};
};

class Soak {
 public:
  Soak(int64_t num_pages, int64_t page_size, SequencesOptions options)
      : page_size_(page_size), options_(options), random_(num_pages) {
    for (; options.shard.index < options.shard.count; ++options.shard.index) {
      ranks_.push_back({Sequences(num_pages, page_size, options),
                        std::vector<uint64_t>(num_pages * page_size),
                        std::vector<uint64_t>(options.num_state_rows)});
    }
  }

  void act() {
    const int64_t choice = random_.between(0, 19);
    if (requests_.empty() || (choice < 3 && requests_.size() < 6)) return add();
    const auto chosen = std::next(requests_.begin(), random_.between(0, std::ssize(requests_) - 1));
    if (choice < 5 && requests_.size() < 6) return go_back(chosen->first, true);
    if (choice < 7) return go_back(chosen->first, false);
    if (choice < 8 || chosen->second.length() > 150) return free(chosen->first);
    if (choice < 10) return keep(chosen->first);
    if (choice < 11) return audit();
    extend();
  }

  /// Frees everything, after which every page and row must be free.
  void drain() {
    while (!requests_.empty()) free(requests_.begin()->first);
    ASSERT_EQ(books().num_free_pages(), books().num_pages());
    ASSERT_EQ(books().num_free_state_rows(), options_.num_state_rows);
  }

  std::map<std::string_view, int64_t> events;

 private:
  Sequences& books() { return ranks_[0].sequences; }

  void add() {
    List prompt = last_kept_;
    prompt.resize(random_.between(0, std::ssize(prompt) + 2), random_.between(0, 1));
    int64_t id = 0;
    for (Rank& rank : ranks_) id = rank.sequences.add(prompt);
    Request& request = requests_[id];
    while (request.length() < books().length(id)) request.append(prompt[request.length()]);
    request.may_roll_back = request.length() == 0;
    if (request.length() > 0) ++events["prefix hit"];
  }

  void go_back(int64_t id, bool forks) {
    Request request = requests_[id];
    const int64_t back = random_.between(0, random_.one_in(3) ? request.length() : 3);
    const int64_t wanted = std::max<int64_t>(0, request.length() - back);
    const int64_t length = books().resumable_length(id, wanted);
    if (length != wanted) {
      ASSERT_TRUE(options_.window || options_.conv_width > 1);
      ASSERT_FALSE(request.may_roll_back &&
                   wanted >= request.greatest_length - options_.max_rollback);
      ASSERT_THROW(books().truncate(id, random_.between(length + 1, wanted)), Error);
    }
    int64_t target = id;
    for (Rank& rank : ranks_) {
      if (forks) target = rank.sequences.fork(id, length);
      if (!forks) rank.sequences.truncate(id, length);
    }
    request.cut(length);
    requests_[target] = length == 0 ? Request{} : request;
  }

  void keep(int64_t id) {
    last_kept_ = requests_[id].tokens;
    const bool drops = random_.one_in(200);
    for (Rank& rank : ranks_) {
      if (random_.one_in(50)) rank.sequences = Sequences(rank.sequences);
      if (drops) rank.sequences.drop_prefixes();
      rank.sequences.keep_prefix(id, last_kept_);
    }
  }

  void free(int64_t id) {
    if (random_.one_in(2)) keep(id);
    for (Rank& rank : ranks_) rank.sequences.free(id);
    requests_.erase(id);
  }

  /// The pages that are not free are exactly those in the tables.
  void audit() {
    List ids;
    for (const auto& [id, request] : requests_) ids.push_back(id);
    const List q_lens(ids.size());
    for (Rank& rank : ranks_) rank.sequences.extend(ids, q_lens, {}, rank.step);
    std::set<int32_t> held(ranks_[0].step.page_table.begin(), ranks_[0].step.page_table.end());
    held.erase(-1);
    ASSERT_EQ(std::ssize(held) + books().num_free_pages(), books().num_pages());
  }

  void extend() {
    List ids;
    for (const auto& [id, request] : requests_) ids.push_back(id);
    random_.shuffle(ids);
    ids.resize(random_.between(1, std::ssize(ids)));
    List q_lens;
    List parents;
    List last_tokens;
    for (size_t request = 0; request < ids.size(); ++request) {
      const bool drafts = random_.one_in(4);
      const int64_t q_len = random_.between(0, !drafts && random_.one_in(4) ? 24 : 5);
      bool branches = false;
      for (int64_t token = 0; token < q_len; ++token) {
        parents.push_back(drafts ? random_.between(-1, token - 1) : token - 1);
        branches = branches || parents.back() != token - 1;
      }
      q_lens.push_back(q_len);
      last_tokens.push_back(branches ? random_.between(-1, q_len - 1) : q_len - 1);
    }
    if (!books().fits(ids, q_lens, parents)) {
      // Only this rank tries, so any trace that it left would make the tables differ later.
      ASSERT_THROW(books().extend(ids, q_lens, parents), OutOfPages);
      ++events["out of pages"];
      return;
    }
    for (Rank& rank : ranks_) {
      rank.sequences.extend(ids, q_lens, parents, rank.step);
      ASSERT_EQ(rank.step.page_table, ranks_[0].step.page_table);
      copy_pages(rank);
    }
    write(ids, last_tokens);
    accept(ids, last_tokens);
    for (int64_t request = 0; request < std::ssize(ids); ++request) {
      ASSERT_EQ(books().length(ids[request]), requests_[ids[request]].length());
      check_keys(request, requests_[ids[request]]);
    }
  }

  void copy_pages(Rank& rank) {
    const PageCopies& copies = rank.step.page_copies;
    for (size_t pair = 0; pair < copies.sources.size(); ++pair) {
      std::copy_n(&rank.slots[copies.sources[pair] * page_size_], page_size_,
                  &rank.slots[copies.targets[pair] * page_size_]);
      ++events["page copy"];
    }
  }

  /// Draws the tokens, stores their fingerprints, and extends each request by its chosen branch.
  void write(const List& ids, const List& last_tokens) {
    const Step& step = ranks_[0].step;
    int64_t row = 0;
    for (int64_t index = 0; index < std::ssize(ids); ++index) {
      Request& request = requests_[ids[index]];
      std::vector<Request> branches;
      for (int64_t token = 0; token < step.q_lens[index]; ++token, ++row) {
        Request branch = step.parents[row] < 0 ? request : branches[step.parents[row]];
        ASSERT_EQ(step.positions[row], branch.length());
        branch.append(random_.between(0, 1));
        for (Rank& rank : ranks_) {
          const int64_t slot = rank.step.slots[row];
          const int64_t state_row = rank.step.state_writes[row];
          if (slot != -1) rank.slots.at(slot) = branch.prints.back();
          if (state_row != -1) rank.rows.at(state_row) = branch.prints.back();
        }
        branches.push_back(std::move(branch));
      }
      check_state(index, request);
      if (last_tokens[index] >= 0) request = branches[last_tokens[index]];
    }
  }

  void accept(const List& ids, const List& last_tokens) {
    std::vector<SlotCopies> copies;
    for (Rank& rank : ranks_) copies.push_back(rank.sequences.accept(ids, last_tokens));
    for (size_t pair = 0; pair < copies[0].sources.size(); ++pair) {
      const int64_t from = copies[0].source_shards[pair];
      const int64_t to = copies[0].target_shards[pair];
      ranks_[to].slots.at(copies[to].targets[pair]) =
          ranks_[from].slots.at(copies[from].sources[pair]);
      ++events["slot copy"];
    }
  }

  void check_state(int64_t index, const Request& request) {
    const int64_t history = options_.conv_width - 1;
    for (int64_t back = 1; back <= std::min(history, request.length()); ++back) {
      for (const Rank& rank : ranks_) {
        ASSERT_EQ(rank.rows.at(rank.step.state_reads[(index + 1) * history - back]),
                  request.prints[request.length() - back]);
      }
    }
  }

  /// Every key that the step's first token sees, and the accepted ones after it.
  void check_keys(int64_t index, const Request& request) {
    const int64_t start = ranks_[0].step.kv_lens[index] - ranks_[0].step.q_lens[index];
    const int64_t first = std::max<int64_t>(0, start + 1 - options_.window.value_or(start + 1));
    for (int64_t position = first; position < request.length(); ++position) {
      const Rank& rank = ranks_[options_.shard.owner(position)];
      const int64_t local = rank.step.shard.local_length(position);
      const int64_t page = rank.step.page_table[index * rank.step.table_width + local / page_size_];
      ASSERT_EQ(rank.slots.at(page * page_size_ + local % page_size_), request.prints[position]);
    }
  }

  int64_t page_size_;
  SequencesOptions options_;
  Random random_;
  std::vector<Rank> ranks_;
  std::map<int64_t, Request> requests_;
  List last_kept_;
};

void soak(int64_t num_steps, int64_t num_pages, int64_t page_size,
          const SequencesOptions& options) {
  Soak soak(num_pages, page_size, options);
  size_t early_heap = 0;
  for (int tenth = 0; tenth < 10; ++tenth) {
    for (int64_t step = 0; step < scaled(num_steps) / 10; ++step) {
      soak.act();
      ASSERT_FALSE(::testing::Test::HasFailure()) << "in tenth " << tenth << ", step " << step;
    }
    soak.drain();
    if (tenth == 1) early_heap = mallinfo2().uordblks;
  }
  // The kept prefixes vary in size. A leak of one byte per step would exceed this.
  EXPECT_LT(mallinfo2().uordblks, early_heap + (64 << 10));
  for (const char* event : {"prefix hit", "out of pages", "slot copy"}) {
    EXPECT_GE(soak.events[event], scaled(num_steps) / 1000) << event;
  }
  EXPECT_EQ(soak.events["page copy"] > 0, page_size * options.shard.count > 1);
}

TEST(SequencesSoak, Plain) { soak(100'000, 40, 4, {}); }

TEST(SequencesSoak, Window) {
  soak(20'000, 24, 4, {.window = 10, .max_rollback = 2});
  soak(10'000, 16, 3, {.window = 1});
}

TEST(SequencesSoak, Convolution) {
  soak(20'000, 41, 4,
       {.max_rollback = 2, .conv_width = 3, .num_state_rows = 70, .state_interval = 8});
  soak(10'000, 90, 1, {.conv_width = 5, .num_state_rows = 90, .state_interval = 3});
}

TEST(SequencesSoak, EverythingOnThreeShards) {
  soak(100'000, 14, 2,
       {.window = 15,
        .max_rollback = 3,
        .shard = {0, 3, 2},
        .conv_width = 4,
        .num_state_rows = 64,
        .state_interval = 6});
}

}  // namespace
}  // namespace splitfuse::test
