#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "splitfuse/splitfuse.hpp"
#include "support/formats.hpp"
#include "support/random.hpp"

namespace splitfuse::test {

/// The sizes and options of a test case. `Case` makes the arrays.
struct Recipe {
  enum class Storage : uint8_t { kWrapped, kOwned, kUnpaged, kPacked };
  enum class Scales : uint8_t { kDynamic, kStatic, kStaticWithOffsets };
  enum class Numbers : uint8_t { kNormal, kOutlierChannels, kPeakedScores };

  struct Request {
    int64_t q_len = 1;
    int64_t kv_len = 1;
    uint64_t seed = 0;  ///< Decides the request's numbers, wherever it stands in the batch.
    int64_t q_start = 0;
    int64_t kv_offset = 0;
    bool causal = true;
    int64_t shared_pages = 0;  ///< Leading pages taken from an earlier request.
  };

  std::vector<Request> requests{};
  uint64_t layer_seed = 0;      ///< Decides the numbers that requests have in common.
  uint64_t placement_seed = 0;  ///< Decides where pages lie.

  DType q_type = DType::kFloat32;
  DType cache_type = DType::kFloat32;
  int64_t num_kv_heads = 1;
  int64_t group = 1;
  int64_t head_dim = 64;
  int64_t value_dim = 64;
  int64_t page_size = 16;
  Storage storage = Storage::kWrapped;
  Layout layout = Layout::kHND;
  Scales scales = Scales::kDynamic;
  Numbers numbers = Numbers::kNormal;
  int64_t key_rope_dim = 0;
  int64_t q_rope_dim = 0;
  bool values_in_keys = false;
  bool strided = false;
  bool four_axes = false;
  bool float32_out = false;
  bool lse = true;
  int64_t padding = 0;

  bool causal = true;
  bool causal_per_request = false;
  bool q_starts = false;
  bool kv_offsets = false;
  bool tree = false;
  Shard shard{};
  Window window{};
  bool new_keys = false;
  bool share_prefixes = false;
  bool capacity = false;

  std::optional<float> scale{};
  std::optional<float> softcap{};
  bool alibi = false;
  int64_t num_sinks = 0;
  bool sink_logits = false;
  int mask_axes = 0;
  int bias_axes = 0;
  std::optional<int64_t> num_selected{};  ///< Entries of `selected` for each token.
  int64_t selected_block = 1;
  float skip_mass = 0;
  Products products = Products::kExact;
  int threads = 1;
  std::optional<Formats> formats{};  ///< Then `cache_type` only stands for their promise.
};

/// Draws every option at once. The oracle then takes at most about `budget` multiplications.
Recipe draw_recipe(Random& random, int64_t budget);

/// Moves a recipe to any pair of formats, with sizes that fit them.
void draw_formats(Recipe& recipe, Random random);

/// Moves a recipe to few rows that see most keys as they are, which may go in slices.
void draw_plain_decodes(Recipe& recipe, Random random);

/// Adds `selected`.
void draw_selection(Recipe& recipe, Random random);

/// Both move a recipe to sizes and numbers at which their approximation does much of the work.
void draw_int8_products(Recipe& recipe, Random random);
void draw_skipping(Recipe& recipe, Random random);

/// The sizes, and the options that are set.
std::string describe(const Recipe& recipe);

}  // namespace splitfuse::test
