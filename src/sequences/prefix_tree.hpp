#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

#include "core/arrays.hpp"
#include "sequences/pool.hpp"
#include "sequences/sequence.hpp"

namespace splitfuse::detail {

/// The kept pages, found by the token ids up to their end. A node stands for one page of tokens
/// after those of its ancestors. Ids are compared in full, so no two prompts can be confused. An
/// inner node may have lost its page, which a sequence with a window can do without.
class PrefixTree {
 public:
  PrefixTree(const Retention& retention, Pool& pages, Pool& rows)
      : retention_(retention), pages_(pages), rows_(rows) {}
  /// A copy of `other` over copies of its rules and pools.
  PrefixTree(const PrefixTree& other, const Retention& retention, Pool& pages, Pool& rows);
  PrefixTree(const PrefixTree&) = delete;

  /// Keeps the whole pages of `sequence` that hold `tokens`, and the states at their ends.
  void insert(const Sequence& sequence, const Indices& tokens);
  /// The longest prefix of all but the last token that can be resumed. Nothing is retained for it.
  [[nodiscard]] Sequence find(const Indices& prompt) const;
  /// The page was taken for other tokens.
  void evict(int32_t page);
  void clear();
  /// Reads only into an empty tree.
  void transfer(Archive& archive);

 private:
  /// The parent's serial number, then a page of token ids. One flat map holds all nodes, since
  /// destroying nested ones would recurse as deep as a prompt is long.
  using Key = std::vector<int64_t>;

  static constexpr int32_t kNoPage = -1;

  struct Node {
    const Key* key = nullptr;
    Node* parent = nullptr;
    int64_t serial = 0;
    int64_t num_children = 0;
    int32_t page = kNoPage;
    std::vector<Pool::VersionedItem> state{};  ///< The convolution's inputs before the page's end.
  };

  [[nodiscard]] Key key_of(const Node* parent, const Indices& tokens, int64_t entry) const;
  /// The nodes that exist for the first `num_tokens` of `tokens`.
  [[nodiscard]] std::vector<const Node*> path_of(const Indices& tokens, int64_t num_tokens) const;
  [[nodiscard]] bool has_state(const Node& node, int64_t end) const;

  Node& child_of(Node* parent, Key key);
  void offer_page(Node& node, int32_t page);
  void offer_state(Node& node, const Sequence& sequence, int64_t end);
  /// Removes `node` and its ancestors while they have neither a page nor a child.
  void prune(Node* node);

  const Retention& retention_;
  Pool& pages_;
  Pool& rows_;
  std::map<Key, Node> nodes_;
  std::unordered_map<int32_t, Node*> node_of_page_;
  int64_t last_serial_ = 0;
};

}  // namespace splitfuse::detail
