// Graphs on the real ggml with the plug-in loaded, against float64.

#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <thread>

#include "scene.hpp"

namespace splitfuse::ggml {
namespace {

constexpr int64_t kHeads = 6;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kDim = 64;
constexpr std::array kTypes{GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0,
                            GGML_TYPE_Q4_0};

struct LayerOptions {
  ggml_type key_type = GGML_TYPE_F32;
  ggml_type value_type = GGML_TYPE_F32;
  bool is_latent = false;
  bool has_sinks = false;
  float max_bias = 0;
  float softcap = 0;
};

/// The library's promise for a row.
double tolerance_for(ggml_type type) {
  if (type == GGML_TYPE_F32) return 2e-5;
  return type == GGML_TYPE_F16 ? 0x1p-10 : 0x1p-7;
}

std::vector<float> row_of(const ggml_tensor* tensor, int64_t index1, int64_t index2,
                          int64_t index3) {
  const char* row = static_cast<const char*>(tensor->data) + index1 * tensor->nb[1] +
                    index2 * tensor->nb[2] + index3 * tensor->nb[3];
  std::vector<float> numbers(tensor->ne[0]);
  if (tensor->type == GGML_TYPE_F32) {
    std::memcpy(numbers.data(), row, numbers.size() * sizeof(float));
  } else {
    ggml_get_type_traits(tensor->type)->to_float(row, numbers.data(), tensor->ne[0]);
  }
  return numbers;
}

std::vector<double> expected_row(const ggml_tensor* node, const Scene& scene,
                                 const LayerOptions& options, int64_t slice, int64_t query,
                                 int64_t head) {
  const double steps = head < 4 ? head + 1.0 : head - 4 + 0.5;
  const double slope = std::exp2(-options.max_bias * steps / 4);
  const std::vector<float> q = row_of(node->src[0], query, head, slice);
  std::vector<double> sums(node->ne[0]);
  double total = options.has_sinks ? std::exp(double{row_of(node->src[4], 0, 0, 0)[head]}) : 0;
  for (int64_t column = 0; column < scene.num_columns; ++column) {
    const int64_t cell = scene.cell_of(slice, column);
    if (cell < 0 || std::isinf(scene.entry(slice, query, column))) continue;
    const auto cached = [&](const ggml_tensor* cache) {
      return row_of(cache, cell, head / (kHeads / kKvHeads), slice % cache->ne[3]);
    };
    const std::vector<float> key = cached(node->src[1]);
    const std::vector<float> value = cached(node->src[2]);
    double score = 0;
    for (int64_t channel = 0; channel < kDim; ++channel) score += 0.25 * q[channel] * key[channel];
    if (options.softcap != 0) score = options.softcap * std::tanh(score / options.softcap);
    const double weight = std::exp(score + slope * scene.entry(slice, query, column));
    for (size_t channel = 0; channel < sums.size(); ++channel)
      sums[channel] += weight * value[channel];
    total += weight;
  }
  for (double& sum : sums) sum = total != 0 ? sum / total : 0;
  return sums;
}

void expect_right(const ggml_tensor* node, const Scene& scene, const LayerOptions& options) {
  const double tolerance =
      std::max(tolerance_for(node->src[1]->type), tolerance_for(node->src[2]->type));
  for (int64_t row = 0; row < scene.num_slices * scene.num_queries * kHeads; ++row) {
    const int64_t head = row % kHeads;
    const int64_t query = row / kHeads % scene.num_queries;
    const int64_t slice = row / kHeads / scene.num_queries;
    const std::vector<double> expected = expected_row(node, scene, options, slice, query, head);
    const std::vector<float> actual = row_of(node, head, query, slice);
    double error = 0;
    double norm = 0;
    for (size_t channel = 0; channel < actual.size(); ++channel) {
      error += std::pow(actual[channel] - expected[channel], 2);
      norm += std::pow(expected[channel], 2);
    }
    ASSERT_LE(std::sqrt(error), tolerance * std::sqrt(norm))
        << "slice " << slice << ", query " << query << ", head " << head;
  }
}

/// A graph of layers that share a mask, laid out as in llama.cpp.
class Model {
 public:
  Model(const Scene& scene, std::mt19937& random)
      : scene_(scene),
        random_(random),
        context_(ggml_init({32 << 20, nullptr, false})),
        graph_(ggml_new_graph(context())),
        mask_(new_mask(scene)) {
    if (scene.kv_rows.empty()) return;
    kv_rows_ = ggml_new_tensor_2d(context(), GGML_TYPE_I32, scene.num_columns, scene.num_slices);
    std::ranges::copy(scene.kv_rows, static_cast<int32_t*>(kv_rows_->data));
  }

