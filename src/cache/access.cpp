// Writing, reading and copying the rows of a cache.

#include <algorithm>
#include <array>
#include <cstring>

#include "cache/storage.hpp"
#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "core/tasks.hpp"
#include "kernel/kernels.hpp"
#include "splitfuse/kv_cache.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {
namespace {

using Row = std::array<float, limits::kMaxHeadDim>;

/// A row of a cache.
struct Place {
  int64_t page;
  int64_t head;
  int64_t row;

  /// Only a cache that passed `require_writable` is written through this.
  [[nodiscard]] std::byte* in(const Plane& plane) const {
    return const_cast<std::byte*>(plane.at(page, head, row));
  }
};

/// The keys of a cache, or its values.
struct Side {
  const Plane& main;
  const Plane& rope;
  const Plane& row_scale;
  /// Static scales, as [heads, stride].
  const ChannelScales& channels;

  [[nodiscard]] int64_t dim() const { return main.dim + rope.dim; }
};

constexpr Plane kNoPlane;

Side keys_of(const CacheStorage& cache) {
  return {cache.planes.keys, cache.planes.rope, cache.planes.key_scale, cache.key_channels};
}

Side values_of(const CacheStorage& cache) {
  const bool own = !cache.value_channels.scale.empty();
  return {cache.planes.values, kNoPlane, cache.planes.value_scale,
          own ? cache.value_channels : cache.key_channels};
}

template <class Byte>
Byte* row_of(const BasicView<Byte>& view, int64_t token, int64_t head) {
  return view.data + (token * view.strides[0] + head * view.strides[1]) * size_of(view.dtype);
}

int64_t bytes_per_token(const CacheStorage& cache) {
  const CacheGeometry& sizes = cache.geometry;
  return sizes.num_kv_heads * (sizes.head_dim + sizes.value_dim) * size_of(cache.keys.dtype);
}

bool same_scales(const Plane& a, const Plane& b, int64_t heads) {
  if (a.channel_scale == nullptr || b.channel_scale == nullptr) {
    return a.channel_scale == b.channel_scale;
  }
  for (int64_t head = 0; head < heads; ++head) {
    const auto equal = [&](const float* of_a, const float* of_b) {
      return std::equal(of_b + head * b.channel_stride, of_b + head * b.channel_stride + b.dim,
                        of_a + head * a.channel_stride);
    };
    if (!equal(a.channel_scale, b.channel_scale) || !equal(a.channel_bias, b.channel_bias)) {
      return false;
    }
  }
  return true;
}

/// Every number that a write stores must have a place of its own.
void require_writable(const CacheStorage& cache) {
  require(!cache.read_only, "cache wraps read-only memory, and cannot be written");
  struct Part {
    std::string_view name;
    ConstView view;
  };
  const bool shared = cache.values_in_keys;
  const std::array<Part, 5> parts{{{"keys", cache.keys},
                                   {"key_rope", cache.rope},
                                   {"key_scale", cache.key_scale},
                                   {"values", shared ? ConstView() : cache.values},
                                   {"value_scale", shared ? ConstView() : cache.value_scale}}};
  for (const auto* part = parts.begin(); part != parts.end(); ++part) {
    if (!part->view) continue;
    require(std::equal(cache.keys.shape.begin(), cache.keys.shape.begin() + 3,
                       part->view.shape.begin()),
            "{} has the broadcast shape {}, so the cache cannot be written", part->name,
            part->view);
    splitfuse::require_writable(part->name, part->view);
    for (const auto* other = parts.begin(); other != part; ++other) {
      require_apart(part->name, part->view, other->name, other->view);
    }
  }
  require(
      !shared || (cache.value_scale.data == cache.key_scale.data &&
                  same_scales(cache.planes.keys, cache.planes.values, cache.geometry.num_kv_heads)),
      "value_scale differs from key_scale although the values lie in the keys, so the cache "
      "cannot be written");
}

/// An array of rows that goes into one side of the cache, or comes out of it.
void check_rows(std::string_view name, const ConstView& view, int64_t tokens, int64_t heads,
                int64_t dim, bool may_be_int8) {
  require_shape(name, view, "tokens, kv_heads, dim", {tokens, heads, dim});
  require_rows(name, view);
  if (!may_be_int8 || view.dtype != DType::kInt8) require_float(name, view);
}

void check_indices(const Indices& indices, int64_t least, int64_t count) {
  for (int64_t index = 0; index < indices.size(); ++index) {
    static_cast<void>(indices.checked(index, least, count - 1));
  }
}

/// Slots are dealt to tasks in short runs, so that tokens with the same slot meet in order. The
/// hash spreads slots that lie a page apart, as those of a decode step do.
int64_t task_of(int64_t slot, int64_t num_tasks) {
  const uint64_t hash = static_cast<uint64_t>(slot / 16) * 0x9E3779B97F4A7C15U >> 32U;
  return static_cast<int64_t>(hash * num_tasks >> 32U);
}

/// Stores the row that `first` and the optional `rest` make together.
void write_row(const Kernels& kernels, const Side& side, Place place, const ConstView& first,
               const ConstView& rest, int64_t token) {
  const DType dtype = side.main.dtype;
  const int64_t element = size_of(dtype);
  const int64_t first_dim = first.shape[2];
  if (first.dtype == dtype && first_dim == side.main.dim && (!rest || rest.dtype == dtype)) {
    std::memmove(place.in(side.main), row_of(first, token, place.head), first_dim * element);
    if (rest)
      std::memmove(place.in(side.rope), row_of(rest, token, place.head), side.rope.dim * element);
    return;
  }
  Row row;
  kernels.widen_row(row_of(first, token, place.head), first.dtype, first_dim, row.data());
  if (rest) {
    kernels.widen_row(row_of(rest, token, place.head), rest.dtype, rest.shape[2], &row[first_dim]);
  }
  if (side.row_scale) {
    const float scale = kernels.normalize_row(row.data(), side.dim());
    std::memcpy(place.in(side.row_scale), &scale, sizeof(scale));
  } else if (dtype == DType::kInt8 && first.dtype != DType::kInt8) {
    const float* scale = &side.channels.scale[place.head * side.main.channel_stride];
    const float* offset = &side.channels.offset[place.head * side.main.channel_stride];
    for (int64_t channel = 0, dim = side.dim(); channel < dim; ++channel) {
      row[channel] = row[channel] / scale[channel] - offset[channel];
    }
  }
  kernels.narrow_row(row.data(), side.main.dim, place.in(side.main), dtype);
  if (side.rope) kernels.narrow_row(&row[side.main.dim], side.rope.dim, place.in(side.rope), dtype);
}

void read_row(const Kernels& kernels, const Side& side, Place place, std::byte* target,
              DType dtype) {
  Row row;
  kernels.widen_row(place.in(side.main), side.main.dtype, side.main.dim, row.data());
  if (side.rope)
    kernels.widen_row(place.in(side.rope), side.rope.dtype, side.rope.dim, &row[side.main.dim]);
  const int64_t dim = side.dim();
  if (dtype != DType::kInt8 && side.row_scale) {
    const float scale = load_float(place.in(side.row_scale), DType::kFloat32);
    for (int64_t channel = 0; channel < dim; ++channel) row[channel] *= scale;
  } else if (dtype != DType::kInt8 && side.main.dtype == DType::kInt8) {
    const float* scale = &side.channels.scale[place.head * side.main.channel_stride];
    const float* offset = &side.channels.offset[place.head * side.main.channel_stride];
    for (int64_t channel = 0; channel < dim; ++channel) {
      row[channel] = (row[channel] + offset[channel]) * scale[channel];
    }
  }
  kernels.narrow_row(row.data(), dim, target, dtype);
}

/// Copies runs of `length` slots that start at multiples of `length`: pages, or single slots.
void copy_runs(const CacheStorage& cache, const ConstView& from, const ConstView& to,
               int64_t length) {
  const Indices sources("sources", from, "copies", {kAnySize});
  const Indices targets("targets", to, "copies", {sources.size()});
  const int64_t page_size = cache.geometry.page_size;
  const int64_t heads = cache.geometry.num_kv_heads;
  const int64_t count = length == 0 ? 0 : cache.geometry.num_pages * page_size / length;
  require_writable(cache);
  check_indices(sources, 0, count);
  check_indices(targets, 0, count);
  if (sources.size() == 0) return;

  const KeySource& planes = cache.planes;
  const bool shared = cache.values_in_keys;
  const std::array parts{&planes.keys, &planes.rope, &planes.key_scale,
                         shared ? &kNoPlane : &planes.values,
                         shared ? &kNoPlane : &planes.value_scale};
  // Each thread takes some rows of every run, so the pairs keep their order.
  const int64_t bytes = sources.size() * bytes_per_token(cache) / heads;
  run_ranges(heads * length, bytes, [&](int64_t begin, int64_t end) {
    for (int64_t pair = 0; pair < sources.size(); ++pair) {
      const int64_t source = sources[pair];
      const int64_t target = targets[pair];
      if (std::min(source, target) < 0 || std::max(source, target) >= count) continue;
      for (int64_t index = begin; index < end; ++index) {
        const auto place = [&](int64_t run) {
          const int64_t slot = run * length + index % length;
          return Place{slot / page_size, index / length, slot % page_size};
        };
        for (const Plane* plane : parts) {
          if (!*plane) continue;
          std::memmove(place(target).in(*plane), place(source).in(*plane),
                       plane->dim * size_of(plane->dtype));
        }
      }
    }
  });
}

}  // namespace

