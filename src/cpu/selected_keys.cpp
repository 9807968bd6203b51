#include "cpu/selected_keys.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/buffer.hpp"

namespace splitfuse::detail {
namespace {

constexpr int kMaxWords = kMaxListTokens / KeyList::kTokensPerWord;

/// Sorts numbers that are not negative, into their own place or `spare`. It goes by digits, since
/// comparing 2,048 random entries takes longer than a few heads take to attend to them.
std::span<int32_t> sorted(std::span<int32_t> numbers, int32_t* spare) {
  constexpr int kMaxDigitBits = 10;
  constexpr size_t kFew = 64;
  if (numbers.size() <= kFew) std::ranges::sort(numbers);
  if (std::ranges::is_sorted(numbers)) return numbers;
  const int64_t bits = std::bit_width(static_cast<uint32_t>(std::ranges::max(numbers)));
  const int64_t digit_bits = ceil_div(bits, ceil_div(bits, kMaxDigitBits));
  const int32_t last_digit = (1 << digit_bits) - 1;
  std::span<int32_t> other(spare, numbers.size());
  for (int64_t shift = 0; shift < bits; shift += digit_bits, std::swap(numbers, other)) {
    std::array<int32_t, 1 << kMaxDigitBits> starts{};
    for (const int32_t number : numbers) ++starts[number >> shift & last_digit];
    std::exclusive_scan(starts.begin(), starts.begin() + last_digit + 1, starts.begin(), 0);
    for (const int32_t number : numbers) other[starts[number >> shift & last_digit]++] = number;
  }
  return numbers;
}

/// Calls use(keys_of), where keys_of(entry, visit) visits each key of an entry that the token can
/// see. Any entry is safe, even one that the caller has changed since the check.
template <class Use>
void with_keys_of(const Call& call, const Token& token, const Use& use) {
  const KeyOrder order = call.batch->requests[token.place.request].keys;
  const KeyRange visible = token.visible;
  const int64_t block = call.selected.block;
  if (block == 1 && order.shard.count == 1) {
    return use([visible](int64_t entry, const auto& visit) {
      if (visible.lo <= entry && entry < visible.hi) visit(static_cast<int32_t>(entry));
    });
  }
  use([&](int64_t entry, const auto& visit) {
    const int64_t first = std::clamp<int64_t>(entry, -1, limits::kMaxLength) * block;
    const KeyRange keys =
        visible & KeyRange{order.count_below(first), order.count_below(first + block)};
    for (int32_t key = keys.lo; key < keys.hi; ++key) visit(key);
  });
}

}  // namespace

int64_t SelectedKeys::scratch_bytes(const Call& call, const Work& work) {
  if (!call.selected) return 0;
  const int64_t spare =
      std::max(2 * call.selected.count(), kMaxWords * (work.max_list_keys + KeyList::kPadding));
  return round_up((work.max_list_keys + 1 + spare) * 4, kCacheLine);
}

SelectedKeys::SelectedKeys(const Call& call, const Work& work, std::byte* scratch)
    : call_(call),
      keys_(reinterpret_cast<int32_t*>(scratch)),
      spare_(keys_ + work.max_list_keys + 1) {}

KeyList SelectedKeys::list_of(const Span& span, int32_t kv_head) {
  const std::span tokens(call_.tokens + span.first_token, span.num_tokens);
  return tokens.size() == 1 ? sort_entries(tokens[0], kv_head) : unite_entries(tokens, kv_head);
}

KeyList SelectedKeys::sort_entries(const Token& token, int32_t kv_head) {
  int32_t* end = spare_;
  call_.selected.for_each(token.place, kv_head, [&](int64_t entry) {
    *end = static_cast<int32_t>(entry);
    end += 0 <= entry && entry < limits::kMaxLength ? 1 : 0;
  });
  int32_t size = 0;
  with_keys_of(call_, token, [&](const auto& keys_of) {
    int32_t previous = -1;
    for (const int32_t entry : sorted({spare_, end}, end)) {
      if (std::exchange(previous, entry) == entry) continue;
      keys_of(entry, [&](int32_t key) { keys_[size++] = key; });
    }
  });
  return {keys_, size};
}

/// Marks who wants each key in reach, and then closes the gaps.
KeyList SelectedKeys::unite_entries(std::span<const Token> tokens, int32_t kv_head) {
  KeyRange reach;
  for (const Token& token : tokens) reach = reach | token.visible;
  const int64_t num_words = ceil_div(std::ssize(tokens), KeyList::kTokensPerWord);
  const int64_t stride = reach.size() + KeyList::kPadding;
  std::fill_n(spare_, num_words * stride, 0);
  for (int64_t number = 0; number < std::ssize(tokens); ++number) {
    int32_t* const marks = spare_ + number / KeyList::kTokensPerWord * stride;
    const int32_t bit = 1 << number % KeyList::kTokensPerWord;
    const auto mark = [=](int32_t key) { marks[key - reach.lo] |= bit; };
    with_keys_of(call_, tokens[number], [&](const auto& keys_of) {
      call_.selected.for_each(tokens[number].place, kv_head,
                              [&](int64_t entry) { keys_of(entry, mark); });
    });
  }
  int32_t size = 0;
  for (int32_t key = reach.lo; key < reach.hi; ++key) {
    int32_t any = 0;
    for (int64_t word = 0; word < num_words; ++word) {
      any |= spare_[word * stride + size] = spare_[word * stride + key - reach.lo];
    }
    keys_[size] = key;
    size += any != 0 ? 1 : 0;
  }
  return {keys_, size, spare_, stride};
}

}  // namespace splitfuse::detail