  ggml_context* context() { return context_.get(); }
  ggml_cgraph* graph() { return graph_; }
  ggml_tensor* mask() { return mask_; }

  ggml_tensor* new_mask(const Scene& scene) {
    ggml_tensor* mask = ggml_new_tensor_4d(context(), GGML_TYPE_F16, scene.num_columns,
                                           scene.num_queries, 1, scene.num_slices);
    ggml_fp32_to_fp16_row(scene.mask.data(), static_cast<ggml_fp16_t*>(mask->data),
                          ggml_nelements(mask));
    return mask;
  }

  ggml_tensor* add_layer(const LayerOptions& options) {
    ggml_tensor* q =
        tokens_first(filled(GGML_TYPE_F32, {kDim, kHeads, scene_.num_queries, scene_.num_slices}));
    ggml_tensor* k = new_cache(options.key_type);
    ggml_tensor* v = options.is_latent ? ggml_view_4d(context(), k, kDim / 2, k->ne[1], k->ne[2],
                                                      k->ne[3], k->nb[1], k->nb[2], k->nb[3], 0)
                                       : new_cache(options.value_type);
    ggml_tensor* node = ggml_flash_attn_ext_rows(context(), q, k, v, mask_, kv_rows_, 0.25F,
                                                 options.max_bias, options.softcap);
    if (options.has_sinks)
      ggml_flash_attn_ext_add_sinks(node, filled(GGML_TYPE_F32, {kHeads, 1, 1, 1}));
    ggml_build_forward_expand(graph_, node);
    return node;
  }

 private:
  ggml_tensor* tokens_first(ggml_tensor* tensor) {
    return ggml_permute(context(), tensor, 0, 2, 1, 3);
  }

  void fill(ggml_tensor* tensor, int64_t first_row, int64_t num_rows) {
    std::vector<float> numbers(num_rows * tensor->ne[0]);
    for (float& number : numbers) number = std::uniform_real_distribution<float>(-1, 1)(random_);
    ggml_quantize_chunk(tensor->type, numbers.data(),
                        static_cast<char*>(tensor->data) + first_row * tensor->nb[1], 0, num_rows,
                        tensor->ne[0], nullptr);
  }

  ggml_tensor* filled(ggml_type type, std::array<int64_t, 4> sizes) {
    ggml_tensor* tensor = ggml_new_tensor(context(), type, 4, sizes.data());
    fill(tensor, 0, ggml_nrows(tensor));
    return tensor;
  }

  /// Cells that no query sees hold NaN.
  ggml_tensor* new_cache(ggml_type type) {
    const int64_t slices = kv_rows_ != nullptr ? 1 : scene_.num_slices;
    ggml_tensor* cache =
        ggml_new_tensor_4d(context(), type, kDim, kKvHeads, scene_.num_cells, slices);
    std::memset(cache->data, 0xFF, ggml_nbytes(cache));
    for (int64_t slice = 0; slice < scene_.num_slices; ++slice) {
      for (int64_t column = 0; column < scene_.num_columns; ++column) {
        bool is_seen = false;
        for (int64_t query = 0; query < scene_.num_queries; ++query)
          is_seen |= !std::isinf(scene_.entry(slice, query, column));
        const int64_t cell = scene_.cell_of(slice, column);
        if (is_seen && cell >= 0)
          fill(cache, (slice % slices * scene_.num_cells + cell) * kKvHeads, kKvHeads);
      }
    }
    return tokens_first(cache);
  }

