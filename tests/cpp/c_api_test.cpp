// The C API gives what the C++ API gives, and reports bad input instead of throwing.

#include <gtest/gtest.h>

#include <array>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "splitfuse.h"
#include "support/allocations.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

#define EXPECT_OK(call) EXPECT_EQ(call, SPLITFUSE_OK) << splitfuse_last_error()

using Numbers = std::vector<int64_t>;

testing::AssertionResult fails(splitfuse_status status, std::string_view words,
                               splitfuse_status expected = SPLITFUSE_ERROR) {
  const std::string_view message = splitfuse_last_error();
  return testing::AssertionResult(status == expected && message.find(words) != message.npos)
         << "status " << status << ": " << message;
}

template <class Struct>
Struct defaults() {
  Struct fields{};
  fields.struct_size = sizeof(Struct);
  return fields;
}

/// The last argument of `function`.
template <class Result, class Function, class... Arguments>
Result result_of(Function function, Arguments... arguments) {
  Result result{};
  EXPECT_OK(function(arguments..., &result));
  return result;
}

template <class Handle, class Create, class... Arguments>
auto owned(void (*destroy)(Handle*), Create create, Arguments... arguments) {
  return std::unique_ptr<Handle, void (*)(Handle*)>(result_of<Handle*>(create, arguments...),
                                                    destroy);
}

/// An array with a view for each API.
template <class T>
struct Both {
  Both(std::initializer_list<int64_t> shape, std::vector<T> given)
      : values(std::move(given)),
        cpp(values.data(), shape),
        c(splitfuse_dense_view(values.data(), static_cast<int>(kDTypeOf<T>), cpp.rank,
                               shape.begin())) {}
  Both(const Both&) = delete;

  std::vector<T> values;
  View cpp;
  splitfuse_view c;
};

Both<int64_t> list(const Numbers& numbers) { return {{std::ssize(numbers)}, numbers}; }

