// The part of `Case` that lays out and fills the cache.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/case.hpp"
#include "support/numbers.hpp"

namespace splitfuse::test {
namespace {

using Storage = Recipe::Storage;

/// The static parameters of the first `dim` channels.
ConstView first_channels(const ConstView& view, int64_t dim) {
  if (!view || view.rank == 3 || view.shape[view.rank - 1] == 1) return view;
  return view.slice(view.rank - 1, 0, dim);
}

double static_parameter(const ConstView& view, int64_t head, int64_t channel) {
  if (!view) return 0;
  return get_broadcast(view, view.rank == 2 ? Index{head, channel} : Index{channel});
}

}  // namespace

int64_t Case::num_cached_keys(const Recipe::Request& request) const {
  return recipe.shard.local_length(request.kv_len - (recipe.new_keys ? request.q_len : 0));
}

std::vector<bool> Case::visible_keys(int64_t request) const {
  const Recipe::Request& sizes = recipe.requests[request];
  const bool causal = recipe.causal_per_request ? sizes.causal : recipe.causal;
  const std::vector<int64_t> positions = queries_of(batch, request).positions;
  std::vector<bool> visible(num_cached_keys(sizes));
  for (int64_t key = 0; key < std::ssize(visible); ++key) {
    const int64_t place = recipe.shard.position(key);
    const bool is_draft = recipe.tree && place >= sizes.kv_len - sizes.q_len;
    visible[key] = is_draft || std::ranges::any_of(positions, [&](int64_t query) {
                     return sees(query, place, causal, recipe.window);
                   });
  }
  return visible;
}

void Case::place_in_pages() {
  page_size_ = recipe.page_size;
  const int64_t num_requests = std::ssize(recipe.requests);
  std::vector<std::vector<int64_t>> pages(num_requests);  // In order of first use, or -1.
  int64_t width = 0;
  for (int64_t index = 0; index < num_requests; ++index) {
    const Recipe::Request& request = recipe.requests[index];
    const int64_t offset = recipe.kv_offsets ? request.kv_offset : 0;
    const std::vector<bool> visible = visible_keys(index);
    const std::vector<int64_t> source = pages[index == 0 ? 0 : request.seed % index];
    pages[index].assign((offset + std::ssize(visible) + page_size_ - 1) / page_size_, -1);
    width = std::max(width, std::ssize(pages[index]));
    slots_.emplace_back(visible.size());
    for (int64_t key = 0; key < std::ssize(visible); ++key) {
      if (!visible[key]) continue;
      const int64_t column = (offset + key) / page_size_;
      int64_t& page = pages[index][column];
      if (column < std::min(request.shared_pages, std::ssize(source)) && page == -1) {
        page = source[column];
      }
      if (page == -1) page = num_pages_++;
      slots_[index][key] = {page, (offset + key) % page_size_};
    }
  }

  num_pages_ += placement_.between(num_pages_ == 0 ? 1 : 0, 2);
  width += placement_.between(width == 0 ? 1 : 0, 2);
  std::vector<int64_t> shuffled(num_pages_);
  std::iota(shuffled.begin(), shuffled.end(), 0);
  placement_.shuffle(shuffled);
  std::vector<int64_t> table;
  for (int64_t index = 0; index < num_requests; ++index) {
    pages[index].resize(width, -1);
    for (const int64_t page : pages[index]) {
      const auto garbage = placement_.pick<int64_t>({-1, 0, num_pages_, INT32_MAX, INT32_MIN});
      table.push_back(page == -1 ? garbage : shuffled[page]);
    }
    for (Slot& slot : slots_[index]) slot.page = slot.page == -1 ? -1 : shuffled[slot.page];
  }
  batch.page_table = make_indices(table, {num_requests, width});
}

void Case::place_without_table() {
  const bool packed = recipe.storage == Storage::kPacked;
  for (int64_t index = 0; index < std::ssize(recipe.requests); ++index) {
    const int64_t skipped = recipe.kv_offsets ? recipe.requests[index].kv_offset : 0;
    const int64_t offset = skipped + (packed ? page_size_ : 0);
    if (recipe.kv_offsets) set_integer(writable(batch.kv_offsets), {index}, offset);
    const std::vector<bool> visible = visible_keys(index);
    slots_.emplace_back(visible.size());
    for (int64_t key = 0; key < std::ssize(visible); ++key) {
      if (visible[key]) slots_[index][key] = {packed ? 0 : index, offset + key};
    }
    page_size_ = std::max(page_size_, offset + std::ssize(visible));
  }
  page_size_ += placement_.between(page_size_ == 0 ? 1 : 0, 1);
  num_pages_ = packed ? 1 : std::max<int64_t>(1, std::ssize(recipe.requests));
}

Index Case::cache_index(Slot slot, int64_t head, int64_t channel) const {
  Index index{slot.page, head, slot.row, channel};
  if (wrap.layout == Layout::kNHD) std::swap(index[1], index[2]);
  if (recipe.storage == Storage::kPacked) index = {index[1], index[2], index[3]};
  return index;
}

void Case::store(Slot slot, int64_t head, bool value, const std::vector<double>& row) const {
  const View& first = value ? values : keys;
  const View rest = writable(wrap.key_rope);
  const Quantization& quantization = value ? wrap.value_quantization : wrap.key_quantization;
  const bool dynamic = quantization.scale.rank == 3;
  double row_scale = 0;
  if (dynamic) {
    for (const double number : row) {
      if (!(std::abs(number) / 127 <= row_scale)) row_scale = std::abs(number) / 127;
    }
    set(writable(quantization.scale), {slot.page, head, slot.row}, row_scale);
  }
  const int64_t width = first.shape[first.rank - 1];
  for (int64_t channel = 0; channel < std::ssize(row); ++channel) {
    double number = row[channel];
    if (first.dtype == DType::kInt8) {
      number /= dynamic ? row_scale : static_parameter(quantization.scale, head, channel);
      number = std::round(number - static_parameter(quantization.offset, head, channel));
      number = std::isnan(number) ? 127 : std::clamp(number, -128.0, 127.0);
    }
    const int64_t column = channel < width ? channel : channel - width;
    set(channel < width ? first : rest, cache_index(slot, head, column), number);
  }
}

Array Case::make_static_parameter(int64_t dim, double least, double most) {
  Shape shape{layer_.one_in(2) ? dim : 1};
  if (layer_.one_in(2)) shape.insert(shape.begin(), layer_.one_in(3) ? 1 : recipe.num_kv_heads);
  Array array = make(DType::kFloat32, shape, false);
  std::vector<double> numbers(recipe.num_kv_heads * dim);
  for (double& number : numbers) number = layer_.uniform(least, most);
  fill(array, numbers);
  return array;
}

void Case::make_cache() {
  const bool owned = recipe.storage == Storage::kOwned;
  if (owned || recipe.storage == Storage::kWrapped) {
    place_in_pages();
  } else {
    place_without_table();
  }

  wrap.layout = owned ? Layout::kNHD : recipe.layout;
  const auto make_rows = [&](int64_t dim) {
    const Index ends = cache_index({num_pages_, page_size_}, recipe.num_kv_heads, dim);
    const Shape shape(ends.begin(), ends.end() - (recipe.storage == Storage::kPacked ? 1 : 0));
    return owned ? arrays_.emplace_back(DType::kFloat32, shape) : make(recipe.cache_type, shape);
  };
  const auto make_quantization = [&](int64_t dim) -> Quantization {
    if (recipe.cache_type != DType::kInt8 || recipe.formats) return {};
    if (recipe.scales == Recipe::Scales::kDynamic) {
      if (owned) return {};
      return {make(DType::kFloat32, {num_pages_, recipe.num_kv_heads, page_size_}, false)};
    }
    Quantization quantization{make_static_parameter(dim, 0.015, 0.05)};
    if (recipe.scales != Recipe::Scales::kStatic) {
      quantization.offset = make_static_parameter(dim, -20, 20);
    }
    return quantization;
  };
  const int64_t rope_dim = owned ? 0 : recipe.key_rope_dim;
  keys = make_rows(recipe.head_dim - rope_dim);
  if (rope_dim != 0) wrap.key_rope = make_rows(rope_dim);
  wrap.key_quantization = make_quantization(recipe.head_dim);
  if (recipe.values_in_keys) {
    values = keys.slice(keys.rank - 1, 0, recipe.value_dim);
    wrap.value_quantization = {first_channels(wrap.key_quantization.scale, recipe.value_dim),
                               first_channels(wrap.key_quantization.offset, recipe.value_dim)};
  } else {
    values = make_rows(recipe.value_dim);
    wrap.value_quantization = make_quantization(recipe.value_dim);
  }

  for (int64_t index = 0; index < std::ssize(recipe.requests); ++index) {
    const uint64_t seed = recipe.requests[index].seed;
    for (int64_t head = 0; head < recipe.num_kv_heads; ++head) {
      const std::vector<bool> listed = listed_keys(index, head);
      for (int64_t key = 0; key < std::ssize(slots_[index]); ++key) {
        const Slot slot = slots_[index][key];
        if (slot.page == -1 || !listed[recipe.shard.position(key)]) continue;
        store(slot, head, false, draw_row(recipe, Role::kKey, seed, key, head));
        if (recipe.values_in_keys) continue;
        store(slot, head, true, draw_row(recipe, Role::kValue, seed, key, head));
      }
    }
  }
  if (!owned) return;
  owned_ = make_owned_cache();
  move_into_owned_cache(0, num_pages_ * page_size_);
}

KVCache Case::make_owned_cache() {
  if (recipe.formats) {
    const FormattedSizes sizes{
        num_pages_,       page_size_,          {0, recipe.num_kv_heads}, recipe.head_dim,
        recipe.value_dim, recipe.key_rope_dim, recipe.values_in_keys,    recipe.layout};
    return wrap_formatted(*recipe.formats, sizes, std::bind_front(&Case::make, this));
  }
  CacheOptions options{.value_dim = recipe.value_dim,
                       .values_in_keys = recipe.values_in_keys,
                       .key_quantization = wrap.key_quantization};
  if (!recipe.values_in_keys) options.value_quantization = wrap.value_quantization;
  wrap.key_quantization = wrap.value_quantization = {};
  return {num_pages_, page_size_, recipe.num_kv_heads, recipe.head_dim, recipe.cache_type, options};
}

/// Afterwards those rows of `keys` and `values` are what the cache stored, for the oracle.
void Case::move_into_owned_cache(int64_t first_slot, int64_t count) const {
  const Array slots = consecutive({count}, first_slot);
  const auto by_slot = [&](const View& array) {
    return View(array.data, array.dtype, {num_pages_ * page_size_, array.shape[2], array.shape[3]})
        .slice(0, first_slot, first_slot + count);
  };
  const View v = recipe.values_in_keys ? View{} : by_slot(values);
  cache().write(by_slot(keys), v, slots);
  cache().read(slots, by_slot(keys), v);
}

}  // namespace splitfuse::test
