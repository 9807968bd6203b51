#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "support/array.hpp"
#include "support/call.hpp"
#include "support/recipe.hpp"

namespace splitfuse::test {

/// The arrays of a recipe, as hostile as the API allows: pages are shuffled, table entries without
/// a visible key hold garbage, and every unused slot, padding row, gap and key that
/// no token selects holds NaN.
class Case : public Call {
 public:
  explicit Case(const Recipe& from);

  /// The library's own cache if the recipe asks for one, or else the call's arrays wrapped.
  [[nodiscard]] KVCache cache() const;
  [[nodiscard]] int64_t num_q_heads() const { return recipe.num_kv_heads * recipe.group; }
  [[nodiscard]] double epsilon() const;

  /// Fills the outputs with NaN and calls `attention`.
  void attend() const;
  /// The outputs' values row by row, as bits. Row r is head r % q_heads of token r / q_heads.
  [[nodiscard]] std::vector<std::vector<uint64_t>> row_bits() const;
  /// The row of a request's first token and head.
  [[nodiscard]] int64_t first_row(int64_t request) const;
  /// Sets a key, or a value, to `number` in all heads and channels, if this shard holds it.
  /// `place` counts a request's keys over all shards. In int8 it goes into a dynamic scale.
  void overwrite(int64_t request, int64_t place, bool value, double number) const;

  /// All the memory that it made, which for a wrapped cache includes the pages.
  [[nodiscard]] const std::vector<Array>& arrays() const { return arrays_; }

  Recipe recipe;
  Array out_array;
  Array lse_array;

 private:
  struct Slot {
    int64_t page = -1;
    int64_t row = 0;
  };

  Array make(DType dtype, const Shape& shape, bool rows = true);
  Array make_indices(const std::vector<int64_t>& numbers, const Shape& shape = {});
  Array make_token_array(DType dtype, int64_t heads, int64_t dim);
  Array make_static_parameter(int64_t dim, double least, double most);
  Array make_score_array(int axes, bool is_mask);
  void make_batch();
  void place_in_pages();
  void place_without_table();
  void make_cache();
  void make_token_arrays();
  void make_options();
  void make_selection();
  KVCache make_owned_cache();
  void move_into_owned_cache(int64_t first_slot, int64_t count) const;

  /// A token's entries of `selected`.
  [[nodiscard]] std::vector<int64_t> draw_entries(int64_t request, int64_t token,
                                                  int64_t head) const;
  [[nodiscard]] int64_t num_selected_heads() const;
  /// By place in the request: whether any token lists the key for this KV head.
  [[nodiscard]] std::vector<bool> listed_keys(int64_t request, int64_t head) const;
  [[nodiscard]] std::vector<bool> visible_keys(int64_t request) const;
  [[nodiscard]] int64_t num_cached_keys(const Recipe::Request& request) const;
  [[nodiscard]] Index token_index(int64_t request, int64_t token, int64_t head,
                                  int64_t channel) const;
  [[nodiscard]] Index cache_index(Slot slot, int64_t head, int64_t channel) const;
  void store(Slot slot, int64_t head, bool value, const std::vector<double>& row) const;

  Random layer_;
  Random placement_;
  std::vector<Array> arrays_;
  std::vector<int64_t> first_tokens_;
  std::vector<std::vector<Slot>> slots_;  ///< By request and local index; page -1 if none sees it.
  int64_t num_pages_ = 0;
  int64_t page_size_ = 0;
  int64_t max_q_len_ = 0;
  int64_t max_kv_len_ = 0;
  std::optional<KVCache> owned_;
};

/// The same memory, to be written.
View writable(const ConstView& view);

}  // namespace splitfuse::test
