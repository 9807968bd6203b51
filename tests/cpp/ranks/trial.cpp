#include "ranks/trial.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <stdexcept>

#include "ranks/ranks.hpp"

namespace splitfuse::test {
namespace {

constexpr int kNumSteps = 3;
constexpr int64_t kMaxNewTokens = 80;
constexpr int64_t kMaxLength = 256;
constexpr int64_t kMaxOffset = 2 * Trial::kPageSize;
constexpr int64_t kSlotsEach = kMaxLength + kMaxOffset;
constexpr int64_t kPagesEach = kSlotsEach / Trial::kPageSize;
static_assert(kNumSteps * kMaxNewTokens <= kMaxLength);

int64_t largest(const ConstView& numbers) {
  return static_cast<int64_t>(std::ranges::max(elements(numbers)));
}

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
  draw_features(random);

  // The oracle reads the keys as a single rank's cache stores them.
  const HeadRange all_kv_heads{0, num_kv_heads_};
  Store single = make_store(Paging::kTable, all_kv_heads);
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
    for (const auto& [request, position] : step.keys) {
      slots.push_back(position < 0 ? -1 : offsets[request] + position);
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
                        .q_starts = step.q_starts,
                        .kv_offsets = offsets,
                        .parents = step.parents},
              .out = out,
              .plan = plan_options_,
              .run = run_options(step, {0, num_q_heads_}, all_kv_heads)};
    call.plan.causal = ConstView(step.causal);
    call.run.selected = step.selected;
    if (plan_options_.separate_new_kv) {
      call.run.new_keys = step.k;
      call.run.new_values = step.v ? ConstView(step.v) : step.k.slice(2, 0, value_dim_);
    }
    step.expected = expected_result(call);
    if (std::ranges::any_of(step.expected.out.data, [](double x) { return std::isnan(x); }))
      throw std::logic_error("a row sees NaN, so the trial would accept any NaN");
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
    formats_->sketch = random.one_in(3);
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

void Trial::draw_features(Random& random) {
  has_capacity_ = random.one_in(2);
  plan_options_.separate_new_kv = random.one_in(4);
  paging_ = random.pick({Paging::kTable, Paging::kTable, Paging::kOwnPage, Paging::kPacked});
  has_offsets_ = paging_ == Paging::kPacked || random.one_in(2);
  poison_ = random.pick({Poison::kNone, Poison::kNone, Poison::kMasked, Poison::kUnselected});
  selected_block_ = random.pick<int64_t>({1, 1, 3, 16});
}

bool Trial::is_poisoned(int64_t position) const {
  return poison_ != Poison::kNone && position / selected_block_ % 5 == 1;
}

Trial::Step Trial::draw_step(Random& random, std::vector<int64_t>& lengths) const {
  const bool is_separate = plan_options_.separate_new_kv;
  const bool has_starts = random.one_in(3);
  std::vector<int64_t> q_lens;
  std::vector<int64_t> q_starts;
  std::vector<int64_t> causal;
  std::vector<int64_t> parents;
  Step step;
  for (int64_t request = 0; request < num_requests_; ++request) {
    int64_t& length = lengths[request];
    const int64_t q_len = random.between(0, random.pick<int64_t>({1, 3, 9, 30, kMaxNewTokens}));
    const bool is_elsewhere = has_starts && !random.one_in(3);
    // Padding has rows but no keys. Tokens elsewhere replace the keys at their positions.
    const bool grows = is_separate || !(is_elsewhere || (length == 0 && random.one_in(12)));
    length += grows ? q_len : 0;
    q_lens.push_back(q_len);
    q_starts.push_back(is_elsewhere ? random.between(-2, length + 2) : length - q_len);
    causal.push_back(mixes_causality_ && random.one_in(2) ? 0 : 1);
    const bool is_tree = causal.back() == 1 && grows && !is_elsewhere && random.one_in(6);
    for (int64_t token = 0; token < q_len; ++token) {
      parents.push_back(is_tree ? random.between(-1, token - 1) : token - 1);
      const int64_t position = (is_separate ? length - q_len : q_starts.back()) + token;
      step.keys.emplace_back(request, 0 <= position && position < length ? position : -1);
    }
  }
  step.q_lens = indices(q_lens);
  step.kv_lens = indices(lengths);
  if (has_starts) step.q_starts = indices(q_starts);
  step.causal = indices(causal);
  step.parents = indices(parents);
  step.runs_again = !is_separate && random.one_in(3);
  draw_numbers(random, step);
  return step;
}

void Trial::draw_numbers(Random& random, Step& step) const {
  const int64_t num_tokens = std::ssize(step.keys);
  step.q = normal_array(q_type_, {num_tokens, num_q_heads_, head_dim_}, random);
  // Values have a mean, so that no row's channels cancel.
  const DType type = random.one_in(5) ? DType::kBFloat16 : q_type_;
  step.k = Array(type, {num_tokens, num_kv_heads_, head_dim_});
  fill_normal(step.k, random, values_in_keys_ ? 1 : 0);
  if (!values_in_keys_) {
    step.v = Array(q_type_, {num_tokens, num_kv_heads_, value_dim_});
    fill_normal(step.v, random, 1);
  }
  if (poison_ == Poison::kMasked || random.one_in(5))
    step.mask = draw_scores(random, DType::kBool, step);
  if (random.one_in(5)) step.bias = draw_scores(random, q_type_, step);
  if (poison_ == Poison::kUnselected || random.one_in(5))
    step.selected = draw_selected(random, step);

  for (int64_t token = 0; token < num_tokens; ++token) {
    if (!is_poisoned(step.keys[token].second)) continue;
    fill(step.k.slice(0, token, token + 1), {kNaN});
    if (step.v) fill(step.v.slice(0, token, token + 1), {kNaN});
  }
  for (int64_t key = 0; poison_ == Poison::kMasked && key < largest(step.kv_lens); ++key) {
    if (is_poisoned(key)) fill(step.mask.slice(step.mask.rank - 1, key, key + 1), {0});
  }
}

/// In any order, with repeats, gaps, and entries past the request's end.
Array Trial::draw_selected(Random& random, const Step& step) const {
  const Shape shape{step.q.shape[0], random.pick<int64_t>({1, num_kv_heads_}),
                    random.pick<int64_t>({0, 1, 7, 7, 40, 40})};
  std::vector<double> entries;
  for (const auto& [request, position] : step.keys) {
    const int64_t last = (get_integer(step.kv_lens, {request}) + 8) / selected_block_;
    for (int64_t index = 0; index < shape[1] * shape[2]; ++index) {
      const int64_t entry = random.between(-1, last);
      const bool is_left_out =
          poison_ == Poison::kUnselected && is_poisoned(entry * selected_block_);
      entries.push_back(is_left_out ? -1 : static_cast<double>(entry));
    }
  }
  return array_of(random.pick({DType::kInt32, DType::kInt64}), shape, entries);
}

Array Trial::draw_scores(Random& random, DType dtype, const Step& step) const {
  const auto or_one = [&](int64_t size) { return random.one_in(3) ? 1 : size; };
  const int64_t num_tokens = step.q.shape[0];
  const int64_t num_keys = largest(step.kv_lens);
  const int64_t num_queries = largest(step.q_lens);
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
Trial::Store Trial::make_store(Paging paging, HeadRange heads) const {
  const int64_t num_slots = num_requests_ * kSlotsEach;
  const int64_t page_size = paging == Paging::kTable     ? kPageSize
                            : paging == Paging::kOwnPage ? kSlotsEach
                                                         : num_slots;
  const int64_t num_pages = num_slots / page_size;
  std::vector<Array> arrays;
  const auto make = [&](DType dtype, Shape shape, bool /*rows*/) -> View {
    if (paging == Paging::kPacked && shape.size() == 4) shape.erase(shape.begin());
    return arrays.emplace_back(dtype, shape);
  };
  if (formats_) {
    const KVCache cache = wrap_formatted(
        *formats_,
        {num_pages, page_size, heads, head_dim_, value_dim_, key_rope_dim_, values_in_keys_}, make);
    return {arrays, cache};
  }
  const auto pages = [&](int64_t dim) {
    return make(cache_type_, {num_pages, page_size, heads.size(), dim}, true);
  };
  const auto quantization = [&]() -> Quantization {
    if (cache_type_ != DType::kInt8) return {};
    if (static_scale_)
      return {heads_of(static_scale_, 0, heads), heads_of(static_offset_, 0, heads)};
    return {arrays.emplace_back(DType::kFloat32, Shape{num_pages, heads.size(), page_size})};
  };
  const View keys = pages(head_dim_ - key_rope_dim_);
  const View values =
      values_in_keys_ ? keys.slice(keys.rank - 1, 0, value_dim_) : pages(value_dim_);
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
  if (step.selected) options.selected_block = selected_block_;
  return options;
}

Trial::Places Trial::draw_places(int rank) const {
  Random random(rank);
  Places places{std::vector<int64_t>(num_requests_ * kPagesEach), {}};
  std::iota(places.pages.begin(), places.pages.end(), 0);
  if (paging_ == Paging::kTable) random.shuffle(places.pages);
  for (int64_t request = 0; request < num_requests_; ++request) {
    const int64_t first = paging_ == Paging::kPacked ? request * kSlotsEach : 0;
    places.offsets.push_back(has_offsets_ ? first + random.between(0, kMaxOffset) : 0);
  }
  return places;
}

/// Entries behind the window or past the end hold garbage.
Array Trial::page_table(const Step& step, const Shard& shard, const Places& places) const {
  if (paging_ != Paging::kTable) return {};
  const Window& window = plan_options_.window;
  const int64_t left = window.size() ? *window.size() - 1 : window.left().value_or(kMaxLength);
  Array table = indices(places.pages, {num_requests_, kPagesEach});
  for (int64_t request = 0; request < num_requests_; ++request) {
    const int64_t kv_len = get_integer(step.kv_lens, {request});
    const int64_t q_start = step.q_starts ? get_integer(step.q_starts, {request})
                                          : kv_len - get_integer(step.q_lens, {request});
    const int64_t oldest = std::max<int64_t>(0, q_start - left);
    for (int64_t column = 0; column < kPagesEach; ++column) {
      const int64_t first = column * kPageSize - places.offsets[request];
      const bool is_needed =
          first + kPageSize > shard.local_length(oldest) && first < shard.local_length(kv_len);
      if (!is_needed) set_integer(table, {request, column}, INT32_MAX);
    }
  }
  return table;
}

PlanOptions Trial::with_capacity(PlanOptions options) const {
  int64_t max_tokens = 0;
  for (const Step& step : steps_) max_tokens = std::max(max_tokens, step.q.shape[0]);
  options.max_requests = num_requests_;
  options.max_tokens = max_tokens;
  options.max_kv_len = largest(steps_.back().kv_lens);
  return options;
}

/// Stores the rank's share of the step's keys without the other ranks.
void Trial::write_shard(const Step& step, int rank, const Places& places, KVCache& cache) const {
  const Shard shard = grid_.shard(rank);
  std::vector<int64_t> slots(step.keys.size(), -1);
  for (size_t token = 0; token < slots.size(); ++token) {
    const auto [request, position] = step.keys[token];
    if (position < 0 || shard.owner(position) != shard.index) continue;
    const int64_t first = paging_ == Paging::kPacked ? 0 : request * kSlotsEach;
    const int64_t place = first + places.offsets[request] + shard.local_length(position);
    slots[token] = places.pages[place / kPageSize] * kPageSize + place % kPageSize;
  }
  const HeadRange heads = grid_.kv_heads(rank, num_kv_heads_);
  cache.write(heads_of(step.k, 1, heads), heads_of(step.v, 1, heads), slots);
}

std::string Trial::attend(const Step& step, int rank, ParallelPlan& plan, KVCache& cache,
                          const Watch& watch) const {
  const HeadRange q_heads = grid_.q_heads(rank, num_q_heads_);
  const HeadRange kv_heads = grid_.kv_heads(rank, num_kv_heads_);
  std::vector<int64_t> tokens(plan.row_tokens().begin(), plan.row_tokens().end());
  tokens.insert(tokens.end(), num_spare_rows_, -1);
  const Array q = rows_of(heads_of(step.q, 1, q_heads), tokens);
  const Array k = rows_of(heads_of(step.k, 1, kv_heads), tokens);
  const Array v = step.v ? rows_of(heads_of(step.v, 1, kv_heads), tokens) : Array();
  const Array out(q_type_, {std::ssize(tokens), q_heads.size(), value_dim_});
  const Array lse(DType::kFloat32, {std::ssize(tokens), q_heads.size()});
  RunOptions options = run_options(step, grid_.group_q_heads(rank, num_q_heads_), kv_heads);
  options.lse = lse;
  if (q_rope_dim_ > 0) options.q_rope = q.slice(2, head_dim_ - q_rope_dim_, head_dim_);
  if (plan_options_.separate_new_kv) {
    options.new_keys = k;
    options.new_values = v ? ConstView(v) : k.slice(2, 0, value_dim_);
  }
  Array selected;
  if (step.selected) {
    const bool is_per_head = step.selected.shape[1] > 1;
    selected = rows_of(is_per_head ? heads_of(step.selected, 1, kv_heads) : step.selected, tokens);
    for (int64_t row = 0; row < std::ssize(tokens); ++row) {
      if (tokens[row] < 0) fill(selected.slice(0, row, row + 1), {-7});  // Pads are not checked.
    }
    options.selected = selected;
  }

  const Result expected = part_of(step.expected, tokens, q_heads);
  const auto fault_of = [&](const ConstView& keys, const ConstView& values) {
    const auto call = [&] {
      plan.run(q.slice(2, 0, head_dim_ - q_rope_dim_), keys, values, cache, out, options);
    };
    // These take memory when they are first seen.
    if (watch && (step.mask || step.bias || step.selected)) call();
    out.reset();
    lse.reset();
    watch ? watch(call) : call();
    return mismatch(out, lse, expected, epsilon({q_type_, cache_type_}));
  };
  if (plan_options_.separate_new_kv) return fault_of({}, {});
  const std::string fault = fault_of(k, v);
  const std::string again = step.runs_again ? fault_of({}, {}) : "";
  return fault + (again.empty() ? "" : " without k and v: " + again);
}

std::string Trial::run(Communicator& communicator, const Watch& watch) const {
  const int rank = communicator.rank();
  const Places places = draw_places(rank);
  Store store = make_store(paging_, grid_.kv_heads(rank, num_kv_heads_));
  Store written_alone = make_store(paging_, grid_.kv_heads(rank, num_kv_heads_));

  std::optional<ParallelPlan> plan;
  std::string fault;
  for (const Step& step : steps_) {
    const Array table = page_table(step, grid_.shard(rank), places);
    const Batch batch{.q_lens = step.q_lens,
                      .kv_lens = step.kv_lens,
                      .page_table = table,
                      .q_starts = step.q_starts,
                      .kv_offsets = has_offsets_ ? ConstView(places.offsets) : ConstView(),
                      .parents = step.parents};
    PlanOptions options = has_capacity_ || watch ? with_capacity(plan_options_) : plan_options_;
    options.causal = ConstView(step.causal);
    const auto update = [&] { plan->update(batch, options.causal); };
    if (plan) {
      watch ? watch(update) : update();
    } else {
      plan.emplace(communicator, grid_, batch, store.cache,
                   grid_.q_heads(rank, num_q_heads_).size(), options, options_);
    }

    std::string wrong = attend(step, rank, *plan, store.cache, watch);
    if (!plan_options_.separate_new_kv) write_shard(step, rank, places, written_alone.cache);
    if (!std::ranges::equal(store.arrays, written_alone.arrays, {}, &Array::snapshot,
                            &Array::snapshot))
      wrong += " the cache has other bytes than a plain write gives";
    if (plan_options_.separate_new_kv) {
      for (Store* each : {&store, &written_alone}) write_shard(step, rank, places, each->cache);
    }
    if (fault.empty() && !wrong.empty()) {
      fault = "step " + std::to_string(&step - steps_.data()) + ": " + wrong;
    }
  }
  return fault;
}

}  // namespace splitfuse::test