  const Scene& scene_;
  std::mt19937& random_;
  ggml_context_ptr context_;
  ggml_cgraph* graph_;
  ggml_tensor* mask_;
  ggml_tensor* kv_rows_ = nullptr;
};

class Cpu {
 public:
  explicit Cpu(int num_threads = 1)
      : backend_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)) {
    call("ggml_backend_set_n_threads", num_threads);
    call("ggml_backend_set_abort_callback", &Cpu::after_each_node, static_cast<void*>(this));
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) {
    ggml_backend_reg_t registry =
        ggml_backend_dev_backend_reg(ggml_backend_get_device(backend_.get()));
    reinterpret_cast<void (*)(ggml_backend_t, Arguments...)>(
        ggml_backend_reg_get_proc_address(registry, name))(backend_.get(), arguments...);
  }

  ggml_status compute(Model& model) {
    graph_ = model.graph();
    const ggml_status status = ggml_backend_graph_compute(backend_.get(), graph_);
    EXPECT_EQ(count_relabelled(), 0);
    return status;
  }

  /// The nodes of the last graph that the plug-in took.
  int num_taken = -1;
  bool aborts = false;

 private:
  [[nodiscard]] int count_relabelled() const {
    ggml_tensor** nodes = ggml_graph_nodes(graph_);
    return static_cast<int>(
        std::count_if(nodes, nodes + ggml_graph_n_nodes(graph_),
                      [](const ggml_tensor* node) { return node->op == GGML_OP_CUSTOM; }));
  }

  static bool after_each_node(void* data) {
    auto& cpu = *static_cast<Cpu*>(data);
    cpu.num_taken = cpu.count_relabelled();
    return cpu.aborts;
  }

  ggml_backend_ptr backend_;
  ggml_cgraph* graph_ = nullptr;
};

void check_random_models(Cpu& cpu, int first_seed, int count) {
  for (int seed = first_seed; seed < first_seed + count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Scene scene = random_scene(random);
    Model model(scene, random);
    const LayerOptions plain;
    const LayerOptions varied{.key_type = kTypes[random() % 5],
                              .value_type = kTypes[random() % 5],
                              .is_latent = random() % 4 == 0,
                              .has_sinks = random() % 2 == 0,
                              .max_bias = random() % 2 == 0 ? 8.0F : 0,
                              .softcap = random() % 2 == 0 ? 1.5F : 0};
    const ggml_tensor* first = model.add_layer(plain);
    const ggml_tensor* second = model.add_layer(varied);
    ASSERT_EQ(cpu.compute(model), GGML_STATUS_SUCCESS);
    EXPECT_EQ(cpu.num_taken, 2);
    expect_right(first, scene, plain);
    expect_right(second, scene, varied);
  }
}

TEST(Graphs, AgreeWithFloat64) {
  Cpu cpu;
  check_random_models(cpu, 0, 600);
}

TEST(Graphs, DecodeAcrossGaps) {
  Cpu cpu;
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    const Scene scene = make_scene({.cached = {{240 + round}, {240}},
                                    .is_unified = round % 2 == 0,
                                    .run_length = 128,
                                    .num_gaps = 3},
                                   random);
    Model model(scene, random);
    const ggml_tensor* node = model.add_layer({});
    ASSERT_EQ(cpu.compute(model), GGML_STATUS_SUCCESS);
    expect_right(node, scene, {});
  }
}

TEST(Graphs, OfSeveralBackendsRunAtOnce) {
  std::vector<std::jthread> threads;
  for (const int number : {1, 2}) {
    threads.emplace_back([number] {
      Cpu cpu(number);
      check_random_models(cpu, 1000 * number, 20);
    });
  }
}

class Graph : public testing::Test {
 protected:
  std::mt19937 random_{1};
  Scene scene_ = make_scene({.cached = {{300}}, .new_tokens = {160}, .is_unified = true}, random_);
  Scene narrower_ = make_scene(
      {.cached = {{300}}, .new_tokens = {160}, .is_unified = true, .window = 9}, random_);
  Model model_{scene_, random_};
  Cpu cpu_;
};