Both<float> floats(std::initializer_list<int64_t> shape, int seed = 0) {
  std::vector<float> values(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  std::minstd_rand random(seed);
  for (float& value : values) value = seed != 0 ? static_cast<float>(random() % 200) / 100 - 1 : 0;
  return {shape, values};
}

Numbers numbers_in(const splitfuse_view& view) {
  const auto* first = static_cast<const int64_t*>(view.data);
  return {first, first + view.shape[0] * (view.rank == 2 ? view.shape[1] : 1)};
}

/// Two requests of 3 and 2 tokens, on a cache that both APIs have wrapped.
class CApi : public testing::Test {
 protected:
  CApi() {
    batch_.q_lens = q_lens_.c;
    batch_.kv_lens = kv_lens_.c;
    batch_.page_table = table_.c;
  }

  auto new_plan(const splitfuse_plan_options* options = nullptr) {
    const auto geometry =
        result_of<splitfuse_cache_geometry>(splitfuse_kv_cache_geometry, cache_.get());
    return owned(splitfuse_plan_destroy, splitfuse_plan_create, &batch_, &geometry, 4, options);
  }

  splitfuse_status attend(const splitfuse_plan_options* plan = nullptr,
                          const splitfuse_run_options* run = nullptr) {
    return splitfuse_attention(&q_.c, cache_.get(), &batch_, &out_.c, plan, run);
  }

  std::vector<float> expected(const PlanOptions& plan = {}, const RunOptions& run = {}) {
    const auto out = floats({5, 4, 32});
    attention(q_.cpp, KVCache::wrap(keys_.cpp, values_.cpp), cpp_batch_, out.cpp, plan, run);
    return out.values;
  }

  Both<float> keys_ = floats({6, 2, 4, 32}, 1), values_ = floats({6, 2, 4, 32}, 2);
  Both<float> q_ = floats({5, 4, 32}, 3), out_ = floats({5, 4, 32});
  Both<int64_t> q_lens_ = list({3, 2}), kv_lens_ = list({9, 6}), table_{{2, 3}, {5, 0, 2, 5, 3, 1}};
  splitfuse_batch batch_ = defaults<splitfuse_batch>();
  Batch cpp_batch_{.q_lens = q_lens_.cpp, .kv_lens = kv_lens_.cpp, .page_table = table_.cpp};
  std::unique_ptr<splitfuse_kv_cache, void (*)(splitfuse_kv_cache*)> cache_ =
      owned(splitfuse_kv_cache_destroy, splitfuse_kv_cache_wrap, &keys_.c, &values_.c, nullptr);
};

TEST_F(CApi, PassesOnEveryRunOption) {
  const auto slopes = floats({4}, 4), sink_keys = floats({2, 2, 32}, 5),
             sink_values = floats({2, 2, 32}, 6);
  const auto logits = floats({4}, 7), bias = floats({5, 9}, 8), scales = floats({4}, 9);
  const auto new_keys = floats({5, 2, 32}, 10), new_values = floats({5, 2, 32}, 11);
  const auto lse = floats({5, 4}), cpp_lse = floats({5, 4});
  const Both<int64_t> selected{{5, 1, 2}, {1, 3, 3, -1, 4, 2, 0, 2, 2, 1}};
  const bool visible[] = {true, false, true, true, false, true, true, true, true};
  const int64_t mask_shape[] = {1, 9};
  auto plan = defaults<splitfuse_plan_options>();
  plan.window_size = SPLITFUSE_SOME(5);
  const splitfuse_run_options run{
      .struct_size = sizeof(run),
      .scale = SPLITFUSE_SOME(0.3F),
      .softcap = SPLITFUSE_SOME(2.0F),
      .alibi_slopes = slopes.c,
      .sink_keys = sink_keys.c,
      .sink_values = sink_values.c,
      .sink_logits = logits.c,
      .mask = splitfuse_dense_view(visible, SPLITFUSE_BOOL, 2, mask_shape),
      .bias = bias.c,
      .q_rope = {},
      .new_keys = new_keys.c,
      .new_values = new_values.c,
      .lse = lse.c,
      .bias_scales = scales.c,
      .selected = selected.c,
      .selected_block = SPLITFUSE_SOME(2),
      .skip_mass = {},
      .products = {}};
  EXPECT_OK(attend(&plan, &run));
  EXPECT_EQ(out_.values, expected({.window = 5}, {.scale = 0.3F,
                                                  .softcap = 2.0F,
                                                  .alibi_slopes = slopes.cpp,
                                                  .sink_keys = sink_keys.cpp,
                                                  .sink_values = sink_values.cpp,
                                                  .sink_logits = logits.cpp,
                                                  .mask = {visible, {1, 9}},
                                                  .bias = bias.cpp,
                                                  .new_keys = new_keys.cpp,
                                                  .new_values = new_values.cpp,
                                                  .lse = cpp_lse.cpp,
                                                  .bias_scales = scales.cpp,
                                                  .selected = selected.cpp,
                                                  .selected_block = 2}));
  EXPECT_EQ(lse.values, cpp_lse.values);
}

TEST_F(CApi, SelectsKeys) {
  const auto keys = floats({6, 1, 4, 32}, 4), weights = floats({5, 4}, 5);
  const auto scores = floats({5, 1, 3}), cpp_scores = floats({5, 1, 3});
  const Both<int64_t> best{{5, 1, 3}, Numbers(15)}, cpp_best{{5, 1, 3}, Numbers(15)};
  const auto cache =
      owned(splitfuse_kv_cache_destroy, splitfuse_kv_cache_wrap, &keys.c, &keys.c, nullptr);
  auto options = defaults<splitfuse_select_options>();
  options.non_causal = true;
  options.window_left = SPLITFUSE_SOME(2);
  options.scores = scores.c;
  EXPECT_OK(splitfuse_select_keys(&q_.c, cache.get(), &batch_, &weights.c, &best.c, &options));
  select_keys(q_.cpp, KVCache::wrap(keys.cpp, keys.cpp), cpp_batch_, weights.cpp, cpp_best.cpp,
              {false, {2, std::nullopt}, cpp_scores.cpp});
  EXPECT_EQ(best.values, cpp_best.values);
  EXPECT_EQ(scores.values, cpp_scores.values);
  EXPECT_TRUE(
      fails(splitfuse_select_keys(&q_.c, cache_.get(), &batch_, &weights.c, &best.c, nullptr),
            "num_kv_heads"));
}

TEST_F(CApi, PassesOnPositionsAndWindows) {
  const auto starts = list({2, 1}), offsets = list({1, 3});
  batch_.q_starts = starts.c;
  batch_.kv_offsets = offsets.c;
  batch_.shard = {1, 2, 2};
  cpp_batch_.q_starts = starts.cpp;
  cpp_batch_.kv_offsets = offsets.cpp;
  cpp_batch_.shard = {1, 2, 2};
  auto options = defaults<splitfuse_plan_options>();
  options.non_causal = true;
  options.window_left = SPLITFUSE_SOME(0);
  options.window_right = SPLITFUSE_SOME(3);
  EXPECT_OK(attend(&options));
  EXPECT_EQ(out_.values, expected({.causal = false, .window = {0, 3}}));
}

TEST_F(CApi, UpdatesAndRunsWithoutAllocating) {
  const ScopedThreads threads(1);
  auto options = defaults<splitfuse_plan_options>();
  options.max_requests = SPLITFUSE_SOME(2);
  options.max_tokens = SPLITFUSE_SOME(5);
  options.max_kv_len = SPLITFUSE_SOME(9);
  const auto plan = new_plan(&options);
  const auto flags = list({0, 1});
  const splitfuse_causal causal{false, flags.c};
  EXPECT_OK(splitfuse_plan_check(plan.get(), &q_.c, cache_.get(), &out_.c, nullptr));
  EXPECT_EQ(out_.values, std::vector<float>(out_.values.size()));

  const int64_t before = allocations().count;
  EXPECT_OK(splitfuse_plan_update(plan.get(), &batch_, &causal));
  EXPECT_OK(splitfuse_plan_update(plan.get(), &batch_, nullptr));
  EXPECT_OK(splitfuse_plan_run(plan.get(), &q_.c, cache_.get(), &out_.c, nullptr));
  EXPECT_EQ(allocations().count, before);
  EXPECT_EQ(out_.values, expected({.causal = ConstView(flags.cpp)}));
  EXPECT_EQ(result_of<int64_t>(splitfuse_plan_num_requests, plan.get()), 2);
  EXPECT_EQ(result_of<int64_t>(splitfuse_plan_num_tokens, plan.get()), 5);
  EXPECT_EQ(result_of<int64_t>(splitfuse_plan_work_costs, plan.get(), nullptr, 0),
            std::ssize(Plan(cpp_batch_, KVCache::wrap(keys_.cpp, values_.cpp), 4).work_costs()));

  kv_lens_.values[0] = 10;
  EXPECT_TRUE(fails(splitfuse_plan_update(plan.get(), &batch_, nullptr), "max_kv_len"));
}

TEST_F(CApi, ReportsBadInput) {
  EXPECT_TRUE(fails(splitfuse_attention(&q_.c, nullptr, &batch_, &out_.c, nullptr, nullptr),
                    "cache is null"));
  EXPECT_TRUE(fails(splitfuse_plan_num_tokens(new_plan().get(), nullptr), "count is null"));
  EXPECT_TRUE(
      fails(splitfuse_plan_check(new_plan().get(), &q_.c, cache_.get(), &keys_.c, nullptr), "out"));

  auto plan = defaults<splitfuse_plan_options>();
  plan.window_size.value = 4;
  EXPECT_TRUE(fails(attend(&plan), "window_size has a value, but its is_set is false"));
  plan.window_size.is_set = plan.window_left.is_set = true;
  EXPECT_TRUE(fails(attend(&plan), "window_left and window_right must not"));
  plan = defaults<splitfuse_plan_options>();
  plan.non_causal = true;
  plan.causal_per_request = q_lens_.c;
  EXPECT_TRUE(fails(attend(&plan), "non_causal must be false"));

  auto run = defaults<splitfuse_run_options>();
  for (const int rank : {-1, 0, 5}) {
    run.bias = splitfuse_dense_view(nullptr, SPLITFUSE_FLOAT32, rank, table_.values.data());
    EXPECT_TRUE(fails(attend(nullptr, &run), "bias has rank"));
  }
  q_.c.dtype = 256;
  EXPECT_TRUE(fails(attend(), "q has dtype 256", SPLITFUSE_TYPE_ERROR));
  q_.c.dtype = SPLITFUSE_INT32;
  EXPECT_TRUE(fails(attend(), "q is int32", SPLITFUSE_TYPE_ERROR));
  EXPECT_EQ(out_.values, std::vector<float>(out_.values.size()));

  std::thread([] { EXPECT_STREQ(splitfuse_last_error(), ""); }).join();
}

TEST_F(CApi, TakesTheStructsOfLaterHeadersUnlessTheyAskForMore) {
  struct Later {
    splitfuse_run_options known;
    int64_t added;
  } later{};
  EXPECT_TRUE(fails(attend(nullptr, &later.known), "struct_size of 0"));
  later.known.struct_size = sizeof(void*);
  EXPECT_TRUE(fails(attend(nullptr, &later.known), "struct_size of 8"));
  later.known.struct_size = sizeof(later);
  EXPECT_OK(attend(nullptr, &later.known));
  later.added = 1;
  EXPECT_TRUE(fails(attend(nullptr, &later.known), "does not have"));
}

TEST_F(CApi, WritesCopiesAndReadsACache) {
  auto options = defaults<splitfuse_cache_options>();
  options.value_dtype = "float16";
  const auto cache =
      owned(splitfuse_kv_cache_destroy, splitfuse_kv_cache_create, 3, 4, 4, 32, "q8_0", &options);
  KVCache cpp_cache(3, 4, 4, 32, "q8_0", {.value_dtype = "float16"});
  const auto v = floats({5, 4, 32}, 4), read_v = floats({5, 4, 32}), cpp_k = floats({5, 4, 32}),
             cpp_v = floats({5, 4, 32});
  const auto slots = list({0, 1, 2, 3, 4}), zero = list({0}), two = list({2}), four = list({4}),
             seven = list({7});
  const auto moved = list({8, 9, 10, 11, 7});
  EXPECT_OK(splitfuse_kv_cache_write(cache.get(), &q_.c, &v.c, &slots.c, nullptr));
  EXPECT_OK(splitfuse_kv_cache_copy_pages(cache.get(), &zero.c, &two.c));
  EXPECT_OK(splitfuse_kv_cache_copy_slots(cache.get(), &four.c, &seven.c));
  EXPECT_OK(splitfuse_kv_cache_read(cache.get(), &moved.c, &out_.c, &read_v.c));
  cpp_cache.write(q_.cpp, v.cpp, slots.cpp);
  cpp_cache.read(slots.cpp, cpp_k.cpp, cpp_v.cpp);
  EXPECT_EQ(out_.values, cpp_k.values);
  EXPECT_EQ(read_v.values, cpp_v.values);
  EXPECT_STREQ(result_of<const char*>(splitfuse_kv_cache_key_format, cache.get()), "q8_0");
  EXPECT_STREQ(result_of<const char*>(splitfuse_kv_cache_value_format, cache.get()), "float16");
  EXPECT_EQ(result_of<int64_t>(splitfuse_kv_cache_num_bytes, cache.get()), 48 * (34 + 64));
}

TEST_F(CApi, WrapsWithOptions) {
  Both<int8_t> stored({1, 1, 2, 1}, {10, 20});
  const Both<float> key_scale({1}, {2}), key_offset({1}, {1}), value_scale({1}, {3}),
      value_offset({1}, {-1});
  auto options = defaults<splitfuse_wrap_options>();
  options.layout = SPLITFUSE_NHD;
  options.read_only = true;
  options.key_quantization = {key_scale.c, key_offset.c};
  options.value_quantization = {value_scale.c, value_offset.c};
  const auto cache =
      owned(splitfuse_kv_cache_destroy, splitfuse_kv_cache_wrap, &stored.c, &stored.c, &options);
  const auto k = floats({1, 2, 1}), v = floats({1, 2, 1});
  const auto slot = list({0});
  EXPECT_OK(splitfuse_kv_cache_read(cache.get(), &slot.c, &k.c, &v.c));
  EXPECT_EQ(k.values, (std::vector<float>{22, 42}));
  EXPECT_EQ(v.values, (std::vector<float>{27, 57}));
  EXPECT_TRUE(fails(splitfuse_kv_cache_write(cache.get(), &k.c, &v.c, &slot.c, nullptr), "read"));

  splitfuse_kv_cache* untouched = nullptr;
  options.layout = 256;
  EXPECT_TRUE(
      fails(splitfuse_kv_cache_wrap(&keys_.c, &values_.c, &options, &untouched), "layout is 256"));
  EXPECT_EQ(untouched, nullptr);
}

TEST(OutOfMemory, IsAStatusInC) {
  splitfuse_kv_cache* cache = nullptr;
  EXPECT_TRUE(fails(splitfuse_kv_cache_create(1 << 20, 1 << 20, 8, 128, "float16", nullptr, &cache),
                    "memory", SPLITFUSE_OUT_OF_MEMORY));
}

TEST_F(CApi, Merges) {
  const auto other = floats({5, 4, 32}, 4), first_lse = floats({5, 4}, 5),
             second_lse = floats({5, 4}, 6);
  const auto lse = floats({5, 4}), cpp_out = floats({5, 4, 32}), cpp_lse = floats({5, 4});
  const splitfuse_view outs[] = {q_.c, other.c}, lses[] = {first_lse.c, second_lse.c};
  EXPECT_OK(splitfuse_merge(outs, lses, 2, &out_.c, &lse.c));
  merge(std::array<ConstView, 2>{q_.cpp, other.cpp},
        std::array<ConstView, 2>{first_lse.cpp, second_lse.cpp}, cpp_out.cpp, cpp_lse.cpp);
  EXPECT_EQ(out_.values, cpp_out.values);
  EXPECT_EQ(lse.values, cpp_lse.values);
  EXPECT_TRUE(fails(splitfuse_merge(outs, lses, -1, &out_.c, nullptr), "num_parts is -1"));
}

TEST_F(CApi, KeepsSequencesAndConvolves) {
  auto options = defaults<splitfuse_sequences_options>();
  options.conv_width = SPLITFUSE_SOME(3);
  options.num_state_rows = 32;
  options.max_rollback = 4;
  const auto sequences =
      owned(splitfuse_sequences_destroy, splitfuse_sequences_create, 4, 4, &options);
  Sequences cpp_sequences(4, 4, {.max_rollback = 4, .conv_width = 3, .num_state_rows = 32});
  const int64_t id = result_of<int64_t>(splitfuse_sequences_add, sequences.get(), nullptr);
  ASSERT_EQ(id, cpp_sequences.add());

  const auto ids = list({id}), lens = list({5}), parents = list({-1, 0, 0, 2, 1}),
             too_many = list({99});
  const auto step = owned(splitfuse_step_destroy, splitfuse_step_create);
  EXPECT_FALSE(
      result_of<bool>(splitfuse_sequences_fits, sequences.get(), &ids.c, &too_many.c, nullptr));
  EXPECT_TRUE(
      fails(splitfuse_sequences_extend(sequences.get(), &ids.c, &too_many.c, nullptr, step.get()),
            "pages", SPLITFUSE_OUT_OF_PAGES));
  EXPECT_OK(splitfuse_sequences_extend(sequences.get(), &ids.c, &lens.c, &parents.c, step.get()));
  const Step cpp_step = cpp_sequences.extend(ids.cpp, lens.cpp, parents.cpp);
  auto arrays = defaults<splitfuse_step_arrays>();
  EXPECT_OK(splitfuse_step_get_arrays(step.get(), &arrays));
  EXPECT_EQ(numbers_in(arrays.positions), (Numbers{0, 1, 1, 2, 2}));
  EXPECT_EQ(numbers_in(arrays.slots), cpp_step.slots);
  EXPECT_OK(splitfuse_step_get_batch(step.get(), &batch_));
  cpp_batch_ = cpp_step.batch();
  EXPECT_OK(attend());
  EXPECT_EQ(out_.values, expected());

  const auto x = floats({5, 8}, 4), weight = floats({3, 8}, 5), rows = floats({32, 8}),
             cpp_rows = floats({32, 8});
  const auto by_step = floats({5, 8}), by_batch = floats({5, 8}), cpp_out = floats({5, 8});
  const splitfuse_convolution_options residual{sizeof(residual), true, false};
  const splitfuse_convolution_state state{sizeof(state), rows.c, arrays.state_reads,
                                          arrays.state_writes};
  convolve(x.cpp, weight.cpp, cpp_step, cpp_rows.cpp, cpp_out.cpp, {.residual = true});
  EXPECT_OK(splitfuse_convolve(&x.c, &weight.c, &batch_, &state, &by_batch.c, &residual));
  EXPECT_EQ(rows.values, cpp_rows.values);
  EXPECT_OK(splitfuse_convolve_step(&x.c, &weight.c, step.get(), &rows.c, &by_step.c, &residual));
  EXPECT_EQ(by_batch.values, cpp_out.values);
  EXPECT_EQ(by_step.values, cpp_out.values);

  const auto last = list({3});
  const auto copies = owned(splitfuse_slot_copies_destroy, splitfuse_slot_copies_create);
  auto pairs = defaults<splitfuse_slot_copy_arrays>();
  EXPECT_OK(splitfuse_sequences_accept(sequences.get(), &ids.c, &last.c, copies.get()));
  EXPECT_OK(splitfuse_slot_copies_get_arrays(copies.get(), &pairs));
  const SlotCopies cpp_copies = cpp_sequences.accept(ids.cpp, last.cpp);
  EXPECT_EQ(numbers_in(pairs.sources), cpp_copies.sources);
  EXPECT_EQ(numbers_in(pairs.targets), cpp_copies.targets);
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_num_free_state_rows, sequences.get()),
            cpp_sequences.num_free_state_rows());
}

