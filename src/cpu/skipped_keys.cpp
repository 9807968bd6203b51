#include "cpu/skipped_keys.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <memory>
#include <numeric>

namespace splitfuse::detail {
namespace {

/// A probe takes both ends of the keys, which hold much of the weight, and runs from between them.
constexpr int32_t kEndKeys = 64;
constexpr int32_t kRunKeys = 16;
constexpr int32_t kMiddleKeys = 8 * kRunKeys;
constexpr int32_t kProbeKeys = kMiddleKeys + 2 * kEndKeys;
/// Scattered keys take about twice as long to read as a stream.
constexpr int32_t kMostKeptOfMiddle = kMiddleKeys / 2;
/// With a larger usual error in its scores, the sketch would pick the wrong keys.
constexpr float kLargestScoreError = 1;

}  // namespace

SkippedKeys::SkippedKeys(const Call& call, const Work& work, int workers, Buffer& scratch)
    : call_(call), work_(work), num_kv_heads_(call.num_q_heads / call.group) {
  lay_out(workers, scratch);
  run_tasks(std::ssize(work.spans) * num_kv_heads_, workers, [&](int64_t index, int worker) {
    const auto span = static_cast<int32_t>(index / num_kv_heads_);
    const auto head = static_cast<int32_t>(index % num_kv_heads_);
    std::construct_at(heads_ + index)->skips =
        work.spans[span].may_skip && probe(span, head, worker);
  });
  run_tasks(std::ssize(work.items), workers, [&](int64_t index, int /*worker*/) {
    const WorkItem& item = work.items[index];
    if (head_of(item.span, item.first_head).skips && !is_whole(item))
      weigh(item, shared_weights(item));
  });
}

void SkippedKeys::lay_out(int workers, Buffer& buffer) {
  list_stride_ =
      round_up(std::max<int64_t>(work_.max_list_keys, kProbeKeys) + KeyList::kPadding, kCacheLine);
  const int64_t of_heads =
      round_up(std::ssize(work_.spans) * num_kv_heads_ * int64_t{sizeof(Head)}, kCacheLine);
  const int64_t num_weights =
      checked_product("the sketch's weights", {work_.num_weights, call_.num_q_heads});
  own_stride_ = SketchWeights::stride_for(kProbeKeys);
  for (const WorkItem& item : work_.items) {
    const Span& span = work_.spans[item.span];
    if (span.may_skip && is_whole(item))
      own_stride_ =
          std::max(own_stride_, span.num_splits * SketchWeights::stride_for(span.split_keys));
  }
  own_stride_ *= call_.group;
  const int64_t num_words = num_weights + workers * (own_stride_ + list_stride_);
  // A power of two, since each step is a little longer than the last.
  buffer.reserve(
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(of_heads + 4 * num_words))));
  heads_ = reinterpret_cast<Head*>(buffer.data());
  weights_ = reinterpret_cast<float*>(buffer.data() + of_heads);
  own_weights_ = weights_ + num_weights;
  lists_ = reinterpret_cast<int32_t*>(own_weights_ + workers * own_stride_);
}

KeyRange SkippedKeys::cached(const Span& span, KeyRange keys) const {
  return keys & KeyRange{0, call_.batch->requests[span.request].keys.num_cached()};
}

bool SkippedKeys::is_whole(const WorkItem& item) const {
  return item.keys.size() == work_.spans[item.span].keys.size();
}

/// Those of a head's splits lie together, from `first` on.
SketchWeights SkippedKeys::weights_of(const WorkItem& item, int64_t key_split, float* first) const {
  const int64_t stride = SketchWeights::stride_for(work_.spans[item.span].split_keys);
  return {first + key_split * stride * call_.group, stride, item.first_head * call_.group};
}

float* SkippedKeys::shared_weights(const WorkItem& item) const {
  const Span& span = work_.spans[item.span];
  const int64_t of_row = span.num_splits * SketchWeights::stride_for(span.split_keys);
  return weights_ + span.first_weight * call_.num_q_heads + item.first_head * call_.group * of_row;
}

/// Calls visit(part of the item) for each of its key splits.
template <class Visit>
void SkippedKeys::for_each_split(const WorkItem& item, const Visit& visit) const {
  const int32_t split_keys = work_.spans[item.span].split_keys;
  WorkItem part = item;
  for (int32_t first = item.keys.lo; first < item.keys.hi; first += split_keys, ++part.key_split) {
    part.keys = item.keys & KeyRange{first, first + split_keys};
    visit(part);
  }
}

void SkippedKeys::weigh(const WorkItem& item, float* weights) const {
  const Span& span = work_.spans[item.span];
  for_each_split(item, [&](const WorkItem& part) {
    const KeyRange keys = cached(span, part.keys);
    code_.weigh_sketch(call_, span, item.first_head, {&keys, 1},
                       weights_of(item, part.key_split, weights));
  });
}

