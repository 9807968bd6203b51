#include "scene.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace splitfuse::ggml {
namespace {

constexpr int kNumCells = 512;

struct Token {
  int sequence = -1;
  int position = 0;
};

/// The free cells, last to be used first.
std::vector<int32_t> free_cells(const SceneOptions& options, std::mt19937& random) {
  const int length = options.run_length != 0 ? options.run_length : kNumCells;
  std::vector<int32_t> runs(kNumCells / length);
  std::iota(runs.begin(), runs.end(), 0);
  std::shuffle(runs.begin(), runs.end(), random);
  std::vector<int32_t> cells;
  for (const int32_t run : runs) {
    for (int index = length - 1; index >= 0; --index) cells.push_back(run * length + index);
  }
  for (int gap = 0; gap < options.num_gaps; ++gap) cells.erase(cells.end() - 2 - random() % 200);
  return cells;
}

float entry_for(const SceneOptions& options, Token query, Token key) {
  const int distance = query.position - key.position;
  const bool is_hidden = key.sequence != query.sequence || (options.is_causal && distance < 0) ||
                         (options.window != 0 && std::abs(distance) >= options.window);
  if (is_hidden) return -INFINITY;
  return options.has_alibi ? -static_cast<float>(std::abs(distance)) : 0;
}

}  // namespace

Scene make_scene(const SceneOptions& options, std::mt19937& random) {
  Scene scene{.num_cells = kNumCells,
              .num_columns = kNumCells,
              .num_queries = std::reduce(options.new_tokens.begin(), options.new_tokens.end()),
              .num_slices = std::ssize(options.cached)};
  std::vector<int32_t> unused;
  for (const std::vector<int>& cached : options.cached) {
    if (unused.empty() || !options.is_unified) unused = free_cells(options, random);
    std::vector<Token> cells(kNumCells);
    std::vector<Token> queries;
    for (int sequence = 0; sequence < std::ssize(cached); ++sequence) {
      for (int position = 0; position < cached[sequence] + options.new_tokens[sequence];
           ++position) {
        cells[unused.back()] = {sequence, position};
        unused.pop_back();
        if (position >= cached[sequence]) queries.push_back({sequence, position});
      }
    }
    if (options.is_unified) {
      for (int32_t cell = 0; cell < kNumCells; ++cell) {
        if (cells[cell].sequence >= 0) scene.kv_rows.push_back(cell);
      }
      scene.kv_rows.resize((scene.kv_rows.size() + kNumCells - 1) / kNumCells * kNumCells, -1);
      std::erase_if(cells, [](Token token) { return token.sequence < 0; });
      cells.resize(kNumCells);
    }
    for (const Token query : queries) {
      for (const Token key : cells) scene.mask.push_back(entry_for(options, query, key));
    }
  }
  return scene;
}

Scene random_scene(std::mt19937& random) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  SceneOptions options{.cached = {},
                       .new_tokens = {},
                       .is_unified = below(2) == 0,
                       .is_causal = below(5) != 0,
                       .has_alibi = below(6) == 0,
                       .window = below(2) * (1 + below(30)),
                       .run_length = below(2) << below(6)};
  options.new_tokens.resize(1 + below(3));
  for (int& count : options.new_tokens) count = 1 + below(2) * below(20);
  options.cached.assign(1 + below(3), options.new_tokens);
  for (std::vector<int>& slice : options.cached) {
    for (int& count : slice) count = below(3) * below(18);
  }

  Scene scene = make_scene(options, random);
  for (int flips = below(2) * below(4); flips > 0; --flips) {
    const int64_t row = below(static_cast<int>(scene.num_slices * scene.num_queries));
    float& entry = scene.mask[row * scene.num_columns + below(48)];
    entry = std::isinf(entry) ? 0 : -INFINITY;
  }
  if (below(8) == 0) std::fill_n(scene.mask.begin(), scene.num_columns, -INFINITY);
  if (options.is_unified && below(8) == 0) scene.kv_rows[below(8)] = -1;
  return scene;
}

}  // namespace splitfuse::ggml
