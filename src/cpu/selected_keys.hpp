#pragma once

#include <span>

#include "backend/call.hpp"
#include "backend/key_list.hpp"

namespace splitfuse::detail {

/// Turns the caller's `selected` into the list of keys that a span attends to: those that this rank
/// holds and a token can see, each once and in order. One thread uses it.
class SelectedKeys {
 public:
  /// Of `scratch`, in whole cache lines.
  static int64_t scratch_bytes(const Call& call, const Work& work);

  SelectedKeys(const Call& call, const Work& work, std::byte* scratch);

  /// It lasts until the next call.
  KeyList list_of(const Span& span, int32_t kv_head);

 private:
  KeyList sort_entries(const Token& token, int32_t kv_head);
  KeyList unite_entries(std::span<const Token> tokens, int32_t kv_head);

  const Call& call_;
  int32_t* keys_;
  int32_t* spare_;  ///< For the sort, or for `wanted_by`.
};

}  // namespace splitfuse::detail