TEST(CSequences, ForkAndSharePrefixes) {
  const auto sequences =
      owned(splitfuse_sequences_destroy, splitfuse_sequences_create, 8, 4, nullptr);
  splitfuse_sequences* books = sequences.get();
  const auto step = owned(splitfuse_step_destroy, splitfuse_step_create);
  const auto prompt = list({1, 2, 3, 4, 5, 6}), six = list({6}), one = list({1});
  const int64_t id = result_of<int64_t>(splitfuse_sequences_add, books, &prompt.c);
  const auto ids = list({id});
  EXPECT_OK(splitfuse_sequences_extend(books, &ids.c, &six.c, nullptr, step.get()));
  EXPECT_OK(splitfuse_sequences_keep_prefix(books, id, &prompt.c));
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_find_prefix, books, &prompt.c), 4);

  const int64_t length = 5;
  EXPECT_TRUE(fails(splitfuse_sequences_fork(books, id, &length, nullptr), "new_id is null"));
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_num_sequences, books), 1);
  const auto forks = list({result_of<int64_t>(splitfuse_sequences_fork, books, id, &length)});
  EXPECT_OK(splitfuse_sequences_extend(books, &forks.c, &one.c, nullptr, step.get()));
  EXPECT_OK(splitfuse_pad(step.get(), 2, nullptr));
  auto arrays = defaults<splitfuse_step_arrays>();
  EXPECT_OK(splitfuse_step_get_arrays(step.get(), &arrays));
  ASSERT_EQ(arrays.page_copy_sources.shape[0], 1);
  EXPECT_EQ(numbers_in(arrays.slots),
            (Numbers{numbers_in(arrays.page_copy_targets)[0] * 4 + 1, -1}));
  EXPECT_EQ(arrays.state_reads.rank, 0);

  const auto copy = owned(splitfuse_sequences_destroy, splitfuse_sequences_copy, books);
  EXPECT_OK(splitfuse_sequences_truncate(books, id, 3));
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_length, books, id), 3);
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_resumable_length, books, id, 2), 2);
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_num_held_pages, copy.get(), id), 2);
  EXPECT_OK(splitfuse_sequences_free(books, id));
  EXPECT_FALSE(result_of<bool>(splitfuse_sequences_contains, books, id));
  EXPECT_OK(splitfuse_sequences_drop_prefixes(books));
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_find_prefix, books, &prompt.c), 0);
  EXPECT_OK(splitfuse_sequences_grow(books, 10));
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_num_pages, books), 10);
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_num_free_pages, books), 8);
  EXPECT_EQ(result_of<int64_t>(splitfuse_sequences_page_size, books), 4);
}

