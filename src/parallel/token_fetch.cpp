#include "parallel/token_fetch.hpp"

#include "parallel/rows.hpp"

namespace splitfuse::detail::parallel {

void TokenFetch::run(const StepLayout& layout, const ConstView& x, const Wishes& wishes,
                     const View& out) {
  const GridPosition& place = layout.place();
  const int64_t num_rows = layout.num_rows();
  const std::span<const int64_t> homes = layout.restore_order();
  peers_.resize(place.pcp);

  for (int64_t p = 0; p < place.pcp; ++p) {
    peers_[p].targets.clear();
    if (p == place.p) continue;
    tokens_.clear();
    wishes(p, tokens_);
    rows_.clear();
    for (const int64_t token : tokens_) {
      const bool is_here = homes[token] / num_rows == place.p;
      if (is_here && layout.is_split(token)) rows_.push_back(homes[token] % num_rows);
    }
    const View message = reserve_rows(peers_[p].sent, std::ssize(rows_), x);
    copy_rows(x, rows_, message, {});
    link_.send(Channel::kSplitRows, place.peer(p, place.d), bytes_of(message));
  }

  tokens_.clear();
  wishes(place.p, tokens_);
  rows_.clear();
  for (int64_t target = 0; target < std::ssize(tokens_); ++target) {
    const int64_t token = tokens_[target];
    const int64_t source = layout.is_split(token) ? homes[token] / num_rows : place.p;
    peers_[source].targets.push_back(target);
    if (source == place.p) rows_.push_back(homes[token] % num_rows);
  }
  for (int64_t p = 0; p < place.pcp; ++p) {
    if (p == place.p) continue;
    Peer& peer = peers_[p];
    peer.message = reserve_rows(peer.received, std::ssize(peer.targets), x);
    link_.receive(Channel::kSplitRows, place.peer(p, place.d), bytes_of(peer.message));
  }

  copy_rows(x, rows_, out, peers_[place.p].targets);
  link_.wait(Channel::kSplitRows);
  for (int64_t p = 0; p < place.pcp; ++p) {
    if (p != place.p) copy_rows(peers_[p].message, {}, out, peers_[p].targets);
  }
}

}  // namespace splitfuse::detail::parallel
