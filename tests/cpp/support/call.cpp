#include "support/call.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "support/array.hpp"

namespace splitfuse::test {
namespace {

int64_t entry(const ConstView& view, int64_t index) { return get_integer(view, {index}); }

int64_t first_token(const Batch& batch, int64_t request) {
  int64_t sum = 0;
  for (int64_t earlier = 0; earlier < request; ++earlier) sum += entry(batch.q_lens, earlier);
  return sum;
}

/// A cache array as [pages, heads, page_size, dim].
ConstView heads_first(ConstView array, Layout layout) {
  if (array.rank == 3) {
    array = {array.data,
             array.dtype,
             {1, array.shape[0], array.shape[1], array.shape[2]},
             {0, array.strides[0], array.strides[1], array.strides[2]}};
  }
  if (layout == Layout::kNHD) {
    std::swap(array.shape[1], array.shape[2]);
    std::swap(array.strides[1], array.strides[2]);
  }
  return array;
}

/// The keys, or the values, of a cache.
struct Stored {
  ConstView rows;
  ConstView rope;
  Quantization quantization;

  [[nodiscard]] int64_t dim() const { return rows.shape[3] + rope.shape[3]; }

  void read(int64_t page, int64_t head, int64_t row, double* numbers) const {
    const auto parameter = [&](const ConstView& view, int64_t channel, double otherwise) {
      if (!view) return otherwise;
      if (view.rank == 3) return get_broadcast(view, {page, head, row});
      return get_broadcast(view, view.rank == 2 ? Index{head, channel} : Index{channel});
    };
    for (int64_t channel = 0; channel < dim(); ++channel) {
      const double stored = channel < rows.shape[3]
                                ? get(rows, {page, head, row, channel})
                                : get(rope, {page, head, row, channel - rows.shape[3]});
      numbers[channel] = (stored + parameter(quantization.offset, channel, 0)) *
                         parameter(quantization.scale, channel, 1);
    }
  }
};

/// One request of a call, turned into the oracle's arguments.
class Request {
 public:
  Request(const Call& call, int64_t index)
      : call_(call),
        batch_(call.batch),
        index_(index),
        q_len_(entry(batch_.q_lens, index)),
        first_token_(first_token(batch_, index)),
        first_new_(entry(batch_.kv_lens, index) - q_len_),
        queries_(queries_of(batch_, index)),
        keys_{heads_first(call.keys, call.wrap.layout),
              heads_first(call.wrap.key_rope, call.wrap.layout), call.wrap.key_quantization},
        values_{heads_first(call.values, call.wrap.layout), {}, call.wrap.value_quantization} {}

  /// Where the request's rows begin in `q` and `out`.
  [[nodiscard]] int64_t first_row() const {
    return call_.q.rank == 4 ? index_ * call_.q.shape[1] : first_token_;
  }

  struct Gathered {
    Tensor k;
    Tensor v;
    std::vector<int64_t> places;  ///< In the request as it is stored, with all of its drafts.
  };

  /// Also sets the positions and the causality in `options`.
  [[nodiscard]] Gathered gather(OracleOptions& options) const {
    // One key more than the cache has room for is enough to show a length that is too long.
    const int64_t room = keys_.rows.shape[2] * (batch_.page_table ? batch_.page_table.shape[1] : 1);
    const int64_t num_cached = std::min(num_cached_keys(index_), room + 1);
    const int64_t num_new = call_.run.new_keys ? q_len_ : 0;
    Tensor k(num_cached + num_new, keys_.rows.shape[1], keys_.dim(), kNaN);
    Tensor v(k.tokens, k.heads, values_.dim(), kNaN);
    std::vector<int64_t> places;
    for (int64_t key = 0; key < num_cached; ++key) {
      read_cached(key, k, v);
      places.push_back(batch_.shard.position(key));
    }
    if (num_new != 0) {
      std::ranges::copy(own_rows(call_.run.new_keys).data, k.row(num_cached, 0));
      std::ranges::copy(own_rows(call_.run.new_values).data, v.row(num_cached, 0));
      for (int64_t token = 0; token < q_len_; ++token) places.push_back(first_new_ + token);
    }

    const Causal& causal = call_.plan.causal;
    options.causal = causal.per_request ? entry(causal.per_request, index_) != 0 : causal.all;
    options.q_positions = queries_.positions;
    for (const int64_t place : places) {
      options.key_positions.push_back(is_draft(place) ? queries_.positions[place - first_new_]
                                                      : place);
    }
    return {k, v, places};
  }

