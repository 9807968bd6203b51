// The part of `Case` that selects keys.

#include <algorithm>

#include "support/case.hpp"

namespace splitfuse::test {

int64_t Case::num_selected_heads() const {
  return recipe.layer_seed % 2 == 0 ? 1 : recipe.num_kv_heads;
}

/// Scattered or in a run, in any order, with repeats, gaps and keys that the token cannot see.
/// No token lists a multiple of 5 unless it is in a run.
std::vector<int64_t> Case::draw_entries(int64_t request, int64_t token, int64_t head) const {
  const Recipe::Request& sizes = recipe.requests[request];
  const int64_t last = (sizes.kv_len + recipe.selected_block - 1) / recipe.selected_block - 1;
  const bool is_run = sizes.seed % 4 == 0;
  Random random(sizes.seed, {token, head});
  std::vector<int64_t> entries(recipe.num_selected.value_or(0), -1);
  if (last < 0 || (!is_run && random.one_in(12))) return entries;
  int64_t next = random.between(0, 1);
  for (int64_t& entry : entries) {
    entry = is_run ? std::min(next++, last) : random.between(0, last);
    if (!is_run && entry % 5 == 0 && last > 4) entry = -1;
  }
  if (random.one_in(3)) std::ranges::sort(entries);
  return entries;
}

std::vector<bool> Case::listed_keys(int64_t request, int64_t head) const {
  const Recipe::Request& sizes = recipe.requests[request];
  const int64_t block = recipe.selected_block;
  std::vector<bool> listed(sizes.kv_len + block, !recipe.num_selected);
  for (int64_t token = 0; token < sizes.q_len; ++token) {
    for (const int64_t entry : draw_entries(request, token, head % num_selected_heads())) {
      if (entry >= 0) std::fill_n(listed.begin() + entry * block, block, true);
    }
  }
  return listed;
}

void Case::make_selection() {
  Shape shape = shape_of(q);
  shape.rbegin()[1] = num_selected_heads();
  shape.back() = recipe.num_selected.value_or(0);
  const Array selected = make(layer_.pick({DType::kInt32, DType::kInt64}), shape, false);
  fill(selected, {-7});  // Padding rows are not read.
  for (int64_t request = 0; request < std::ssize(recipe.requests); ++request) {
    for (int64_t token = 0; token < recipe.requests[request].q_len; ++token) {
      for (int64_t head = 0; head < num_selected_heads(); ++head) {
        int64_t at = 0;
        for (const int64_t entry : draw_entries(request, token, head)) {
          set_integer(selected, token_index(request, token, head, at++), entry);
        }
      }
    }
  }
  run.selected = selected;
  run.selected_block = recipe.selected_block;
}

}  // namespace splitfuse::test
