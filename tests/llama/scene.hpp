#pragma once

// Masks as llama.cpp makes them. test-backend-ops has only random ones, which never become
// positions.

#include <cstdint>
#include <random>
#include <vector>

namespace splitfuse::ggml {

/// What a step's queries see.
struct Scene {
  int64_t num_cells = 0;
  int64_t num_columns = 0;
  int64_t num_queries = 0;
  int64_t num_slices = 1;
  std::vector<float> mask{};       ///< [slices, queries, columns]
  std::vector<int32_t> kv_rows{};  ///< [slices, columns], or empty if each slice has its own cells.

  [[nodiscard]] float entry(int64_t slice, int64_t query, int64_t column) const {
    return mask[(slice * num_queries + query) * num_columns + column];
  }
  [[nodiscard]] int64_t cell_of(int64_t slice, int64_t column) const {
    return kv_rows.empty() ? column : kv_rows[slice * num_columns + column];
  }
};

struct SceneOptions {
  /// For each slice, for each of its sequences: the tokens that were cached before this step.
  std::vector<std::vector<int>> cached{{0}};
  /// The new tokens of each sequence of a slice.
  std::vector<int> new_tokens{1};
  bool is_unified = false;
  bool is_causal = true;
  bool has_alibi = false;
  int window = 0;
  /// Cells are dealt in shuffled runs of this many, as after much reuse. 0 leaves them in order.
  int run_length = 0;
  /// Single cells that other sequences hold.
  int num_gaps = 0;
};

Scene make_scene(const SceneOptions& options, std::mt19937& random);
/// Of any options, and now and then with a few entries flipped, so that it is almost regular.
Scene random_scene(std::mt19937& random);

}  // namespace splitfuse::ggml