  void score_keys(const Tensor& q, const std::vector<double>& weights,
                  std::vector<std::map<int64_t, IndexScore>>& rows) const {
    OracleOptions options;
    const auto [k, v, places] = gather(options);
    const auto dot = [&q](const double* a, const double* b) {
      return std::inner_product(a, a + q.dim, b, 0.0);
    };
    for (int64_t query = 0, row = first_row(); query < q_len_; ++query, ++row) {
      for (int64_t key = 0; key < k.tokens; ++key) {
        if (!sees(options.q_positions[query], options.key_positions[key], options.causal,
                  call_.plan.window) ||
            bias(query, 0, places[key]) == -kInf) {
          continue;
        }
        IndexScore& total = rows[row][places[key]];
        for (int64_t head = 0; head < q.heads; ++head) {
          const double weight = weights[row * q.heads + head];
          const double* a = q.row(row, head);
          const double* b = k.row(key, 0);
          total.score += weight * std::max(dot(a, b), 0.0);
          total.size += std::abs(weight) * std::sqrt(dot(a, a) * dot(b, b));
        }
      }
    }
  }

  [[nodiscard]] Result attend(const Tensor& q, OracleOptions options) const {
    const Gathered all = gather(options);
    const Tensor& k = all.k;
    const std::vector<int64_t>& places = all.places;
    const std::vector<std::set<int64_t>> selected = selected_blocks(k.heads);
    options.bias = [&](int64_t query, int64_t head, int64_t key) {
      const int64_t list = query * k.heads + head / (q.heads / k.heads);
      if (call_.run.selected && !selected[list].contains(places[key] / call_.run.selected_block)) {
        return -kInf;
      }
      return bias(query, head, places[key]);
    };
    return test::attend(q.slice(first_row(), first_row() + q_len_), k, all.v, options);
  }

 private:
  [[nodiscard]] bool is_draft(int64_t place) const {
    return queries_.branch && place >= first_new_;
  }

  [[nodiscard]] int64_t num_cached_keys(int64_t request) const {
    const int64_t apart = call_.run.new_keys ? entry(batch_.q_lens, request) : 0;
    return batch_.shard.local_length(entry(batch_.kv_lens, request) - apart);
  }

  [[nodiscard]] Tensor own_rows(const ConstView& view) const {
    return Tensor(view).slice(first_row(), first_row() + q_len_);
  }

  /// By token and KV head.
  [[nodiscard]] std::vector<std::set<int64_t>> selected_blocks(int64_t kv_heads) const {
    const ConstView& view = call_.run.selected;
    std::vector<std::set<int64_t>> blocks(view ? q_len_ * kv_heads : 0);
    for (int64_t list = 0; list < std::ssize(blocks); ++list) {
      const int64_t token = list / kv_heads;
      const int64_t head = list % view.shape[view.rank - 2];
      for (int64_t at = 0; at < view.shape[view.rank - 1]; ++at) {
        blocks[list].insert(get_integer(view, view.rank == 4
                                                  ? Index{index_, token, head, at}
                                                  : Index{first_token_ + token, head, at}));
      }
    }
    return blocks;
  }

  void read_cached(int64_t key, Tensor& k, Tensor& v) const {
    const int64_t page_size = keys_.rows.shape[2];
    int64_t row = key + (batch_.kv_offsets ? entry(batch_.kv_offsets, index_) : 0);
    int64_t page = index_;
    if (batch_.page_table) {
      if (row >= page_size * batch_.page_table.shape[1]) return;
      page = get_integer(batch_.page_table, {index_, row / page_size});
      row %= page_size;
    } else if (call_.keys.rank == 3) {
      page = 0;
      for (int64_t earlier = 0; earlier < index_ && !batch_.kv_offsets; ++earlier) {
        row += num_cached_keys(earlier);
      }
    }
    if (page < 0 || page >= keys_.rows.shape[0] || row < 0 || row >= page_size) return;
    for (int64_t head = 0; head < k.heads; ++head) {
      keys_.read(page, head, row, k.row(key, head));
      values_.read(page, head, row, v.row(key, head));
    }
  }