TEST_F(CApi, HelpsWithReplayAndShards) {
  const auto drafts = list({2, 1}), sizes = list({2, 8});
  EXPECT_EQ(result_of<int32_t>(splitfuse_get_attention_state, &batch_, nullptr, true),
            SPLITFUSE_CHUNKED_PREFILL);
  EXPECT_EQ(result_of<int32_t>(splitfuse_get_attention_state, &batch_, nullptr, false),
            SPLITFUSE_PREFILL_CACHE_HIT);
  EXPECT_EQ(result_of<int32_t>(splitfuse_get_attention_state, &batch_, &drafts.c, true),
            SPLITFUSE_SPEC_DECODING);
  Numbers entries(3, -1);
  int64_t count = 0;
  EXPECT_EQ(result_of<int64_t>(splitfuse_decode_first_order, &batch_, 2, entries.data(), 3, &count),
            1);
  EXPECT_EQ(entries, (Numbers{1, 0, -1}));
  EXPECT_EQ(result_of<int64_t>(splitfuse_bucket_sizes, 20, entries.data(), 2), 6);
  EXPECT_EQ(entries, (Numbers{1, 2, -1}));
  EXPECT_EQ(result_of<splitfuse_optional_int>(splitfuse_bucket_for, 3, &sizes.c).value, 8);
  EXPECT_FALSE(result_of<splitfuse_optional_int>(splitfuse_bucket_for, 9, &sizes.c).is_set);

  splitfuse_shard shard{1, 3, 2};
  EXPECT_EQ(result_of<int64_t>(splitfuse_shard_owner, &shard, 5), 2);
  EXPECT_EQ(result_of<int64_t>(splitfuse_shard_local_length, &shard, 9), 3);
  EXPECT_EQ(result_of<int64_t>(splitfuse_shard_position, &shard, 3), 9);
  shard.interleave = 0;
  EXPECT_TRUE(fails(splitfuse_shard_owner(&shard, 5, &count), "shard.interleave is 0"));
}

