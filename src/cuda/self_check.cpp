#include "cuda/self_check.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "splitfuse/plan.hpp"

namespace splitfuse::detail::cuda {
namespace {

// A decode whose keys are split, a prefill of two items, and a padding row.
constexpr std::array<int32_t, 2> kQLens{1, 40};
constexpr std::array<int32_t, 2> kKvLens{530, 100};
constexpr int64_t kTokens = 42;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kQHeads = 4;
constexpr int64_t kSinks = 3;
constexpr int64_t kPageSize = 48;
constexpr int64_t kPagesEach = 12;
constexpr int64_t kSlots = 2 * kPagesEach * kPageSize;

/// Numbers from -2 to 2, with a copy on the GPU.
class Numbers {
 public:
  Numbers(DType dtype, std::initializer_list<int64_t> shape, std::minstd_rand& random)
      : bits_(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies())),
        view_(bits_.data(), dtype, shape) {
    std::uniform_real_distribution<float> uniform(-2, 2);
    for (size_t index = 0; index < bits_.size(); ++index) set(index, uniform(random));
  }

  void set(size_t index, float number) {
    bits_[index] = view_.dtype == DType::kBFloat16 ? BFloat16(number).bits : Float16(number).bits;
  }

  ConstView on(Device device, const Queue& queue) {
    if (device.is_cpu()) return view_;
    const int64_t num_bytes = std::ssize(bits_) * size_of(view_.dtype);
    on_gpu_ = runtime::allocate(num_bytes);
    runtime::copy(on_gpu_.get(), bits_.data(), num_bytes, queue.stream());
    ConstView copy = view_.on(device);
    copy.data = on_gpu_.get();
    return copy;
  }

 private:
  std::vector<uint16_t> bits_;
  ConstView view_;
  std::shared_ptr<std::byte> on_gpu_;
};

/// Each row's channels, and then its LSE.
std::vector<float> attend_on(Device device, const Queue& queue, DType dtype, int64_t dim) {
  std::minstd_rand random;
  Numbers q(dtype, {kTokens, kQHeads, dim}, random);
  Numbers k(dtype, {kSlots, kKvHeads, dim}, random);
  Numbers v(dtype, {kSlots, kKvHeads, dim}, random);
  Numbers sinks(dtype, {kSinks, kKvHeads, dim}, random);
  Numbers logits(dtype, {kQHeads}, random);
  Numbers slopes(dtype, {kQHeads}, random);
  for (int head = 0; head < kQHeads; ++head) slopes.set(head, 0.002F * static_cast<float>(head));
  // Only the prefill's last token sees this value.
  v.set((kSlots / 2 + kKvLens[1] - 1) * kKvHeads * dim, std::numeric_limits<float>::quiet_NaN());

  std::array<int32_t, 2 * kPagesEach> pages{};
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::vector<int64_t> slots(kSlots);
  for (int64_t key = 0; key < kSlots; ++key) {
    slots[key] = pages[key / kPageSize] * kPageSize + key % kPageSize;
  }
  KVCache cache(pages.size(), kPageSize, kKvHeads, dim, dtype, {.device = device});
  cache.write(k.on(device, queue), v.on(device, queue), slots);

  std::vector<float> results(kTokens * kQHeads * (dim + 1));
  const auto num_bytes = static_cast<int64_t>(results.size() * sizeof(float));
  const auto on_gpu = device.is_cpu() ? nullptr : runtime::allocate(num_bytes);
  float* first = on_gpu ? reinterpret_cast<float*>(on_gpu.get()) : results.data();
  const int64_t token_stride = kQHeads * (dim + 1);
  const ConstView sink_rows = sinks.on(device, queue);
  attention(q.on(device, queue), cache,
            {.q_lens = kQLens, .kv_lens = kKvLens, .page_table = {pages.data(), {2, kPagesEach}}},
            View(first, {kTokens, kQHeads, dim}, {token_stride, dim + 1, 1}).on(device),
            {.window = 520},
            {.softcap = 20,
             .alibi_slopes = slopes.on(device, queue),
             .sink_keys = sink_rows,
             .sink_values = sink_rows,
             .sink_logits = logits.on(device, queue),
             .lse = View(first + dim, {kTokens, kQHeads}, {token_stride, dim + 1}).on(device)});
  if (on_gpu) {
    runtime::copy(results.data(), first, num_bytes, queue.stream());
    runtime::synchronize(queue.stream());
  }
  return results;
}

bool rows_agree(const float* got, const float* wanted, int64_t dim, double tolerance) {
  double error = 0;
  double size = 0;
  for (int64_t channel = 0; channel < dim; ++channel) {
    if (std::isnan(wanted[channel]) && std::isnan(got[channel])) continue;
    error += std::pow(got[channel] - wanted[channel], 2);
    size += std::pow(wanted[channel], 2);
  }
  const bool lse_agrees = got[dim] == wanted[dim] || std::abs(got[dim] - wanted[dim]) <= tolerance;
  return lse_agrees && error <= tolerance * tolerance * size;
}

}  // namespace

std::string self_check(const Queue& queue, Device gpu) {
  for (const DType dtype : kElementTypes) {
    // Each side may use up the promise.
    const double tolerance = 2 * (dtype == DType::kBFloat16 ? 0x1p-7 : 0x1p-10);
    for (const int dim : kHeadDims) {
      const std::vector<float> got = attend_on(gpu, queue, dtype, dim);
      const std::vector<float> wanted = attend_on(Device(), queue, dtype, dim);
      for (int64_t row = 0; row < kTokens * kQHeads; ++row) {
        if (rows_agree(&got[row * (dim + 1)], &wanted[row * (dim + 1)], dim, tolerance)) continue;
        return format("token {}, head {} differs from the CPU's in {} at head_dim {}",
                      row / kQHeads, row % kQHeads, dtype, dim);
      }
    }
  }
  return {};
}

}  // namespace splitfuse::detail::cuda
