#include "ranks/trial.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "ranks/ranks.hpp"

namespace splitfuse::test {
namespace {

constexpr int kNumSteps = 3;
constexpr int64_t kMaxNewTokens = 80;
constexpr int64_t kPagesEach = 8;
constexpr int64_t kMaxLength = kPagesEach * Trial::kPageSize;
static_assert(kNumSteps * kMaxNewTokens <= kMaxLength);

ConstView heads_of(const ConstView& array, int axis, HeadRange heads) {
  return array ? array.slice(axis, heads.begin, heads.end) : array;
}

Result part_of(const Result& whole, std::span<const int64_t> tokens, HeadRange heads) {
  Result part{Tensor(std::ssize(tokens), heads.size(), whole.out.dim), {}};
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      const int64_t token = tokens[row];
      part.lse.push_back(token < 0 ? -kInf : whole.lse[token * whole.out.heads + head]);
      if (token < 0) continue;
      std::copy_n(whole.out.row(token, head), whole.out.dim, part.out.row(row, head - heads.begin));
    }
  }
  return part;
}

}  // namespace

Trial::Trial(const Grid& grid, uint64_t seed) : grid_(grid) {
  Random random(seed, {grid.pcp, grid.dcp, grid.tp, grid.interleave});
  draw_model(random);

  // The oracle reads the keys as a single rank's cache stores them.
  const HeadRange all_kv_heads{0, num_kv_heads_};
  Store single = make_store(num_requests_ * kPagesEach, all_kv_heads);
  const int64_t num_slots = num_requests_ * kMaxLength;
  const Array keys(DType::kFloat32, {num_slots, num_kv_heads_, head_dim_});
  const Array values(DType::kFloat32, {num_slots, num_kv_heads_, value_dim_});
  std::vector<int64_t> offsets;
  for (int64_t request = 0; request < num_requests_; ++request)
    offsets.push_back(request * kMaxLength);

  std::vector<int64_t> lengths(num_requests_);
  for (int index = 0; index < kNumSteps; ++index) {
    Step step = draw_step(random, lengths);
    std::vector<int64_t> slots;
    for (int64_t request = 0; request < num_requests_; ++request) {
      for (int64_t back = get_integer(step.q_lens, {request}); back > 0; --back) {
        slots.push_back(back > lengths[request] ? -1 : offsets[request] + lengths[request] - back);
      }
    }
    single.cache.write(step.k, step.v, slots);
    single.cache.read(consecutive({num_slots}), keys, values);
    const Array out(DType::kFloat32, {step.q.shape[0], num_q_heads_, value_dim_});
    Call call{.keys = keys,
              .values = values,
              .wrap = {.layout = Layout::kNHD},
              .q = step.q,
              .batch = {.q_lens = step.q_lens,
                        .kv_lens = step.kv_lens,
                        .kv_offsets = offsets,
                        .parents = step.parents},
              .out = out,
              .plan = plan_options_,
              .run = run_options(step, {0, num_q_heads_}, all_kv_heads)};
    call.plan.causal = ConstView(step.causal);
    step.expected = expected_result(call);
    steps_.push_back(std::move(step));
  }
}