TEST_F(CApi, RunsOnTheHostsThreadsAndCountsCalls) {
  EXPECT_EQ(splitfuse_version(), version());
  const char* fastest = nullptr;
  EXPECT_EQ(result_of<int64_t>(splitfuse_supported_isas, &fastest, 1),
            std::ssize(supported_isas()));
  EXPECT_EQ(fastest, supported_isas().front());
  EXPECT_OK(splitfuse_set_isa(result_of<const char*>(splitfuse_isa)));
  EXPECT_TRUE(fails(splitfuse_set_isa("abacus"), "abacus"));

  const auto q = floats({64, 4, 32}, 4), out = floats({64, 4, 32}), cpp_out = floats({64, 4, 32}),
             keys = floats({1, 2, 2048, 32}, 5);
  const auto q_lens = list({64}), kv_lens = list({2048});
  const auto cache =
      owned(splitfuse_kv_cache_destroy, splitfuse_kv_cache_wrap, &keys.c, &keys.c, nullptr);
  auto batch = defaults<splitfuse_batch>();
  batch.q_lens = q_lens.c;
  batch.kv_lens = kv_lens.c;
  int most_tasks = 0;
  const auto backwards = [](void* most, int count, splitfuse_task task, void* task_context) {
    *static_cast<int*>(most) = std::max(*static_cast<int*>(most), count);
    while (count > 0) task(task_context, --count);
  };
  const ScopedThreads threads(1);
  attention(q.cpp, KVCache::wrap(keys.cpp, keys.cpp), {q_lens.cpp, kv_lens.cpp}, cpp_out.cpp);
  splitfuse_reset_stats();
  EXPECT_OK(splitfuse_set_parallel_for(backwards, &most_tasks));
  EXPECT_OK(splitfuse_set_num_threads(3));
  EXPECT_EQ(splitfuse_num_threads(), 3);
  EXPECT_OK(splitfuse_attention(&q.c, cache.get(), &batch, &out.c, nullptr, nullptr));
  EXPECT_OK(splitfuse_set_parallel_for(nullptr, nullptr));
  EXPECT_EQ(most_tasks, 3);
  EXPECT_EQ(out.values, cpp_out.values);

  int64_t tokens = 0;
  const auto add = [](void* sum, const splitfuse_kernel_stats* each) {
    EXPECT_EQ(each->bytes_read, stats().at(each->kernel).bytes_read);
    *static_cast<int64_t*>(sum) += each->tokens;
  };
  EXPECT_OK(splitfuse_stats(add, &tokens));
  EXPECT_EQ(tokens, 64);
}

