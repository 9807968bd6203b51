// llama.cpp's usual masks become positions, and its lists of cells offsets or large pages.

#include "passes.hpp"

#include <ggml.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "scene.hpp"

namespace splitfuse::ggml {
namespace {

using Numbers = std::vector<int64_t>;

Pass only_pass(const SceneOptions& options) {
  std::mt19937 random(1);
  Scene scene = make_scene(options, random);
  std::vector<ggml_fp16_t> entries(scene.mask.size());
  ggml_fp32_to_fp16_row(scene.mask.data(), entries.data(), std::ssize(entries));
  const auto dense = [](void* data, size_t bytes, std::array<int64_t, 4> sizes) {
    Tensor tensor{};
    tensor.data = data;
    for (int axis = 0; axis < 4; bytes *= sizes[axis++]) {
      tensor.ne[axis] = sizes[axis];
      tensor.nb[axis] = bytes;
    }
    return tensor;
  };
  const Tensor mask =
      dense(entries.data(), 2, {scene.num_columns, scene.num_queries, 1, scene.num_slices});
  const Tensor rows = dense(scene.kv_rows.data(), 4, {scene.num_columns, scene.num_slices, 1, 1});
  const std::vector<Pass> passes =
      make_passes({&mask, options.is_unified ? &rows : nullptr, scene.num_queries, scene.num_slices,
                   scene.num_cells},
                  options.is_unified ? 0 : scene.num_cells);
  EXPECT_EQ(passes.size(), 1U);
  return passes.at(0);
}

TEST(Passes, ACausalPromptNeedsNoMaskAndNoPages) {
  const Pass pass = only_pass({.cached = {{100}}, .new_tokens = {70}});
  EXPECT_EQ(pass.q_lens, Numbers{70});
  EXPECT_EQ(pass.kv_lens, Numbers{170});
  EXPECT_FALSE(pass.bias_columns || pass.page_size || pass.window);
}

TEST(Passes, AWindowIsFoundInAnyOrderOfCells) {
  for (const int run_length : {0, 1}) {
    const Pass pass =
        only_pass({.cached = {{100}}, .new_tokens = {70}, .window = 20, .run_length = run_length});
    EXPECT_EQ(pass.kv_lens, Numbers{89});
    EXPECT_EQ(pass.window, 20);
    EXPECT_FALSE(pass.bias_columns);
  }
}

TEST(Passes, StreamsAndUnifiedSlicesMakeOneBatchOfOffsets) {
  const Pass streams = only_pass({.cached = {{30}, {50}}});
  EXPECT_EQ(streams.kv_offsets, (Numbers{0, 512}));
  const Pass unified = only_pass({.cached = {{30}, {50}}, .is_unified = true});
  EXPECT_EQ(unified.kv_offsets, (Numbers{0, 31}));
  EXPECT_FALSE(streams.page_size || unified.page_size);
}

TEST(Passes, SequencesThatShareASliceAreToldApart) {
  const Pass pass = only_pass(
      {.cached = {{30, 50, 0}}, .new_tokens = {1, 1, 40}, .is_unified = true, .run_length = 1});
  EXPECT_EQ(pass.q_lens, (Numbers{1, 1, 40}));
  EXPECT_EQ(pass.kv_lens, (Numbers{31, 51, 40}));
  EXPECT_FALSE(pass.bias_columns);
}

TEST(Passes, RunsOfCellsBecomePages) {
  EXPECT_EQ(only_pass({.cached = {{127}}, .is_unified = true, .run_length = 32}).page_size, 32);
}

TEST(Passes, ADecodeMasksSmallGapsRatherThanTakeSmallPages) {
  const Pass pass =
      only_pass({.cached = {{250}, {240}}, .is_unified = true, .run_length = 128, .num_gaps = 3});
  EXPECT_EQ(pass.page_size, 32);
  EXPECT_EQ(std::ranges::count(pass.is_key, 1), 492);
}

TEST(Passes, ABiasIsCutToTheVisibleColumns) {
  const Pass pass =
      only_pass({.cached = {{100}}, .new_tokens = {5}, .has_alibi = true, .window = 20});
  ASSERT_TRUE(pass.bias_columns);
  EXPECT_EQ(pass.bias_columns->begin, 81);
  EXPECT_EQ(pass.bias_columns->end, 105);
}

TEST(Passes, AMaskWithoutAPatternStays) {
  EXPECT_TRUE(only_pass({.new_tokens = {100}, .is_causal = false, .window = 30}).bias_columns);
}

}  // namespace
}  // namespace splitfuse::ggml
