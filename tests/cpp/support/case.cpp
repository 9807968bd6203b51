#include "support/case.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/numbers.hpp"

namespace splitfuse::test {
namespace {

DType any_float(Random& random) {
  return random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
}

/// Mostly a chain, with branches and further roots.
int64_t draw_parent(uint64_t seed, int64_t token) {
  Random random(seed, {token});
  return seed % 4 != 0 && random.one_in(2) ? random.between(-1, token - 1) : token - 1;
}

/// Hides single keys, long runs of them and whole rows.
bool draw_hidden(uint64_t seed, int64_t query, int64_t head, int64_t key) {
  return Random(seed, {query, head}).one_in(12) || Random(seed, {key / 80}).one_in(5) ||
         Random(seed + 1, {key}).one_in(8) || Random(seed, {query, head, key}).one_in(4);
}

}  // namespace

View writable(const ConstView& view) {
  View same;
  same.data = const_cast<std::byte*>(view.data);
  same.dtype = view.dtype;
  same.rank = view.rank;
  same.shape = view.shape;
  same.strides = view.strides;
  return same;
}

Case::Case(const Recipe& from)
    : recipe(from), layer_(from.layer_seed), placement_(from.placement_seed) {
  make_batch();
  make_cache();
  make_token_arrays();
  make_options();
  if (recipe.num_selected) make_selection();
}

KVCache Case::cache() const { return owned_ ? *owned_ : KVCache::wrap(keys, values, wrap); }

double Case::epsilon() const { return test::epsilon({recipe.q_type, recipe.cache_type}); }

void Case::attend() const {
  out_array.reset();
  lse_array.reset();
  attention(q, cache(), batch, out, plan, run);
}

std::vector<std::vector<uint64_t>> Case::row_bits() const {
  const Tensor result(out);
  const std::vector<double> lse = elements(run.lse);
  std::vector<std::vector<uint64_t>> rows(result.tokens * result.heads);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    for (int64_t channel = 0; channel < result.dim; ++channel) {
      rows[row].push_back(std::bit_cast<uint64_t>(result.row(0, row)[channel]));
    }
    if (run.lse) rows[row].push_back(std::bit_cast<uint64_t>(lse[row]));
  }
  return rows;
}

int64_t Case::first_row(int64_t request) const {
  return (recipe.four_axes ? request * q.shape[1] : first_tokens_[request]) * num_q_heads();
}

void Case::overwrite(int64_t request, int64_t place, bool value, double number) const {
  const int64_t token = place - (recipe.requests[request].kv_len - recipe.requests[request].q_len);
  const int64_t dim = value ? recipe.value_dim : recipe.head_dim;
  for (int64_t head = 0; head < recipe.num_kv_heads; ++head) {
    if (recipe.new_keys && token >= 0) {
      const View target = writable(value ? run.new_values : run.new_keys);
      for (int64_t channel = 0; channel < dim; ++channel) {
        set(target, token_index(request, token, head, channel), number);
      }
    } else if (recipe.shard.owner(place) == recipe.shard.index) {
      const Slot slot = slots_[request][recipe.shard.local_length(place)];
      if (slot.page == -1) continue;
      store(slot, head, value, std::vector<double>(dim, number));
      if (owned_) move_into_owned_cache(slot.page * page_size_ + slot.row, 1);
    }
  }
}

Array Case::make(DType dtype, const Shape& shape, bool rows) {
  Random random(layer_.bits());  // One draw, so that later ones do not depend on the shape.
  return arrays_.emplace_back(recipe.strided ? scattered_array(dtype, shape, random, rows)
                                             : Array(dtype, shape));
}

Array Case::make_indices(const std::vector<int64_t>& numbers, const Shape& shape) {
  const DType dtype = layer_.pick({DType::kInt32, DType::kInt64});
  Array array = make(dtype, shape.empty() ? Shape{std::ssize(numbers)} : shape, false);
  fill(array, {numbers.begin(), numbers.end()});
  return array;
}

Array Case::make_token_array(DType dtype, int64_t heads, int64_t dim) {
  Shape shape{first_tokens_.back() + recipe.padding, heads};
  if (recipe.four_axes) shape = {std::ssize(recipe.requests), max_q_len_ + recipe.padding, heads};
  if (dim != 0) shape.push_back(dim);
  return make(dtype, shape, dim != 0);
}

