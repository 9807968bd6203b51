#include "sequences/prefix_tree.hpp"

#include <algorithm>
#include <utility>

#include "core/require.hpp"

namespace splitfuse::detail {

PrefixTree::PrefixTree(const PrefixTree& other, const Retention& retention, Pool& pages, Pool& rows)
    : retention_(retention),
      pages_(pages),
      rows_(rows),
      nodes_(other.nodes_),
      last_serial_(other.last_serial_) {
  for (auto& [key, node] : nodes_) {
    node.key = &key;
    if (node.parent != nullptr) node.parent = &nodes_.at(*node.parent->key);
    if (node.page != kNoPage) node_of_page_[node.page] = &node;
  }
}

void PrefixTree::transfer(Archive& archive) {
  size_t count = nodes_.size();
  archive(last_serial_, count);
  const auto transfer_node = [&](Key key, Node& node) {
    archive(key, node.serial, node.num_children, node.page, node.state);
    return key;
  };
  if (!archive.is_reading()) {
    for (auto& [key, node] : nodes_) transfer_node(key, node);
    return;
  }
  std::unordered_map<int64_t, Node*> by_serial;
  for (Node read; count > 0; --count) {
    auto& [key, node] = *nodes_.emplace(transfer_node({}, read), read).first;
    node.key = &key;
    by_serial[node.serial] = &node;
    if (node.page != kNoPage) node_of_page_[node.page] = &node;
  }
  for (auto& [key, node] : nodes_) node.parent = by_serial[key.at(0)];
}

void PrefixTree::insert(const Sequence& sequence, const Indices& tokens) {
  const int64_t span = retention_.page_span;
  const int64_t num_entries = tokens.size() / span;
  const std::vector<const Node*> path = path_of(tokens, tokens.size());
  for (int64_t entry = sequence.first_page; entry < num_entries; ++entry) {
    const auto kept = node_of_page_.find(sequence.page(entry));
    require(
        kept == node_of_page_.end() || (entry < std::ssize(path) && path[entry] == kept->second),
        "tokens must be the sequence's own, but its first {} were kept under other ids",
        (entry + 1) * span);
  }

  Node* node = nullptr;
  for (int64_t entry = 0; entry < num_entries; ++entry) {
    node = &child_of(node, key_of(node, tokens, entry));
    if (entry >= sequence.first_page) offer_page(*node, sequence.page(entry));
    offer_state(*node, sequence, (entry + 1) * span);
  }
  prune(node);
}

Sequence PrefixTree::find(const Indices& prompt) const {
  const std::vector<const Node*> path = path_of(prompt, prompt.size() - 1);
  Sequence prefix;
  int64_t first_whole = 0;  // No page is missing from here to `entry`.
  for (int64_t entry = 0; entry < std::ssize(path); ++entry) {
    const int64_t end = (entry + 1) * retention_.page_span;
    if (path[entry]->page == kNoPage) {
      first_whole = entry + 1;
    } else if (first_whole <= retention_.first_needed_page(end) && has_state(*path[entry], end)) {
      prefix.length = end;
      prefix.first_page = first_whole;
    }
  }
  if (prefix.length == 0) return prefix;

  const int64_t end_page = prefix.length / retention_.page_span;
  prefix.first_page =
      std::max(prefix.first_page,
               retention_.first_needed_page(retention_.last_safe_checkpoint(prefix.length)));
  for (int64_t entry = prefix.first_page; entry < end_page; ++entry) {
    prefix.pages.push_back(path[entry]->page);
  }
  const std::vector<Pool::VersionedItem>& state = path[end_page - 1]->state;
  int64_t position = prefix.length - std::ssize(state);
  for (const Pool::VersionedItem& versioned : state)
    prefix.rows.push_back({position++, versioned.item});
  return prefix;
}

void PrefixTree::evict(int32_t page) {
  const auto kept = node_of_page_.find(page);
  if (kept == node_of_page_.end()) return;
  Node* node = kept->second;
  node_of_page_.erase(kept);
  node->page = kNoPage;
  prune(node);
}

void PrefixTree::clear() {
  // In the map's order, which unlike the hash table's is the same on every rank.
  for (const auto& [key, node] : nodes_) {
    if (node.page != kNoPage) pages_.forget(node.page);
  }
  nodes_.clear();
  node_of_page_.clear();
}

PrefixTree::Key PrefixTree::key_of(const Node* parent, const Indices& tokens, int64_t entry) const {
  const int64_t span = retention_.page_span;
  Key key(1 + span);
  key[0] = parent == nullptr ? 0 : parent->serial;
  for (int64_t index = 0; index < span; ++index) key[1 + index] = tokens[entry * span + index];
  return key;
}

std::vector<const PrefixTree::Node*> PrefixTree::path_of(const Indices& tokens,
                                                         int64_t num_tokens) const {
  std::vector<const Node*> path;
  for (int64_t entry = 0; entry < num_tokens / retention_.page_span; ++entry) {
    const auto found = nodes_.find(key_of(path.empty() ? nullptr : path.back(), tokens, entry));
    if (found == nodes_.end()) break;
    path.push_back(&found->second);
  }
  return path;
}

bool PrefixTree::has_state(const Node& node, int64_t end) const {
  return std::ssize(node.state) == std::min(end, retention_.history) &&
         std::all_of(
             node.state.begin(), node.state.end(),
             [&](const Pool::VersionedItem& versioned) { return rows_.is_valid(versioned); });
}

PrefixTree::Node& PrefixTree::child_of(Node* parent, Key key) {
  const auto [place, is_new] = nodes_.try_emplace(std::move(key));
  if (is_new) {
    place->second = {.key = &place->first, .parent = parent, .serial = ++last_serial_};
    if (parent != nullptr) ++parent->num_children;
  }
  return place->second;
}

void PrefixTree::offer_page(Node& node, int32_t page) {
  // An idle twin gives way: it would be evicted before the pages that now follow it.
  if (node.page != kNoPage && pages_.is_held(node.page)) return;
  node_of_page_[page] = &node;
  if (node.page != kNoPage) {
    node_of_page_.erase(node.page);
    pages_.forget(node.page);
  }
  node.page = page;
  pages_.keep(page);
}

void PrefixTree::offer_state(Node& node, const Sequence& sequence, int64_t end) {
  if (!sequence.has_state_at(end, retention_.history)) return;
  node.state.clear();
  for (const StateRow& input : sequence.state_at(end, retention_.history)) {
    node.state.push_back(rows_.keep(input.row));
  }
}

void PrefixTree::prune(Node* node) {
  while (node != nullptr && node->page == kNoPage && node->num_children == 0) {
    Node* parent = node->parent;
    nodes_.erase(nodes_.find(*node->key));
    if (parent != nullptr) --parent->num_children;
    node = parent;
  }
}

}  // namespace splitfuse::detail