void Trial::draw_model(Random& random) {
  const int64_t tp = grid_.num_ranks() / grid_.pcp;
  const int64_t cache_heads = random.pick<int64_t>({1, 1, 2, grid_.dcp});
  num_requests_ = random.between(1, 4);
  num_kv_heads_ = cache_heads == 1 && random.one_in(2) ? 1 : cache_heads * tp / grid_.dcp;
  num_q_heads_ = std::max(tp, num_kv_heads_) * random.between(1, 3);
  head_dim_ = random.pick<int64_t>({24, 40});
  value_dim_ = random.pick<int64_t>({head_dim_, 16});
  values_in_keys_ = random.one_in(6);
  key_rope_dim_ = value_dim_ < head_dim_ && random.one_in(3) ? 8 : 0;
  q_rope_dim_ = random.one_in(5) ? 6 : 0;
  num_spare_rows_ = random.pick<int64_t>({0, 0, 3});
  q_type_ = random.pick({DType::kFloat32, DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  cache_type_ = random.pick({q_type_, q_type_, DType::kBFloat16, DType::kInt8});
  if (cache_type_ == DType::kInt8 && random.one_in(2)) {
    static_scale_ = Array(DType::kFloat32, {num_kv_heads_, 1});
    static_offset_ = Array(DType::kFloat32, {num_kv_heads_, 1});
    fill_normal(static_scale_, random, 0.05, 0.005);
    fill_normal(static_offset_, random, 0, 4);
  }

  mixes_causality_ = random.one_in(4);
  if (random.one_in(3)) {
    const int64_t left = random.between(0, 50);
    plan_options_.window =
        mixes_causality_ ? Window(left, random.between(-left / 2, 20)) : left + 1;
  }
  plan_options_.share_prefixes = random.one_in(4);
  options_ = {.decode_threshold = random.pick<int64_t>({0, 1, 4, 16}),
              .context_route = random.pick(
                  {ContextRoute::kCheapest, ContextRoute::kMoveQueries, ContextRoute::kMoveKeys})};
  if (random.one_in(3)) numbers_.scale = 0.1F;
  if (random.one_in(3)) numbers_.softcap = 2.0F;
  if (random.one_in(3)) {
    slopes_ = Array(DType::kFloat32, {num_q_heads_});
    fill_normal(slopes_, random, 0.1, 0.02);
  }
  if (random.one_in(3)) sink_logits_ = normal_array(DType::kFloat32, {num_q_heads_}, random);
  const bool has_sinks = random.one_in(3);
  if (random.one_in(2)) {
    formats_ = Formats::draw(random, values_in_keys_);
    cache_type_ = formats_->promise();
    key_rope_dim_ *= 4;
    value_dim_ = value_dim_ == head_dim_ ? 64 : 32;
    head_dim_ = 64;
  }
  if (has_sinks) {
    sink_keys_ = normal_array(q_type_, {3, num_kv_heads_, head_dim_}, random);
    sink_values_ = Array(q_type_, {3, num_kv_heads_, value_dim_});
    fill_normal(sink_values_, random, 1);
  }
}

Trial::Step Trial::draw_step(Random& random, std::vector<int64_t>& lengths) const {
  std::vector<int64_t> q_lens;
  std::vector<int64_t> causal;
  std::vector<int64_t> parents;
  for (int64_t& length : lengths) {
    const int64_t q_len = random.between(0, random.pick<int64_t>({1, 3, 9, 30, kMaxNewTokens}));
    const bool is_padding = length == 0 && random.one_in(12);  // Rows, but no keys.
    q_lens.push_back(q_len);
    causal.push_back(mixes_causality_ && random.one_in(2) ? 0 : 1);
    length += is_padding ? 0 : q_len;
    const bool is_tree = causal.back() == 1 && !is_padding && random.one_in(6);
    for (int64_t token = 0; token < q_len; ++token) {
      parents.push_back(is_tree ? random.between(-1, token - 1) : token - 1);
    }
  }
  const int64_t num_tokens = std::ssize(parents);
  Step step;
  step.q_lens = indices(q_lens);
  step.kv_lens = indices(lengths);
  step.causal = indices(causal);
  step.parents = indices(parents);
  step.q = normal_array(q_type_, {num_tokens, num_q_heads_, head_dim_}, random);
  // Values have a mean, so that no row's channels cancel.
  step.k = Array(q_type_, {num_tokens, num_kv_heads_, head_dim_});
  fill_normal(step.k, random, values_in_keys_ ? 1 : 0);
  if (!values_in_keys_) {
    step.v = Array(q_type_, {num_tokens, num_kv_heads_, value_dim_});
    fill_normal(step.v, random, 1);
  }
  if (random.one_in(5)) step.mask = draw_scores(random, DType::kBool, step);
  if (random.one_in(5)) step.bias = draw_scores(random, q_type_, step);
  return step;
}

Array Trial::draw_scores(Random& random, DType dtype, const Step& step) const {
  const auto or_one = [&](int64_t size) { return random.one_in(3) ? 1 : size; };
  const int64_t num_tokens = step.q.shape[0];
  const auto num_keys = static_cast<int64_t>(std::ranges::max(elements(step.kv_lens)));
  const auto num_queries = static_cast<int64_t>(std::ranges::max(elements(step.q_lens)));
  const Shape shape = random.pick<Shape>(
      {{or_one(num_tokens), num_keys},
       {or_one(num_tokens), or_one(num_q_heads_), num_keys + 2},
       {or_one(num_requests_), or_one(num_q_heads_), or_one(num_queries), num_keys}});
  Array scores = scattered_array(dtype, shape, random, false);
  std::vector<double> numbers(1009);
  for (double& number : numbers)
    number = dtype == DType::kBool ? !random.one_in(3) : random.normal();
  fill(scores, numbers);
  return scores;
}

/// Tokens-first pages that start out as NaN.
Trial::Store Trial::make_store(int64_t num_pages, HeadRange heads) const {
  std::vector<Array> arrays;
  if (formats_) {
    const KVCache cache = wrap_formatted(
        *formats_,
        {num_pages, kPageSize, heads, head_dim_, value_dim_, key_rope_dim_, values_in_keys_},
        [&](DType dtype, const Shape& shape, bool /*rows*/) -> View {
          return arrays.emplace_back(dtype, shape);
        });
    return {arrays, cache};
  }
  const auto pages = [&](int64_t dim) -> View {
    return arrays.emplace_back(cache_type_, Shape{num_pages, kPageSize, heads.size(), dim});
  };
  const auto quantization = [&]() -> Quantization {
    if (cache_type_ != DType::kInt8) return {};
    if (static_scale_)
      return {heads_of(static_scale_, 0, heads), heads_of(static_offset_, 0, heads)};
    return {arrays.emplace_back(DType::kFloat32, Shape{num_pages, heads.size(), kPageSize})};
  };
  const View keys = pages(head_dim_ - key_rope_dim_);
  const View values = values_in_keys_ ? keys.slice(3, 0, value_dim_) : pages(value_dim_);
  const WrapOptions options{
      .layout = Layout::kNHD,
      .key_rope = key_rope_dim_ > 0 ? pages(key_rope_dim_) : View(),
      .key_quantization = quantization(),
      .value_quantization = values_in_keys_ ? Quantization() : quantization()};
  return {arrays, KVCache::wrap(keys, values, options)};
}

RunOptions Trial::run_options(const Step& step, HeadRange q_heads, HeadRange kv_heads) const {
  const auto scores = [&](const ConstView& array) {
    return array.rank > 2 && array.shape[1] > 1 ? heads_of(array, 1, q_heads) : array;
  };
  RunOptions options = numbers_;
  options.alibi_slopes = heads_of(slopes_, 0, q_heads);
  options.sink_logits = heads_of(sink_logits_, 0, q_heads);
  options.sink_keys = heads_of(sink_keys_, 1, kv_heads);
  options.sink_values = heads_of(sink_values_, 1, kv_heads);
  options.mask = scores(step.mask);
  options.bias = scores(step.bias);
  return options;
}

/// Entries behind the window or past the end hold garbage.
Array Trial::page_table(const Step& step, const Shard& shard,
                        const std::vector<int64_t>& pages) const {
  const Window& window = plan_options_.window;
  const int64_t left = window.size() ? *window.size() - 1 : window.left().value_or(kMaxLength);
  Array table = indices(pages, {num_requests_, kPagesEach});
  for (int64_t request = 0; request < num_requests_; ++request) {
    const int64_t kv_len = get_integer(step.kv_lens, {request});
    const int64_t oldest =
        std::max<int64_t>(0, kv_len - get_integer(step.q_lens, {request}) - left);
    for (int64_t column = 0; column < kPagesEach; ++column) {
      const bool is_needed = (column + 1) * kPageSize > shard.local_length(oldest) &&
                             column * kPageSize < shard.local_length(kv_len);
      if (!is_needed) set_integer(table, {request, column}, INT32_MAX);
    }
  }
  return table;
}

std::string Trial::run(Communicator& communicator) const {
  const int rank = communicator.rank();
  const HeadRange q_heads = grid_.q_heads(rank, num_q_heads_);
  const HeadRange kv_heads = grid_.kv_heads(rank, num_kv_heads_);
  std::vector<int64_t> pages(num_requests_ * kPagesEach);
  std::iota(pages.begin(), pages.end(), 0);
  Random(rank).shuffle(pages);
  Store store = make_store(std::ssize(pages), kv_heads);

  std::optional<ParallelPlan> plan;
  std::string fault;
  for (const Step& step : steps_) {
    const Array table = page_table(step, grid_.shard(rank), pages);
    const Batch batch{.q_lens = step.q_lens,
                      .kv_lens = step.kv_lens,
                      .page_table = table,
                      .parents = step.parents};
    PlanOptions plan_options = plan_options_;
    plan_options.causal = ConstView(step.causal);
    if (plan) {
      plan->update(batch, plan_options.causal);
    } else {
      plan.emplace(communicator, grid_, batch, store.cache, q_heads.size(), plan_options, options_);
    }

    std::vector<int64_t> tokens(plan->row_tokens().begin(), plan->row_tokens().end());
    tokens.insert(tokens.end(), num_spare_rows_, -1);
    const Array q = rows_of(heads_of(step.q, 1, q_heads), tokens);
    const Array k = rows_of(heads_of(step.k, 1, kv_heads), tokens);
    const Array v = step.v ? rows_of(heads_of(step.v, 1, kv_heads), tokens) : Array();
    const Array out(q_type_, {std::ssize(tokens), q_heads.size(), value_dim_});
    const Array lse(DType::kFloat32, {std::ssize(tokens), q_heads.size()});
    RunOptions options = run_options(step, grid_.group_q_heads(rank, num_q_heads_), kv_heads);
    options.lse = lse;
    if (q_rope_dim_ > 0) options.q_rope = q.slice(2, head_dim_ - q_rope_dim_, head_dim_);
    plan->run(q.slice(2, 0, head_dim_ - q_rope_dim_), k, v, store.cache, out, options);

    const std::string wrong = mismatch(out, lse, part_of(step.expected, tokens, q_heads),
                                       epsilon({q_type_, cache_type_}));
    if (fault.empty() && !wrong.empty()) {
      fault = "step " + std::to_string(&step - steps_.data()) + ": " + wrong;
    }
  }
  return fault;
}

}  // namespace splitfuse::test