TEST_F(Graph, HasTheSameBitsOnAnyNumberOfThreads) {
  const ggml_tensor* node =
      model_.add_layer({.key_type = GGML_TYPE_F16, .value_type = GGML_TYPE_F16});
  const auto result_on = [&](int num_threads) {
    std::memset(node->data, 0xFF, ggml_nbytes(node));
    EXPECT_EQ(Cpu(num_threads).compute(model_), GGML_STATUS_SUCCESS);
    return std::string(static_cast<const char*>(node->data), ggml_nbytes(node));
  };
  const std::string alone = result_on(1);
  for (const int num_threads : {2, 5}) EXPECT_TRUE(result_on(num_threads) == alone) << num_threads;
}

TEST_F(Graph, SeesAMaskThatIsRefilledBetweenRuns) {
  const ggml_tensor* node = model_.add_layer({});
  ASSERT_EQ(cpu_.compute(model_), GGML_STATUS_SUCCESS);
  std::memcpy(model_.mask()->data, model_.new_mask(narrower_)->data, ggml_nbytes(model_.mask()));
  ASSERT_EQ(cpu_.compute(model_), GGML_STATUS_SUCCESS);
  expect_right(node, narrower_, {});
}

TEST_F(Graph, SeesAMaskThatIsWrittenBetweenLayers) {
  const ggml_tensor* first = model_.add_layer({});
  ggml_build_forward_expand(model_.graph(),
                            ggml_cpy(model_.context(), model_.new_mask(narrower_), model_.mask()));
  const ggml_tensor* second = model_.add_layer({});
  ASSERT_EQ(cpu_.compute(model_), GGML_STATUS_SUCCESS);
  expect_right(first, scene_, {});
  expect_right(second, narrower_, {});
}

TEST_F(Graph, LeavesToGgmlWhatItDoesNotKnow) {
  model_.add_layer({.key_type = GGML_TYPE_Q5_0});
  model_.add_layer({.softcap = -2});
  model_.add_layer({})->op_params[5] = 1;
  model_.add_layer({})->src[6] = model_.mask();
  const ggml_tensor* known = model_.add_layer({});
  ASSERT_EQ(cpu_.compute(model_), GGML_STATUS_SUCCESS);
  EXPECT_EQ(cpu_.num_taken, 1);
  expect_right(known, scene_, {});
}

TEST_F(Graph, LeavesAReferenceBackendAlone) {
  model_.add_layer({});
  cpu_.call("ggml_backend_cpu_set_use_ref", true);
  ASSERT_EQ(cpu_.compute(model_), GGML_STATUS_SUCCESS);
  EXPECT_EQ(cpu_.num_taken, 0);
}

TEST_F(Graph, CanBeAborted) {
  model_.add_layer({});
  model_.add_layer({});
  cpu_.aborts = true;
  EXPECT_EQ(cpu_.compute(model_), GGML_STATUS_ABORTED);
}

TEST_F(Graph, FailsOnACellOutsideTheCache) {
  const ggml_tensor* node = model_.add_layer({});
  int32_t& cell = static_cast<int32_t*>(node->src[5]->data)[3];
  cell = 512;
  testing::internal::CaptureStderr();
  EXPECT_EQ(cpu_.compute(model_), GGML_STATUS_FAILED);
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "splitfuse: attention failed: kv_rows holds 512, but the cache has 512 cells\n");
  cell = 3;
  ASSERT_EQ(cpu_.compute(model_), GGML_STATUS_SUCCESS);
  expect_right(node, scene_, {});
}

}  // namespace
}  // namespace splitfuse::ggml

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (argc != 3) return std::fputs("usage: plugin_tests CPU_BACKEND PLUGIN\n", stderr), 2;
  if (ggml_backend_load(argv[1]) == nullptr || ggml_backend_load(argv[2]) == nullptr) return 1;
  return RUN_ALL_TESTS();
}