bool SkippedKeys::probe(int32_t span, int32_t head, int worker) const {
  constexpr int32_t kNumRuns = kMiddleKeys / kRunKeys;
  const KeyRange all = cached(work_.spans[span], work_.spans[span].keys);
  const int32_t between = all.size() - 2 * kEndKeys;
  std::array<KeyRange, kNumRuns + 2> runs{{{all.lo, all.lo + kEndKeys}}};
  for (int32_t run = 0; run < kNumRuns; ++run) {
    const auto first = static_cast<int32_t>(
        all.lo + kEndKeys +
        round_down(between / kNumRuns * run + between / kNumRuns / 2, kRunKeys));
    runs[run + 1] = {first, first + kRunKeys};
  }
  runs.back() = {all.hi - kEndKeys, all.hi};

  const int64_t stride = SketchWeights::stride_for(kProbeKeys);
  KeyChoice choice{.weights = {own_weights_ + worker * own_stride_, stride, head * call_.group},
                   .first_q_head = head * call_.group,
                   .num_rows = call_.group,
                   .columns = {kEndKeys, kEndKeys + kMiddleKeys}};
  const float error = code_.weigh_sketch(call_, work_.spans[span], head, runs, choice.weights);
  if (!(error <= kLargestScoreError)) return false;

  for (int32_t row = 0; row < call_.group; ++row) {
    const float* middle = choice.weights.row(choice.first_q_head + row) + kEndKeys;
    const float total =
        choice.weights.sum(choice.first_q_head + row) +
        std::reduce(middle, middle + kMiddleKeys) * (static_cast<float>(between) / kMiddleKeys - 1);
    choice.skipped[row] = call_.skip_mass * total * kMiddleKeys / static_cast<float>(all.size());
  }
  return code_.choose_keys(choice, 0, lists_ + worker * list_stride_) <= kMostKeptOfMiddle;
}

bool SkippedKeys::serves(const WorkItem& item) const {
  const Span& span = work_.spans[item.span];
  return head_of(item.span, item.first_head).skips || item.keys.size() > span.split_keys;
}

/// For one key split. The list points into `choice`.
KeyList SkippedKeys::choose(const WorkItem& item, float* weights, int worker,
                            KeyChoice& choice) const {
  const Span& span = work_.spans[item.span];
  const KeyRange own = cached(span, item.keys);
  choice = {.weights = weights_of(item, item.key_split, weights),
            .first_q_head = item.first_head * call_.group,
            .num_rows = call_.group,
            .columns = {0, own.size()}};
  const float share = call_.skip_mass * static_cast<float>(own.size()) /
                      static_cast<float>(cached(span, span.keys).size());
  for (int32_t row = 0, head = choice.first_q_head; row < call_.group; ++row, ++head) {
    float total = 0;  // Infinity where this split has next to no weight.
    for (int32_t key_split = 0; key_split < span.num_splits; ++key_split) {
      const SketchWeights other = weights_of(item, key_split, weights);
      total += other.sum(head) * std::exp2(other.largest(head) - choice.weights.largest(head));
    }
    choice.skipped[row] = share * total;
  }
  int32_t* const keys = lists_ + worker * list_stride_;
  int32_t size = code_.choose_keys(choice, own.lo, keys);
  for (int32_t key = own.hi; key < item.keys.hi; ++key) keys[size++] = key;
  for (int32_t row = 0; row < call_.group; ++row)
    choice.skipped[row] = std::log2(choice.skipped[row] / static_cast<float>(size)) +
                          choice.weights.largest(choice.first_q_head + row);
  return {.keys = keys, .size = size, .stands_for = choice.skipped};
}

void SkippedKeys::for_each_list(const WorkItem& item, int worker, const Attend& attend) const {
  Head& head = head_of(item.span, item.first_head);
  float* const weights =
      is_whole(item) ? own_weights_ + worker * own_stride_ : shared_weights(item);
  if (head.skips && is_whole(item)) weigh(item, weights);
  for_each_split(item, [&](WorkItem part) {
    KeyChoice choice;
    const KeyList list = head.skips ? choose(part, weights, worker, choice) : KeyList();
    if (head.skips) part.keys = {0, list.size};
    head.keys_read += part.keys.size();
    attend(part, list);
  });
}

int64_t SkippedKeys::bytes_read(int64_t span) const {
  const Head* const first = &head_of(span, 0);
  if (std::none_of(first, first + num_kv_heads_, [](const Head& head) { return head.skips; }))
    return 0;
  const int64_t num_keys = work_.spans[span].keys.size();
  int64_t bytes = 0;
  for (int32_t number = 0; number < num_kv_heads_; ++number) {
    const Head& head = head_of(span, number);
    bytes += head.skips ? num_keys * call_.sketch->rows.row_bytes +
                              head.keys_read * call_.cache.bytes_per_key()
                        : num_keys * call_.cache.bytes_per_key();
  }
  return bytes;
}

}  // namespace splitfuse::detail
