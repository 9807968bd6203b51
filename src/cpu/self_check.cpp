// An emulator could differ from the real CPU. So a target that has met only emulators attends one
// small request in several ways before it serves, and its results are compared with float64.

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "core/buffer.hpp"
#include "core/float_mode.hpp"
#include "cpu/routines.hpp"

namespace splitfuse::detail {
namespace {

constexpr int32_t kKeys = 300;  ///< Two whole tiles and a part of one.
constexpr int32_t kDim = 64;
constexpr int32_t kHeads = 4;
constexpr int32_t kMostTokens = 36;  ///< Four wide blocks and a narrow one, for AMX.
constexpr float kUnit = 1.0F / 64;   ///< All numbers are whole multiples of this, up to 127.

/// The same numbers as bfloat16, and as int8 with a scale.
struct Rows {
  Rows(int64_t count, std::minstd_rand& random) : bytes(count * kDim) {
    for (int8_t& byte : bytes) {
      byte = static_cast<int8_t>(static_cast<int>(random() % 255) - 127);
      halves.emplace_back(static_cast<float>(byte) * kUnit);
    }
  }

  [[nodiscard]] double at(int64_t row, int64_t channel) const {
    return bytes[row * kDim + channel] * double{kUnit};
  }
  [[nodiscard]] PagedRows page(const Format& format) const {
    const bool is_int8 = &format == &kInt8Format;
    const void* data = is_int8 ? static_cast<const void*>(bytes.data()) : halves.data();
    return {ConstView(data, format.element, {1, 1, kKeys, kDim}), format};
  }

  std::vector<int8_t> bytes;
  std::vector<BFloat16> halves;
};

class SelfCheck {
 public:
  explicit SelfCheck(const Routines& target) : target_(target) {}

  bool is_right(int32_t num_tokens, const Format& format, Products products) {
    attend(num_tokens, format, products);
    const double bound = products == Products::kInt8 ? 0.05 : 0x1p-7;
    for (int row = num_tokens * kHeads - 1; row >= 0; row -= 7) {
      if (!(error_of(row, kKeys - num_tokens + row / kHeads + 1) <= bound)) return false;
    }
    return true;
  }

 private:
  static constexpr float kScale = 0.125F;

  /// Causally, as one work item.
  void attend(int32_t num_tokens, const Format& format, Products products) {
    CheckedBatch batch;
    batch.requests.emplace_back().keys = {{}, kKeys, kKeys};
    batch.pages = {0};
    std::vector<Token> tokens(num_tokens);
    for (int32_t index = 0; index < num_tokens; ++index) {
      tokens[index].place = {0, index, index};
      tokens[index].visible = {0, kKeys - num_tokens + index + 1};
    }
    const Span span{.num_tokens = num_tokens, .keys = {0, kKeys}, .split_keys = kKeys};

    Call call;
    call.batch = &batch;
    call.spans = &span;
    call.tokens = tokens.data();
    call.num_q_heads = call.group = kHeads;
    call.head_dim = call.value_dim = kDim;
    call.page_size = kKeys;
    call.scale = kScale;
    call.products = products;
    call.q = by_token(reinterpret_cast<const std::byte*>(q_.halves.data()), DType::kBFloat16);
    call.out = by_token(reinterpret_cast<std::byte*>(out_.data()), DType::kFloat32);
    call.cache.keys = k_.page(format);
    call.cache.values = v_.page(format);
    if (format.has_row_scales) {
      call.cache.key_scale = {ConstView(&kUnit, DType::kFloat32, {1, 1, 1}), kFloat32Format};
      call.cache.value_scale = call.cache.key_scale;
    }

    const WorkItem item{.num_rows = num_tokens * kHeads, .num_heads = 1, .keys = span.keys};
    constexpr int64_t kRows = kMostTokens * kHeads;
    workspace_.reserve(target_.workspace_bytes(kDim, kDim, kRows));
    std::ranges::fill(out_, NAN);
    target_.attend(call, item, {}, nullptr, kRows, workspace_.data());
  }

  template <class Byte>
  static TokenArray<Byte> by_token(Byte* data, DType dtype) {
    const int64_t row_bytes = kDim * size_of(dtype);
    return {.data = data,
            .dtype = dtype,
            .dim = kDim,
            .row_stride = kHeads * row_bytes,
            .head_stride = row_bytes,
            .element_stride = size_of(dtype)};
  }

  /// Relative, in the 2-norm. The scores are too small to overflow.
  [[nodiscard]] double error_of(int row, int num_keys) const {
    double sums[kDim] = {};
    double total = 0;
    for (int key = 0; key < num_keys; ++key) {
      double score = 0;
      for (int at = 0; at < kDim; ++at) score += q_.at(row, at) * k_.at(key, at);
      const double weight = std::exp(score * kScale);
      total += weight;
      for (int at = 0; at < kDim; ++at) sums[at] += weight * v_.at(key, at);
    }
    double error = 0;
    double size = 0;
    for (int at = 0; at < kDim; ++at) {
      error = std::hypot(error, out_[row * kDim + at] * total - sums[at]);
      size = std::hypot(size, sums[at]);
    }
    return error / size;
  }

  const Routines& target_;
  std::minstd_rand random_;
  Rows q_{kMostTokens * kHeads, random_};
  Rows k_{kKeys, random_};
  Rows v_{kKeys, random_};
  std::vector<float> out_ = std::vector<float>(q_.bytes.size());
  Buffer workspace_;
};

}  // namespace

bool passes_self_check(const Routines& target) {
  const DefaultFloatMode mode;
  SelfCheck check(target);
  return check.is_right(1, kBFloat16Format, Products::kExact) &&
         check.is_right(1, kInt8Format, Products::kExact) &&
         check.is_right(kMostTokens, kBFloat16Format, Products::kExact) &&
         check.is_right(kMostTokens, kInt8Format, Products::kInt8);
}

}  // namespace splitfuse::detail