Index Case::token_index(int64_t request, int64_t token, int64_t head, int64_t channel) const {
  if (recipe.four_axes) return {request, token, head, channel};
  return {first_tokens_[request] + token, head, channel};
}

void Case::make_batch() {
  const auto column = [&](auto field) {
    std::vector<int64_t> numbers;
    for (const Recipe::Request& request : recipe.requests) numbers.push_back(request.*field);
    return make_indices(numbers);
  };
  std::vector<int64_t> parents;
  first_tokens_ = {0};
  for (const Recipe::Request& request : recipe.requests) {
    first_tokens_.push_back(first_tokens_.back() + request.q_len);
    max_q_len_ = std::max(max_q_len_, request.q_len);
    max_kv_len_ = std::max(max_kv_len_, request.kv_len);
    for (int64_t token = 0; token < request.q_len; ++token) {
      parents.push_back(draw_parent(request.seed, token));
    }
  }
  batch.q_lens = column(&Recipe::Request::q_len);
  batch.kv_lens = column(&Recipe::Request::kv_len);
  if (recipe.q_starts) batch.q_starts = column(&Recipe::Request::q_start);
  if (recipe.kv_offsets) batch.kv_offsets = column(&Recipe::Request::kv_offset);
  if (recipe.tree) batch.parents = make_indices(parents);
  batch.shard = recipe.shard;

  plan.causal = recipe.causal;
  if (recipe.causal_per_request) {
    plan.causal.per_request = column(&Recipe::Request::causal);
    const Array flags = make(DType::kBool, shape_of(batch.q_lens), false);
    fill(flags, elements(plan.causal.per_request));
    if (layer_.one_in(2)) plan.causal.per_request = flags;
  }
  plan.window = recipe.window;
  plan.separate_new_kv = recipe.new_keys;
  plan.share_prefixes = recipe.share_prefixes;
  if (recipe.capacity) {
    plan.max_requests = std::max<int64_t>(1, std::ssize(recipe.requests));
    plan.max_tokens = std::max<int64_t>(1, first_tokens_.back());
    plan.max_kv_len = std::max<int64_t>(1, max_kv_len_);
  }
}

void Case::make_token_arrays() {
  const int64_t plain_dim = recipe.head_dim - recipe.q_rope_dim;
  q = make_token_array(recipe.q_type, num_q_heads(), plain_dim);
  if (recipe.q_rope_dim != 0) {
    run.q_rope = make_token_array(recipe.q_type, num_q_heads(), recipe.q_rope_dim);
  }
  if (recipe.new_keys) {
    const DType dtype = layer_.one_in(3) ? any_float(layer_) : recipe.q_type;
    run.new_keys = make_token_array(dtype, recipe.num_kv_heads, recipe.head_dim);
    run.new_values = make_token_array(dtype, recipe.num_kv_heads, recipe.value_dim);
  }
  const auto draw = [&](Role role, const View& first, const View& rest) {
    const int64_t width = first.shape[first.rank - 1];
    for (int64_t index = 0; index < std::ssize(recipe.requests); ++index) {
      const Recipe::Request& request = recipe.requests[index];
      for (int64_t token = 0; token < request.q_len; ++token) {
        for (int64_t head = 0; head < first.shape[first.rank - 2]; ++head) {
          const std::vector<double> row = draw_row(recipe, role, request.seed, -1 - token, head);
          for (int64_t channel = 0; channel < std::ssize(row); ++channel) {
            const int64_t column = channel < width ? channel : channel - width;
            set(channel < width ? first : rest, token_index(index, token, head, column),
                row[channel]);
          }
        }
      }
    }
  };
  draw(Role::kQuery, writable(q), writable(run.q_rope));
  if (recipe.new_keys) {
    draw(Role::kKey, writable(run.new_keys), {});
    draw(Role::kValue, writable(run.new_values), {});
  }

  const DType out_type = recipe.float32_out ? DType::kFloat32 : recipe.q_type;
  out = out_array = make_token_array(out_type, num_q_heads(), recipe.value_dim);
  if (recipe.lse) run.lse = lse_array = make_token_array(DType::kFloat32, num_q_heads(), 0);
}

