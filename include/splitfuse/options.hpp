#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string_view>

#include "splitfuse/view.hpp"

namespace splitfuse {

/// Whether a query is kept from later keys: one answer for all requests, or one for each.
struct Causal {
  bool all = true;
  ConstView per_request{};  ///< [requests] of bool, int32 or int64; when given, replaces `all`.

  Causal(bool causal = true) : all(causal) {}
  Causal(const ConstView& flags) : per_request(flags) {}
  /// A pointer or a C array would convert to `true`. Give a view of the flags.
  template <class T>
  Causal(T* flags) = delete;
};

/// The keys near a query. A causal request still sees no later key.
class Window {
 public:
  /// No window.
  Window() = default;
  /// `size` keys, the query's own included. Every request must be causal.
  Window(int64_t size) : size_(size) {}
  /// `true` would convert to a size of 1.
  template <std::same_as<bool> Flag>
  Window(Flag flag) = delete;
  /// Positions query - left to query + right, both included. A side may be open, or negative.
  Window(std::optional<int64_t> left, std::optional<int64_t> right) : left_(left), right_(right) {}

  [[nodiscard]] std::optional<int64_t> size() const { return size_; }
  [[nodiscard]] std::optional<int64_t> left() const { return left_; }
  [[nodiscard]] std::optional<int64_t> right() const { return right_; }

 private:
  std::optional<int64_t> size_;
  std::optional<int64_t> left_;
  std::optional<int64_t> right_;
};

/// What decides the work of a step.
struct PlanOptions {
  Causal causal{};
  Window window{};
  /// The cache holds only the keys before this step, and `run` is given `new_keys` and
  /// `new_values`.
  bool separate_new_kv = false;
  /// Read leading pages that requests have in common once for all. This changes the rounding, so
  /// a request's result then depends on the rest of the batch in its last bits.
  bool share_prefixes = false;
  /// A batch beyond any of these is refused. With all three, the plan takes its memory at once.
  std::optional<int64_t> max_requests{};
  std::optional<int64_t> max_tokens{};
  std::optional<int64_t> max_kv_len{};
  /// Where the plan runs: by default where its cache lies, or on the CPU if it has only a geometry.
  std::optional<Device> device{};
};

/// How requests with many rows may multiply.
enum class Products : uint8_t {
  kExact,  ///< Within the accuracy promise.
  kInt8,   ///< In 8 bits where that is faster: an approximation, with errors of about 1%.
};

/// Of "exact" or "int8".
Products parse_products(std::string_view name);

/// What may differ from layer to layer. Arrays of numbers are float32, bfloat16 or float16.
///
///     score = softcap(scale * q.k) - slope * |query position - key position| + bias * bias_scale
struct RunOptions {
  /// 1 / sqrt(head_dim) by default.
  std::optional<float> scale{};
  /// Turns a score s into softcap * tanh(s / softcap).
  std::optional<float> softcap{};
  /// [q_heads]
  ConstView alibi_slopes{};
  /// [sinks, kv_heads, head_dim] and [sinks, kv_heads, value_dim]: keys that every row sees,
  /// whatever the window and the mask, with no ALiBi term or bias.
  ConstView sink_keys{};
  ConstView sink_values{};
  /// [q_heads]: joins the softmax denominator, unscaled.
  ConstView sink_logits{};
  /// Bool; false hides a key. [tokens, keys], [tokens, q_heads, keys] or
  /// [requests, q_heads, queries, keys], at any strides. Keys go by position, over all shards.
  /// Any axis but the last may be 1; token, query and key axes may be longer than needed.
  ConstView mask{};
  /// Added to the scores; -inf hides a key. Shaped like `mask`.
  ConstView bias{};
  /// The last channels of each query, where they are kept apart: like `q` but for its width.
  ConstView q_rope{};
  /// The step's own keys and values, the last q_len of each request, with the token axes of `q`:
  /// [tokens, kv_heads, dim]. They are never sharded: like sinks, give them to one partial.
  ConstView new_keys{};
  ConstView new_values{};
  /// Receives the natural log-sum-exp of the scores: float32, shaped like `q` less its last axis.
  View lse{};
  /// [q_heads]: multiplies `bias`, so that heads can share one. -inf still hides a key.
  ConstView bias_scales{};
  /// int32 or int64, with the token axes of `q`: [tokens, kv_heads or 1, count]. A row sees a key
  /// only if it is listed here too. Entries are positions, as along a mask, in any order, or -1 for
  /// none; a repeat counts once. Keys that no token lists are not read.
  ConstView selected{};
  /// Entry i of `selected` stands for the positions from i * selected_block, this many of them.
  int64_t selected_block = 1;
  /// An approximation, from 0 to 0.5: a long decode may skip keys whose weights add up to about
  /// this much. It needs a cache with a sketch.
  float skip_mass = 0;
  Products products = Products::kExact;
};

}  // namespace splitfuse
