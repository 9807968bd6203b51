#include "support/recipe.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

namespace splitfuse::test {
namespace {

using Storage = Recipe::Storage;

/// Mostly the sizes of real models, and often one that fills no vector.
int64_t draw_dim(Random& random) {
  if (random.one_in(3)) return random.between(1, 140);
  if (random.one_in(12)) return random.one_in(3) ? 1024 : random.between(141, 1024);
  return random.pick({16, 32, 64, 64, 80, 96, 128, 128, 192, 256, 576});
}

void draw_arrays(Recipe& recipe, Random& random) {
  using enum DType;
  recipe.cache_type = random.pick({kFloat32, kBFloat16, kBFloat16, kFloat16, kInt8, kInt8});
  recipe.q_type = random.pick({kFloat32, kBFloat16, kFloat16});
  if (recipe.cache_type != kInt8 && random.one_in(2)) recipe.q_type = recipe.cache_type;
  recipe.scales = static_cast<Recipe::Scales>(random.between(0, 2));
  recipe.numbers = static_cast<Recipe::Numbers>(random.pick({0, 0, 0, 0, 1, 2}));
  recipe.num_kv_heads = random.pick({1, 1, 2, 2, 3, 4, 8});
  recipe.group = random.pick({1, 1, 2, 3, 4, 5, 7, 8, 16, 33, 128});
  recipe.head_dim = draw_dim(random);
  recipe.value_dim = random.one_in(3) ? draw_dim(random) : recipe.head_dim;
  recipe.page_size = random.one_in(3) ? random.between(1, 70) : random.pick({16, 1, 32, 128});
  recipe.storage = static_cast<Storage>(random.pick({0, 0, 0, 0, 1, 1, 2, 3}));
  recipe.layout = random.pick({Layout::kHND, Layout::kNHD});
  if (recipe.head_dim > 1 && recipe.storage != Storage::kOwned && random.one_in(6)) {
    recipe.key_rope_dim = random.between(1, recipe.head_dim - 1);
  }
  if (recipe.head_dim > 1 && random.one_in(6)) {
    recipe.q_rope_dim = random.between(1, recipe.head_dim - 1);
  }
  recipe.values_in_keys = random.one_in(7);
  if (recipe.values_in_keys) {
    recipe.value_dim = std::min(recipe.value_dim, recipe.head_dim - recipe.key_rope_dim);
  }
  recipe.strided = random.one_in(2);
  recipe.four_axes = random.one_in(5);
  recipe.float32_out = random.one_in(3);
  recipe.lse = !random.one_in(5);
  recipe.padding = random.one_in(3) ? random.between(1, 5) : 0;
}

Window draw_window(Random& random, bool all_causal) {
  const auto reach = [&] { return random.between(1, random.pick({20, 4, 200, 3000})); };
  const auto side = [&]() -> std::optional<int64_t> {
    if (random.one_in(4)) return std::nullopt;
    return random.one_in(6) ? -random.between(0, 5) : reach();
  };
  if (!random.one_in(2)) return {};
  if (all_causal && !random.one_in(3)) return reach();
  const std::optional<int64_t> left = side();
  const std::optional<int64_t> right = side();
  if (left && right && *left + *right < 0) return {left, -*left};
  return {left, right};
}

void draw_options(Recipe& recipe, Random& random) {
  recipe.tree = random.one_in(6);
  recipe.causal = recipe.tree || !random.one_in(5);
  recipe.causal_per_request = random.one_in(6);
  recipe.q_starts = !recipe.tree && random.one_in(6);
  recipe.kv_offsets = random.one_in(5);
  if (random.one_in(5)) {
    recipe.shard.count = random.between(2, 5);
    recipe.shard.index = random.between(0, recipe.shard.count - 1);
    recipe.shard.interleave = random.pick({1, 2, 7, 16, 128});
  }
  recipe.window = draw_window(random, recipe.causal && !recipe.causal_per_request);
  recipe.new_keys = random.one_in(5);
  recipe.share_prefixes = random.one_in(4);
  recipe.capacity = random.one_in(4);
  if (random.one_in(3)) recipe.scale = random.uniform(0.2, 1.3) / std::sqrt(recipe.head_dim);
  if (random.one_in(4)) recipe.softcap = random.pick({50.0F, 30.0F, 5.0F, 0.7F});
  recipe.alibi = random.one_in(4);
  recipe.num_sinks = random.one_in(4) ? random.between(1, random.pick({4, 140})) : 0;
  recipe.sink_logits = random.one_in(4);
  recipe.mask_axes = random.one_in(5) ? random.pick({2, 3, 4}) : 0;
  recipe.bias_axes = random.one_in(5) ? random.pick({2, 3, 4}) : 0;
  recipe.threads = random.pick({1, 2, 2, 3, 5});
}

Recipe::Request draw_request(const Recipe& recipe, Random& random, int64_t longest) {
  Recipe::Request request;
  request.seed = random.bits();
  request.q_len = random.one_in(3) ? 1 : random.between(0, random.pick({4, 9, 40, 150, 600}));
  const int64_t cached = random.one_in(5) ? 0 : random.between(0, longest);
  request.kv_len = cached + request.q_len;
  if (!recipe.tree && !recipe.new_keys && random.one_in(8)) {
    request.kv_len = random.one_in(3) ? 0 : random.between(0, request.q_len);
  }
  request.q_start = random.between(-request.q_len - 2, request.kv_len + 5);
  request.kv_offset = random.between(0, 2 * recipe.page_size);
  if (recipe.share_prefixes && !random.one_in(4)) request.kv_offset = 3;
  request.causal = recipe.tree || !random.one_in(2);
  if (recipe.share_prefixes ? !random.one_in(5) : random.one_in(8)) {
    request.shared_pages = random.between(1, longest / recipe.page_size + 2);
  }
  return request;
}

/// The fastest products take only whole tiles and plain sizes, which a free draw seldom gives.
void favour_whole_tiles(Recipe& recipe, Random random) {
  if (recipe.cache_type != DType::kInt8) recipe.cache_type = DType::kBFloat16;
  if (!random.one_in(4)) recipe.mask_axes = recipe.bias_axes = 0;
  const bool has_few_rows = random.one_in(2);
  recipe.num_kv_heads = has_few_rows ? random.between(1, 3) : 1;
  recipe.group = has_few_rows ? random.between(1, 8) : random.pick({4, 7, 16, 32});
  recipe.value_dim = has_few_rows ? random.pick({32, 48, 64}) : random.pick({32, 40, 64});
  recipe.key_rope_dim = has_few_rows ? 0 : std::min<int64_t>(recipe.key_rope_dim, 9);
  recipe.head_dim = recipe.value_dim + recipe.key_rope_dim + random.pick({0, 0, 16, 5});
  if (has_few_rows && !random.one_in(4)) recipe.scales = Recipe::Scales::kDynamic;
  recipe.q_rope_dim = std::min(recipe.q_rope_dim, recipe.head_dim - 1);
  recipe.requests.resize(std::min<size_t>(recipe.requests.size(), 2));
  for (Recipe::Request& request : recipe.requests) {
    request.q_len =
        has_few_rows ? random.pick({1, 1, 2, 3}) : random.between(13, 200) / recipe.group;
    request.kv_len = request.q_len + random.between(100, has_few_rows ? 600 : 280);
  }
}

int64_t cost_of(const Recipe& recipe) {
  constexpr int64_t kPerScore = 40;   // An exp and the look-ups, in multiplications.
  constexpr int64_t kPerNumber = 40;  // Drawing it, storing it and reading it back.
  const int64_t dims = recipe.head_dim + recipe.value_dim;
  int64_t cost = 0;
  for (const Recipe::Request& request : recipe.requests) {
    const int64_t rows = request.q_len * recipe.group;
    const int64_t keys = request.kv_len + recipe.num_sinks;
    cost += rows * keys * (dims + kPerScore) + (rows + keys) * dims * kPerNumber;
  }
  return cost * recipe.num_kv_heads;
}

/// Halves one size after another, chosen at random so that any one of them may stay large.
void shrink(Recipe& recipe, Random random, int64_t budget) {
  const auto halve = [](int64_t& size) { size = (size + 1) / 2; };
  const int64_t spared = random.between(0, 3);
  for (int round = 0; round < 300 && cost_of(recipe) > budget; ++round) {
    Recipe::Request& request = recipe.requests[random.between(0, std::ssize(recipe.requests) - 1)];
    const int64_t choice = random.between(0, 5);
    if (choice == spared && round < 40) continue;
    if (choice == 0 && request.kv_len > request.q_len) {
      request.kv_len = (request.kv_len + request.q_len) / 2;
      request.q_start /= 2;
    } else if (choice == 1) {
      request.kv_len -= std::min(request.kv_len, request.q_len / 2);
      halve(request.q_len);
    } else if (choice == 2 && random.one_in(3)) {
      halve(recipe.head_dim);
      halve(recipe.value_dim);
      recipe.key_rope_dim /= 2;
      recipe.q_rope_dim /= 2;
      if (recipe.values_in_keys) {
        recipe.value_dim = std::min(recipe.value_dim, recipe.head_dim - recipe.key_rope_dim);
      }
    } else if (choice == 3) {
      halve(recipe.group);
    } else if (choice == 4) {
      halve(recipe.num_kv_heads);
    } else if (choice == 5 && round > 40) {
      halve(recipe.num_sinks);
    }
  }
}

std::string describe(std::optional<int64_t> side) { return side ? std::to_string(*side) : "open"; }

}  // namespace

Recipe draw_recipe(Random& random, int64_t budget) {
  Recipe recipe;
  draw_arrays(recipe, random);
  draw_options(recipe, random);
  const int64_t longest = random.pick({40, 10, 150, 150, 600, 2500, 9000});
  int64_t num_requests = random.between(recipe.share_prefixes ? 2 : 1, longest > 600 ? 3 : 6);
  if (random.one_in(25)) num_requests = random.between(0, 1) * 40;
  for (int64_t index = 0; index < num_requests; ++index) {
    recipe.requests.push_back(draw_request(recipe, random, num_requests < 40 ? longest : 100));
  }
  recipe.layer_seed = random.between(0, 0xFFFF);
  recipe.placement_seed = random.between(0, 0xFFFF);
  if (recipe.layer_seed % 6 == 5) favour_whole_tiles(recipe, Random(recipe.placement_seed));
  shrink(recipe, Random(recipe.layer_seed), budget);
  return recipe;
}

void draw_formats(Recipe& recipe, Random random) {
  const Formats& formats = recipe.formats.emplace(Formats::draw(random, recipe.values_in_keys));
  if (random.one_in(2)) {  // A decode over whole tiles, where most formats have their own products.
    recipe.head_dim = random.pick({32, 64, 80, 96, 128});
    recipe.value_dim = random.pick<int64_t>({recipe.head_dim, recipe.head_dim, 32});
    recipe.key_rope_dim = recipe.q_rope_dim = 0;
    recipe.num_kv_heads = random.between(1, 2);
    recipe.group = random.between(1, 8);
    recipe.requests.resize(std::min<size_t>(recipe.requests.size(), 2));
    for (Recipe::Request& request : recipe.requests) {
      request.q_len = random.pick({1, 1, 2, 3});
      request.kv_len = request.q_len + random.between(100, 500);
    }
  }
  recipe.storage = Storage::kOwned;
  recipe.cache_type = formats.promise();
  recipe.head_dim = formats.keys.whole_blocks(recipe.head_dim);
  recipe.key_rope_dim -= recipe.key_rope_dim % formats.keys.block_channels;
  recipe.value_dim = formats.values.whole_blocks(recipe.value_dim);
}

void draw_plain_decodes(Recipe& recipe, Random random) {
  using enum DType;
  recipe.cache_type = random.pick({kFloat32, kBFloat16, kFloat16});
  recipe.values_in_keys = false;
  recipe.head_dim = 16 * random.between(1, random.pick({8, 8, 17}));
  recipe.value_dim = random.one_in(3) ? 16 * random.between(1, 11) : recipe.head_dim;
  if (random.one_in(4)) {
    const auto any = [&] { return kCacheFormats.at(random.pick({2, 3, 6, 7, 8})); };
    Formats& formats = recipe.formats.emplace(Formats::draw(random, false));
    formats.keys = any();
    formats.values = random.one_in(2) ? formats.keys : any();
    recipe.head_dim = recipe.value_dim = random.pick({64, 128});
    recipe.storage = Storage::kOwned;
    recipe.cache_type = formats.promise();
  }
  recipe.key_rope_dim = 0;
  recipe.q_rope_dim = std::min<int64_t>(recipe.q_rope_dim, 9);
  recipe.num_kv_heads = random.between(1, 3);
  recipe.group = random.between(1, 8);
  recipe.softcap.reset();
  recipe.scale.reset();
  recipe.alibi = recipe.tree = false;
  recipe.mask_axes = recipe.bias_axes = 0;
  recipe.requests.resize(std::min<size_t>(recipe.requests.size(), 2));
  for (Recipe::Request& request : recipe.requests) {
    request.q_len = random.between(1, 8 / recipe.group);
    request.kv_len = request.q_len + random.between(0, random.pick({70, 300, 300, 1200}));
    request.q_start = request.kv_len - random.between(0, request.q_len + 20);
  }
}

void draw_selection(Recipe& recipe, Random random) {
  int64_t longest = 1;
  for (const Recipe::Request& request : recipe.requests)
    longest = std::max(longest, request.kv_len);
  recipe.selected_block = random.pick({1, 1, 1, 2, 7, 16, 128});
  const int64_t keys = longest / random.pick({1, 1, 2, 5, 30}) + 3;
  recipe.num_selected = random.one_in(40) ? 0 : keys / recipe.selected_block + 1;
}

void draw_int8_products(Recipe& recipe, Random random) {
  recipe.products = Products::kInt8;
  recipe.numbers = Recipe::Numbers::kNormal;
  recipe.num_kv_heads = 1;
  recipe.group = random.pick({2, 3, 8});
  recipe.key_rope_dim = random.one_in(5) && recipe.storage != Storage::kOwned ? 16 : 0;
  recipe.value_dim = recipe.formats ? random.pick({32, 64}) : random.pick({32, 41, 64});
  recipe.head_dim = recipe.value_dim + recipe.key_rope_dim;
  recipe.q_rope_dim = std::min<int64_t>(recipe.q_rope_dim, 9);
  if (!random.one_in(4)) recipe.mask_axes = recipe.bias_axes = 0;
  if (!random.one_in(3)) recipe.window = {};
  recipe.scale.reset();
  recipe.requests.resize(std::min<size_t>(recipe.requests.size(), 2));
  for (Recipe::Request& request : recipe.requests) {
    request.q_len = random.between(135, 170) / recipe.group;
    request.kv_len = request.q_len + random.between(100, 300);
    request.q_start = request.kv_len - random.between(0, request.q_len);
  }
}

void draw_skipping(Recipe& recipe, Random random) {
  recipe.formats = Formats::draw(random, recipe.values_in_keys);
  recipe.formats->sketch = true;
  recipe.skip_mass = 0.01F;
  recipe.storage = Storage::kOwned;
  recipe.cache_type = DType::kInt8;
  recipe.numbers = Recipe::Numbers::kNormal;
  recipe.num_kv_heads = random.between(1, 2);
  recipe.group = random.pick({1, 2, 3, 4, 6, 9});
  recipe.value_dim = 32;
  recipe.key_rope_dim = random.one_in(5) ? 32 : 0;
  recipe.head_dim =
      recipe.formats->keys.whole_blocks(random.pick({32, 48, 64})) + recipe.key_rope_dim;
  recipe.q_rope_dim = std::min<int64_t>(recipe.q_rope_dim, 9);
  recipe.page_size = random.pick({16, 23, 256});
  recipe.scale = 4 / std::sqrt(recipe.head_dim);  // Peaked enough to leave most keys no weight.
  recipe.shard.count = std::min<int64_t>(recipe.shard.count, 2);
  recipe.shard.index %= 2;
  if (!random.one_in(5)) {  // These keep a call exact.
    recipe.mask_axes = recipe.bias_axes = 0;
    recipe.alibi = false;
    recipe.softcap.reset();
  }
  const bool is_causal = recipe.causal && !recipe.causal_per_request;
  recipe.window = is_causal && random.one_in(3) ? Window(2100 * recipe.shard.count) : Window();
  recipe.requests.resize(std::min<size_t>(recipe.requests.size(), 2));
  for (Recipe::Request& request : recipe.requests) {
    const bool is_long = &request == &recipe.requests.back();
    request.q_len = is_long ? 1 : random.between(0, 3);
    request.kv_len = is_long ? random.pick({2049, 2300, 4097}) * recipe.shard.count : 50;
    request.q_start = request.kv_len - random.between(1, 30);
  }
}

std::string describe(const Recipe& recipe) {
  std::ostringstream text;
  const auto show = [&](const char* name, auto value) {
    if (value) text << ' ' << name << '=' << value;
  };
  const auto name = [](auto choice, const std::array<const char*, 4>& names) {
    return names[static_cast<size_t>(choice)];
  };
  text << "q=" << to_string(recipe.q_type) << " cache=" << to_string(recipe.cache_type);
  if (recipe.formats) {
    text << " formats=" << recipe.formats->describe();
  } else if (recipe.cache_type == DType::kInt8) {
    show("scales", name(recipe.scales, {"dynamic", "static", "static+offsets"}));
  }
  show("storage", name(recipe.storage, {"wrapped", "owned", "unpaged", "packed"}));
  show("layout", name(recipe.layout, {"HND", "NHD"}));
  show("numbers", name(recipe.numbers, {"normal", "outliers", "peaked"}));
#define SHOW(field) show(#field, recipe.field)
  SHOW(num_kv_heads), SHOW(group), SHOW(head_dim), SHOW(value_dim), SHOW(page_size);
  SHOW(key_rope_dim), SHOW(q_rope_dim), SHOW(values_in_keys), SHOW(strided), SHOW(four_axes);
  SHOW(float32_out), SHOW(lse), SHOW(padding), SHOW(tree), SHOW(new_keys), SHOW(share_prefixes);
  SHOW(capacity), SHOW(alibi), SHOW(num_sinks), SHOW(sink_logits), SHOW(mask_axes);
  SHOW(bias_axes), SHOW(threads), SHOW(causal), SHOW(causal_per_request);
#undef SHOW
  if (recipe.num_selected) {
    text << " selected=" << *recipe.num_selected << 'x' << recipe.selected_block;
  }
  if (recipe.scale) text << " scale=" << *recipe.scale;
  show("softcap", recipe.softcap.value_or(0));
  show("window", recipe.window.size().value_or(0));
  if (recipe.window.left() || recipe.window.right()) {
    text << " band=" << describe(recipe.window.left()) << ',' << describe(recipe.window.right());
  }
  if (recipe.shard.count > 1) {
    text << " shard=" << recipe.shard.index << '/' << recipe.shard.count
         << " interleave=" << recipe.shard.interleave;
  }
  for (const Recipe::Request& request : recipe.requests) {
    text << " {q_len=" << request.q_len << " kv_len=" << request.kv_len;
    if (recipe.q_starts) text << " q_start=" << request.q_start;
    if (recipe.kv_offsets) text << " kv_offset=" << request.kv_offset;
    if (recipe.causal_per_request) text << " causal=" << request.causal;
    show("shared_pages", request.shared_pages);
    text << '}';
  }
  return text.str();
}

}  // namespace splitfuse::test