  [[nodiscard]] double bias(int64_t query, int64_t head, int64_t place) const {
    if (is_draft(place)) {
      int64_t ancestor = query;
      while (ancestor > place - first_new_) ancestor = queries_.parents[ancestor];
      if (ancestor != place - first_new_) return -kInf;
    }
    const auto look_up = [&](const ConstView& view) {
      if (view.rank == 4) return get_broadcast(view, {index_, head, query, place});
      const int64_t token = first_token_ + query;
      return get_broadcast(view, view.rank == 3 ? Index{token, head, place} : Index{token, place});
    };
    if (call_.run.mask && look_up(call_.run.mask) == 0) return -kInf;
    const double term = call_.run.bias ? look_up(call_.run.bias) : 0;
    return call_.run.bias_scales && term != -kInf ? term * get(call_.run.bias_scales, {head})
                                                  : term;
  }

  const Call& call_;
  const Batch& batch_;
  int64_t index_;
  int64_t q_len_;
  int64_t first_token_;
  int64_t first_new_;
  Queries queries_;
  Stored keys_;
  Stored values_;
};

Tensor join_channels(const Tensor& first, const Tensor& last) {
  Tensor whole(first.tokens, first.heads, first.dim + last.dim);
  for (int64_t row = 0; row < first.tokens * first.heads; ++row) {
    std::copy_n(first.row(0, row), first.dim, whole.row(0, row));
    std::copy_n(last.row(0, row), last.dim, whole.row(0, row) + first.dim);
  }
  return whole;
}

}  // namespace

Queries queries_of(const Batch& batch, int64_t request) {
  const int64_t q_len = entry(batch.q_lens, request);
  const int64_t start =
      batch.q_starts ? entry(batch.q_starts, request) : entry(batch.kv_lens, request) - q_len;
  const int64_t first = first_token(batch, request);
  Queries queries;
  for (int64_t token = 0; token < q_len; ++token) {
    const int64_t parent = batch.parents ? entry(batch.parents, first + token) : token - 1;
    queries.parents.push_back(parent);
    queries.branch |= parent != token - 1;
    queries.positions.push_back(parent == -1 ? start : queries.positions.at(parent) + 1);
  }
  return queries;
}

std::vector<std::map<int64_t, IndexScore>> expected_index_scores(const Call& call,
                                                                 const ConstView& weights) {
  const Tensor q(call.q);
  const std::vector<double> numbers = elements(weights);
  std::vector<std::map<int64_t, IndexScore>> rows(q.tokens);
  for (int64_t index = 0; index < call.batch.num_requests(); ++index) {
    if (entry(call.batch.q_lens, index) != 0) Request(call, index).score_keys(q, numbers, rows);
  }
  return rows;
}

Result expected_result(const Call& call) {
  const Tensor q = join_channels(Tensor(call.q), Tensor(call.run.q_rope));
  const OracleOptions options{.window = call.plan.window,
                              .scale = call.run.scale,
                              .softcap = call.run.softcap,
                              .alibi_slopes = elements(call.run.alibi_slopes),
                              .sink_keys = Tensor(call.run.sink_keys),
                              .sink_values = Tensor(call.run.sink_values),
                              .sink_logits = elements(call.run.sink_logits)};
  Result result{Tensor(q.tokens, q.heads, call.values.shape[call.values.rank - 1]),
                std::vector<double>(q.tokens * q.heads, -kInf)};
  for (int64_t index = 0; index < call.batch.num_requests(); ++index) {
    if (entry(call.batch.q_lens, index) == 0) continue;
    const Request request(call, index);
    const Result part = request.attend(q, options);
    std::ranges::copy(part.out.data, result.out.row(request.first_row(), 0));
    std::ranges::copy(part.lse, result.lse.begin() + request.first_row() * q.heads);
  }
  return result;
}

}  // namespace splitfuse::test