// Indices are compared again where they are used: another thread may have changed them since.

void KVCache::write(const ConstView& k, const ConstView& v, const ConstView& slots,
                    const ConstView& k_rope) {
  const CacheStorage& cache = storage_of(*this);
  const int64_t page_size = cache.geometry.page_size;
  const int64_t heads = cache.geometry.num_kv_heads;
  const int64_t num_slots = cache.geometry.num_pages * page_size;
  const Side keys = keys_of(cache);
  const Side values = values_of(cache);
  const auto takes_int8 = [](const Side& side) { return side.main.channel_scale != nullptr; };

  require_writable(cache);
  require_valid("k", k);
  const int64_t tokens = k.shape[0];
  if (k_rope) {
    check_rows("k_rope", k_rope, tokens, heads, kAnySize, takes_int8(keys));
    require_dtype("k_rope", k_rope, k.dtype);
    require_range("the width of k_rope", last_size(k_rope), 1, keys.dim() - 1);
  }
  check_rows("k", k, tokens, heads, keys.dim() - last_size(k_rope), takes_int8(keys));
  if (v || !cache.values_in_keys)
    check_rows("v", v, tokens, heads, values.dim(), takes_int8(values));
  if (v && cache.values_in_keys && tokens != 0) {
    require(
        v.data == k.data && v.dtype == k.dtype && v.shape[2] <= k.shape[2] &&
            row_of(v, tokens - 1, 0) == row_of(k, tokens - 1, 0) &&
            row_of(v, 0, heads - 1) == row_of(k, 0, heads - 1),
        "v must be left out, or be the first channels of k: this cache's values lie in its keys");
  }
  const Indices targets("slots", slots, "tokens", {tokens});
  check_indices(targets, -1, num_slots);

  const int64_t tasks = std::clamp<int64_t>(
      tokens / ceil_div(kBytesPerTask, bytes_per_token(cache)), 1, num_threads());
  const Kernels& code = kernels();
  run_tasks(tasks, static_cast<int>(tasks), [&](int64_t task, int /*worker*/) {
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t slot = targets[token];
      if (slot < 0 || slot >= num_slots) continue;
      if (task_of(slot, tasks) != task) continue;
      for (Place place{slot / page_size, 0, slot % page_size}; place.head < heads; ++place.head) {
        write_row(code, keys, place, k, k_rope, token);
        if (!cache.values_in_keys) write_row(code, values, place, v, {}, token);
      }
    }
  });
}