/// Carries messages between two ranks on threads.
struct Endpoint {
  static inline std::mutex mutex;
  static inline std::condition_variable has_mail;

  splitfuse_transport transport() {
    return {
        .struct_size = sizeof(splitfuse_transport),
        .context = this,
        .start_send =
            [](void* self, int channel, int /*peer*/, const void* message, size_t size) {
              const std::scoped_lock lock(mutex);
              static_cast<Endpoint*>(self)->other->mail[channel].emplace_back(
                  static_cast<const char*>(message), size);
              has_mail.notify_all();
              return 0;
            },
        .start_receive =
            [](void* self, int channel, int /*peer*/, void* message, size_t /*size*/) {
              static_cast<Endpoint*>(self)->targets[channel].push_back(message);
              return 0;
            },
        .wait = [](void* self, int channel) { return static_cast<Endpoint*>(self)->wait(channel); },
        .close = [](void* self) { static_cast<Endpoint*>(self)->is_closed = true; }};
  }

  int wait(int channel) {
    std::unique_lock lock(mutex);
    std::deque<std::string>& queue = mail[channel];
    for (void* target : std::exchange(targets[channel], {})) {
      if (!has_mail.wait_for(lock, patience, [&] { return !queue.empty(); })) return 7;
      std::memcpy(target, queue.front().data(), queue.front().size());
      queue.pop_front();
    }
    return 0;
  }

