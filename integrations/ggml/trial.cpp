#include "trial.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "graph_runner.hpp"

namespace splitfuse::ggml {
namespace {

constexpr int64_t kDim = 32;
constexpr int64_t kQueries = 2;
constexpr int64_t kHeads = 6;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kCells = 8;
constexpr int64_t kSlices = 2;
/// Older releases want a mask's rows padded to this.
constexpr int64_t kMaskRows = 64;
/// The bound of ggml's own tests, on the squared error over the squared result.
constexpr double kMaxError = 5e-4;

struct Case {
  Type key_type;
  Type value_type;
  int64_t mask_heads;
  bool has_kv_rows;
};

class Trial {
 public:
  Trial(const Host& host, const Case& tried) : host_(host), context_(host.new_context(128 << 10)) {
    const int64_t cache_slices = tried.has_kv_rows ? 1 : kSlices;
    Tensor* q = random(kF32, {kDim, kQueries, kHeads, kSlices});
    Tensor* k = random(tried.key_type, {kDim, kCells, kKvHeads, cache_slices});
    Tensor* v = random(tried.value_type, {kDim, kCells, kKvHeads, cache_slices});
    Tensor* mask = random(kF16, {kCells, kMaskRows, tried.mask_heads, kSlices}, /*hidden_every=*/5);
    constexpr float kScale = 0.2F, kMaxBias = 2, kSoftcap = 2;
    node_ = tried.has_kv_rows
                ? host.flash_attn_ext_rows(context_.get(), q, k, v, mask, shuffled_rows(), kScale,
                                           kMaxBias, kSoftcap)
                : host.flash_attn_ext(context_.get(), q, k, v, mask, kScale, kMaxBias, kSoftcap);
    host.flash_attn_ext_add_sinks(node_, random(kF32, {kHeads, 1, 1, 1}));
    graph_ = host.new_graph_custom(context_.get(), 16, false);
    host.build_forward_expand(graph_, node_);
  }

  bool agrees(Backend* backend) {
    const std::span out(static_cast<float*>(node_->data), kDim * kHeads * kQueries * kSlices);
    const ComputeGraph compute = host_.backend_graph_compute_async;  // The CPU's is synchronous.
    if (compute(backend, graph_) != kSuccess) return false;
    const std::vector<float> expected(out.begin(), out.end());
    std::ranges::fill(out, NAN);

    CallCounts counts;
    const Status status = GraphRunner(host_, compute, counts).run(backend, graph_);
    double error = 0;
    double norm = 0;
    for (size_t index = 0; index < out.size(); ++index) {
      error += std::pow(out[index] - expected[index], 2);
      norm += std::pow(expected[index], 2);
    }
    return status == kSuccess && counts.served == 1 && error < kMaxError * norm;
  }

 private:
  Tensor* random(Type type, std::array<int64_t, 4> sizes, size_t hidden_every = 0) {
    const int64_t num_rows = sizes[1] * sizes[2] * sizes[3];
    std::vector<float> numbers(sizes[0] * num_rows);
    for (float& number : numbers) number = static_cast<float>(generator_() % 4001) / 1000 - 2;
    for (size_t index = 0; hidden_every != 0 && index < numbers.size(); index += hidden_every) {
      numbers[index] = -INFINITY;
    }
    Tensor* tensor =
        host_.new_tensor_4d(context_.get(), type, sizes[0], sizes[1], sizes[2], sizes[3]);
    host_.quantize_chunk(type, numbers.data(), tensor->data, 0, num_rows, sizes[0], nullptr);
    return tensor;
  }

  Tensor* shuffled_rows() {
    Tensor* rows = host_.new_tensor_4d(context_.get(), kI32, kCells, kSlices, 1, 1);
    for (int32_t index = 0; index < kCells * kSlices; ++index) {
      static_cast<int32_t*>(rows->data)[index] = (3 * index + index / kCells) % kCells;
    }
    return rows;
  }

  const Host& host_;
  OwnedContext context_;
  std::minstd_rand generator_;
  Tensor* node_ = nullptr;
  Graph* graph_ = nullptr;
};

}  // namespace

void run_trial(const Host& host) {
  const std::unique_ptr<Backend, FreeBackend> backend(host.backend_dev_init(host.cpu, nullptr),
                                                      host.backend_free);
  const auto set_threads = reinterpret_cast<void (*)(Backend*, int)>(
      host.backend_reg_get_proc_address(host.cpu_registry, "ggml_backend_set_n_threads"));
  if (backend == nullptr || set_threads == nullptr) {
    throw std::runtime_error("ggml's CPU backend cannot be tried");
  }
  set_threads(backend.get(), 1);

  const bool has_kv_rows = host.flash_attn_ext_rows != nullptr;
  for (const Case& tried : {Case{kF16, kF16, 2, false}, Case{kBF16, kF32, 1, has_kv_rows},
                            Case{kQ8_0, kQ4_0, kHeads, false}}) {
    if (Trial(host, tried).agrees(backend.get())) continue;
    throw std::runtime_error(std::string("ggml's attention on ") + host.type_name(tried.key_type) +
                             " keys gives other results than expected");
  }
}

}  // namespace splitfuse::ggml