void KVCache::read(const ConstView& slots, const View& k, const View& v) const {
  const CacheStorage& cache = storage_of(*this);
  const int64_t page_size = cache.geometry.page_size;
  const int64_t heads = cache.geometry.num_kv_heads;
  const int64_t num_slots = cache.geometry.num_pages * page_size;
  const Indices sources("slots", slots, "tokens", {kAnySize});
  const auto check = [&](std::string_view name, const View& view, const Side& side) {
    if (!view) return;
    check_rows(name, view, sources.size(), heads, side.dim(), dtype() == DType::kInt8);
    splitfuse::require_writable(name, view);
    require_apart(name, view, cache);
    require_apart(name, view, "slots", slots);
  };
  check("k", k, keys_of(cache));
  check("v", v, values_of(cache));
  require_apart("v", v, "k", k);
  check_indices(sources, -1, num_slots);

  const Kernels& code = kernels();
  const auto read_token = [&](const Side& side, const View& view, int64_t token) {
    const int64_t slot = sources[token];
    for (int64_t head = 0; view && head < heads; ++head) {
      std::byte* target = row_of(view, token, head);
      if (slot < 0 || slot >= num_slots) {
        std::memset(target, 0, side.dim() * size_of(view.dtype));
      } else {
        read_row(code, side, {slot / page_size, head, slot % page_size}, target, view.dtype);
      }
    }
  };
  run_ranges(sources.size(), bytes_per_token(cache), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      read_token(keys_of(cache), k, token);
      read_token(values_of(cache), v, token);
    }
  });
}

void KVCache::copy_pages(const ConstView& sources, const ConstView& targets) {
  copy_runs(storage_of(*this), sources, targets, geometry().page_size);
}

void KVCache::copy_slots(const ConstView& sources, const ConstView& targets) {
  copy_runs(storage_of(*this), sources, targets, 1);
}

}  // namespace splitfuse