  Endpoint* other = nullptr;
  std::chrono::seconds patience{60};
  std::array<std::deque<std::string>, SPLITFUSE_NUM_CHANNELS> mail{};
  std::array<std::vector<void*>, SPLITFUSE_NUM_CHANNELS> targets{};
  bool is_closed = false;
};

/// One prompt of 8 tokens, split over two ranks. With Q at 0 and V at t, token t gets t / 2.
void run_rank(int rank, Endpoint& endpoint) {
  const splitfuse_transport transport = endpoint.transport();
  auto communicator =
      owned(splitfuse_communicator_destroy, splitfuse_communicator_create, rank, 2, &transport);
  const auto cache =
      owned(splitfuse_kv_cache_destroy, splitfuse_kv_cache_create, 1, 4, 1, 1, "float32", nullptr);
  const auto length = list({8});
  const Both<int64_t> table({1, 1}, {0});
  auto batch = defaults<splitfuse_batch>();
  batch.q_lens = batch.kv_lens = length.c;
  batch.page_table = table.c;
  auto grid = defaults<splitfuse_grid>();
  grid.pcp = 2;
  auto options = defaults<splitfuse_parallel_options>();
  options.decode_threshold = SPLITFUSE_SOME(1);
  const auto plan = owned(splitfuse_parallel_plan_destroy, splitfuse_parallel_plan_create,
                          communicator.get(), &grid, &batch, cache.get(), 1, nullptr, &options);
  EXPECT_OK(splitfuse_parallel_plan_update(plan.get(), &batch, nullptr));
  auto rows = defaults<splitfuse_parallel_rows>();
  EXPECT_OK(splitfuse_parallel_plan_get_rows(plan.get(), &rows));
  const Numbers positions = numbers_in(rows.row_positions);
  EXPECT_EQ(positions, rank == 0 ? (Numbers{0, 1, 6, 7}) : (Numbers{2, 3, 4, 5}));

  const auto zeros = floats({4, 1, 1}), out = floats({4, 1, 1}), all = floats({8, 1, 1});
  const Both<float> v({4, 1, 1}, {positions.begin(), positions.end()});
  const auto run = [&](splitfuse_kv_cache* on) {
    return splitfuse_parallel_plan_run(plan.get(), &zeros.c, &zeros.c, &v.c, on, &out.c, nullptr);
  };
  EXPECT_TRUE(fails(run(rank == 1 ? nullptr : cache.get()), "cache is null"));
  EXPECT_OK(run(cache.get()));
  EXPECT_OK(splitfuse_parallel_plan_gather(plan.get(), &out.c, &all.c, nullptr));
  for (int token = 0; token < 8; ++token) EXPECT_NEAR(all.values[token], token / 2.0, 1e-5);

  const Both<int64_t> first_key({4, 1, 1}, {0, 0, 0, 0});
  auto sparse = defaults<splitfuse_run_options>();
  sparse.selected = first_key.c;
  sparse.selected_block = SPLITFUSE_SOME(2);
  EXPECT_OK(splitfuse_parallel_plan_run(plan.get(), &zeros.c, nullptr, nullptr, cache.get(), &out.c,
                                        &sparse));
  EXPECT_NEAR(out.values[3], 0.5, 1e-5);

  const Both<float> x({4, 1}, v.values), weight({2, 1}, {1, 1});
  const auto sums = floats({4, 1});
  EXPECT_OK(
      splitfuse_parallel_plan_convolve(plan.get(), &x.c, &weight.c, nullptr, &sums.c, nullptr));
  EXPECT_EQ(sums.values[2], 2 * x.values[2] - 1);
  const auto copies = owned(splitfuse_slot_copies_destroy, splitfuse_slot_copies_create);
  EXPECT_OK(splitfuse_parallel_plan_copy_slots(plan.get(), cache.get(), copies.get()));
  if (rank == 0) {
    EXPECT_OK(splitfuse_communicator_refuse(communicator.get(), "not today"));
  } else {
    EXPECT_TRUE(fails(run(cache.get()), "not today"));
  }
  EXPECT_GT(result_of<int64_t>(splitfuse_communicator_bytes_sent, communicator.get()), 0);
  EXPECT_EQ(result_of<int64_t>(splitfuse_communicator_num_calls, communicator.get()), 9);

  communicator.reset();
  EXPECT_FALSE(endpoint.is_closed);
  if (rank == 0) return;
  endpoint.patience = {};
  EXPECT_TRUE(fails(run(cache.get()), "transport.wait returned 7", SPLITFUSE_COMMUNICATION_ERROR));
}