Array Case::make_score_array(int axes, bool is_mask) {
  const DType dtype = is_mask ? DType::kBool : any_float(layer_);
  const uint64_t common_seed = layer_.bits();
  const bool by_head = axes > 2 && layer_.one_in(2);
  const bool by_query = !layer_.one_in(4);
  const bool by_request = axes == 4 ? !layer_.one_in(4) : by_query;
  const int64_t excess = layer_.pick({0, 0, 3});

  const int64_t heads = by_head ? num_q_heads() : 1;
  const int64_t requests = by_request ? std::ssize(recipe.requests) : 1;
  const int64_t tokens = by_query ? first_tokens_.back() + excess : 1;
  Shape shape{requests, heads, by_query ? max_q_len_ + excess : 1};
  if (axes < 4) shape = axes == 3 ? Shape{tokens, heads} : Shape{tokens};
  shape.push_back(max_kv_len_ + excess);
  Array array = make(dtype, shape, false);
  if (is_mask) std::ranges::fill(array.memory(), std::byte{1});

  for (int64_t index = 0; index < requests; ++index) {
    const Recipe::Request request =
        by_request ? recipe.requests[index] : Recipe::Request{max_q_len_, max_kv_len_};
    const uint64_t seed = common_seed + request.seed;
    for (int64_t query = 0; query < (by_query ? request.q_len : 1); ++query) {
      const int64_t token = first_tokens_[index] + query;
      for (int64_t head = 0; head < heads; ++head) {
        for (int64_t key = 0; key < request.kv_len; ++key) {
          const bool hidden = draw_hidden(seed, query, head, key);
          const double bias = hidden ? -kInf : Random(~seed, {query, head, key}).normal();
          const Index where = axes == 4   ? Index{index, head, query, key}
                              : axes == 3 ? Index{token, head, key}
                                          : Index{token, key};
          set(array, where, is_mask ? static_cast<double>(!hidden) : bias);
        }
      }
    }
  }
  return array;
}

void Case::make_options() {
  run.scale = recipe.scale;
  run.softcap = recipe.softcap;
  run.skip_mass = recipe.skip_mass;
  run.products = recipe.products;
  const auto per_head = [&](double mean, double deviation) {
    Array array = make(any_float(layer_), {num_q_heads()}, false);
    fill_normal(array, layer_, mean, deviation);
    return array;
  };
  if (recipe.alibi) {
    // Steep slopes only where each row sees the key at its own position: scores stay small.
    const bool sees_itself =
        !recipe.q_starts && !recipe.window.left() && !recipe.window.right() &&
        recipe.shard.count == 1 && recipe.mask_axes + recipe.bias_axes == 0 &&
        std::ranges::all_of(recipe.requests, [](auto one) { return one.q_len <= one.kv_len; });
    const double slope = sees_itself ? 0.25 : 0.01;
    run.alibi_slopes = per_head(slope, slope / 4);
  }
  if (recipe.sink_logits) run.sink_logits = per_head(1, 1.5);
  if (recipe.num_sinks != 0) {
    const DType dtype = layer_.one_in(3) ? any_float(layer_) : recipe.q_type;
    const auto sinks = [&](Role role, int64_t dim) {
      std::vector<double> numbers;
      for (int64_t row = 0; row < recipe.num_sinks * recipe.num_kv_heads; ++row) {
        const std::vector<double> drawn = draw_row(recipe, role, recipe.layer_seed, row, 0);
        numbers.insert(numbers.end(), drawn.begin(), drawn.end());
      }
      Array array = make(dtype, {recipe.num_sinks, recipe.num_kv_heads, dim});
      fill(array, numbers);
      return array;
    };
    run.sink_keys = sinks(Role::kKey, recipe.head_dim);
    run.sink_values = sinks(Role::kValue, recipe.value_dim);
  }
  if (recipe.mask_axes != 0) run.mask = make_score_array(recipe.mask_axes, true);
  if (recipe.bias_axes != 0) run.bias = make_score_array(recipe.bias_axes, false);
}

}  // namespace splitfuse::test
