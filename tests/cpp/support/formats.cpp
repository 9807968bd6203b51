#include "support/formats.hpp"

#include "support/oracle.hpp"

namespace splitfuse::test {

Formats Formats::draw(Random& random, bool values_in_keys) {
  const auto any = [&] {
    return kCacheFormats.at(random.between(0, random.pick({1, 3, 5, 8, 8})));
  };
  Formats formats{.keys = any()};
  formats.values = values_in_keys || random.one_in(2) ? formats.keys : any();
  formats.rotate = random.one_in(2);
  formats.center = random.one_in(3);
  formats.seed = random.bits();
  return formats;
}

DType Formats::promise() const {
  return epsilon({keys.element}) > epsilon({values.element}) ? keys.element : values.element;
}

std::string Formats::describe() const {
  return std::string(keys.name) + "," + std::string(values.name) + (rotate ? ",rotated" : "") +
         (center ? ",centred" : "");
}

KVCache wrap_formatted(const Formats& formats, const FormattedSizes& sizes,
                       const std::function<View(DType, const Shape&, bool)>& make) {
  const int64_t heads = sizes.heads.size();
  std::vector<Array> copied;
  const auto by_head = [&](int64_t use, int64_t dim, double mean, double deviation) {
    const Array array = copied.emplace_back(DType::kFloat32, Shape{sizes.heads.end, dim});
    Random random(formats.seed, {use});
    fill_normal(array, random, mean, deviation);
    return array.slice(0, sizes.heads.begin, sizes.heads.end);
  };
  const auto rows = [&](const CacheFormat& format, int64_t dim) {
    Shape shape{sizes.num_pages, heads, sizes.page_size, format.elements_of(dim)};
    if (sizes.layout == Layout::kNHD) std::swap(shape[1], shape[2]);
    return make(format.element, shape, true);
  };
  const auto scales = [&](const CacheFormat& format, int64_t dim, int64_t use) -> Quantization {
    if (format.name.starts_with("int"))
      return {make(DType::kFloat32, {sizes.num_pages, heads, sizes.page_size}, false)};
    const int64_t kind = format.is_float8() ? Random(formats.seed, {use}).between(0, 3) : 0;
    if (kind == 0) return {};
    if (kind < 3) return {by_head(use, 1, 0.3, 0.03)};
    return {by_head(use, dim, 0.3, 0.03), by_head(use + 1, dim, 0, 1)};
  };

  const View keys = rows(formats.keys, sizes.head_dim - sizes.key_rope_dim);
  WrapOptions options{.layout = sizes.layout,
                      .key_quantization = scales(formats.keys, sizes.head_dim, 0),
                      .dtype = formats.keys.name,
                      .value_dtype = formats.values.name,
                      .rotate = formats.rotate};
  if (sizes.key_rope_dim != 0) options.key_rope = rows(formats.keys, sizes.key_rope_dim);
  if (formats.sketch) {
    const int64_t num_rows = (sizes.page_size + 15) / 16 * 16;
    const int64_t width = sizes.head_dim / 2 + 4;
    const View bytes = make(DType::kInt8, {sizes.num_pages, heads, num_rows * width}, true);
    options.sketch = {bytes.data,
                      bytes.dtype,
                      {sizes.num_pages, heads, num_rows, width},
                      {bytes.strides[0], bytes.strides[1], width, 1}};
  }
  if (formats.center) options.key_center = by_head(4, sizes.head_dim, 0, 1);
  if (sizes.values_in_keys)
    return KVCache::wrap(
        keys, keys.slice(keys.rank - 1, 0, formats.keys.elements_of(sizes.value_dim)), options);
  options.value_quantization = scales(formats.values, sizes.value_dim, 2);
  return KVCache::wrap(keys, rows(formats.values, sizes.value_dim), options);
}

}  // namespace splitfuse::test