TEST(CRanks, ShareAPromptOverCallbacks) {
  const ScopedThreads threads(1);
  Endpoint first;
  Endpoint second{.other = &first};
  first.other = &second;
  std::thread other_rank([&] { run_rank(1, second); });
  run_rank(0, first);
  other_rank.join();
  EXPECT_TRUE(first.is_closed && second.is_closed);
}

TEST(CRanks, DivideHeadsAndKeys) {
  const splitfuse_grid grid{sizeof(grid), 2, 2, 4, 0};
  const auto heads = [&](auto function, int64_t count) {
    const auto range = result_of<splitfuse_head_range>(function, &grid, 7, count);
    return HeadRange{range.begin, range.end};
  };
  EXPECT_EQ(result_of<int64_t>(splitfuse_grid_num_ranks, &grid), 8);
  EXPECT_EQ(result_of<splitfuse_shard>(splitfuse_grid_shard, &grid, 7).index, 3);
  EXPECT_EQ(heads(splitfuse_grid_q_heads, 8), (HeadRange{6, 8}));
  EXPECT_EQ(heads(splitfuse_grid_group_q_heads, 8), (HeadRange{4, 8}));
  EXPECT_EQ(heads(splitfuse_grid_kv_heads, 2), (HeadRange{1, 2}));
}

}  // namespace
}  // namespace splitfuse::test
