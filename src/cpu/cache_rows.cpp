// Writes, reads and copies the rows of a cache. Indices are compared again where they are used,
// since another thread may have changed them after their check.

#include <array>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/tasks.hpp"
#include "cpu/backend.hpp"
#include "cpu/routines.hpp"

namespace splitfuse::detail {
namespace {

using Row = std::array<float, limits::kMaxHeadDim>;

/// A row of a cache.
struct CacheRow {
  int64_t page;
  int64_t head;
  int64_t row;

  /// Only a cache that passed `check_writable` is written through this.
  template <class Paged>
  [[nodiscard]] std::byte* in(const Paged& paged) const {
    return const_cast<std::byte*>(paged.at(page, head, row));
  }
};

/// The keys of a cache, or its values.
struct Side {
  const PagedRows& main;
  const PagedRows& rope;
  const PagedRows& row_scale;
  /// Static scales, as [heads, stride].
  const ChannelScales& channels;
  const Basis& basis;
  RowBasis (*basis_of)(const Basis& basis, int64_t head);

  [[nodiscard]] int dim() const { return main.dim + rope.dim; }
};

const PagedRows kNoRows;

Side keys_of(const CacheStorage& cache) {
  return {cache.arrays.keys,  cache.arrays.rope, cache.arrays.key_scale,
          cache.key_channels, cache.basis,       RowBasis::of_keys};
}

Side values_of(const CacheStorage& cache) {
  const bool own = !cache.value_channels.scale.empty();
  return {cache.arrays.values,
          kNoRows,
          cache.arrays.value_scale,
          own ? cache.value_channels : cache.key_channels,
          cache.basis,
          RowBasis::of_values};
}

int64_t bytes_per_token(const CacheStorage& cache) {
  return cache.geometry.num_kv_heads * cache.arrays.bytes_per_key();
}

/// Slots are dealt to tasks in short runs, so that tokens with the same slot meet in order. The
/// hash spreads slots that lie a page apart, as those of a decode step do.
int64_t task_of(int64_t slot, int64_t num_tasks) {
  const uint64_t hash = static_cast<uint64_t>(slot / 16) * 0x9E3779B97F4A7C15U >> 32U;
  return static_cast<int64_t>(hash * num_tasks >> 32U);
}

/// Stores the row that `first` and the optional `rest` make together.
void write_row(const Routines& code, const Side& side, CacheRow place, const ConstView& first,
               const ConstView& rest, int64_t token) {
  const Format& format = *side.main.format;
  const int64_t first_dim = first.shape[2];
  const bool is_stored_form = first.dtype == DType::kInt8;
  const RowBasis basis = is_stored_form ? RowBasis() : side.basis_of(side.basis, place.head);
  if (first.dtype == format.element && format.encode == nullptr && first_dim == side.main.dim &&
      !basis) {
    std::memmove(place.in(side.main), row_of(first, token, place.head), side.main.row_bytes);
    if (rest)
      std::memmove(place.in(side.rope), row_of(rest, token, place.head), side.rope.row_bytes);
    return;
  }
  Row row;
  code.widen_row(row_of(first, token, place.head), first.dtype, first_dim, row.data());
  if (rest)
    code.widen_row(row_of(rest, token, place.head), rest.dtype, rest.shape[2], &row[first_dim]);
  if (basis) code.enter_basis(basis, row.data(), side.dim());
  if (side.row_scale) {
    const auto normalize = format.normalize != nullptr ? format.normalize : code.normalize_row;
    const float scale = normalize(row.data(), side.dim());
    std::memcpy(place.in(side.row_scale), &scale, sizeof(scale));
  } else if (side.main.channel_scale != nullptr && !is_stored_form) {
    const int64_t head = place.head * side.main.channel_stride;
    for (int64_t channel = 0, dim = side.dim(); channel < dim; ++channel) {
      row[channel] =
          row[channel] / side.channels.scale[head + channel] - side.channels.offset[head + channel];
    }
  }
  const auto encode = [&](const float* numbers, const PagedRows& part) {
    if (format.encode != nullptr) return format.encode(numbers, part.dim, place.in(part));
    code.narrow_row(numbers, part.dim, place.in(part), format.element);
  };
  encode(row.data(), side.main);
  if (side.rope) encode(&row[side.main.dim], side.rope);
}

/// In the cache's basis. The stored integers, unless it `scales`.
void decode_row(const Routines& code, const Side& side, CacheRow place, bool scales, Row& row) {
  const Format& format = *side.main.format;
  const auto decode = [&](const PagedRows& part, float* numbers) {
    if (format.decode != nullptr) return format.decode(place.in(part), part.dim, numbers);
    code.widen_row(place.in(part), format.element, part.dim, numbers);
  };
  decode(side.main, row.data());
  if (side.rope) decode(side.rope, &row[side.main.dim]);
  const int64_t dim = side.dim();
  if (scales && side.row_scale) {
    const float scale = load_float(place.in(side.row_scale), DType::kFloat32);
    for (int64_t channel = 0; channel < dim; ++channel) row[channel] *= scale;
  } else if (scales && side.main.channel_scale != nullptr) {
    const int64_t head = place.head * side.main.channel_stride;
    for (int64_t channel = 0; channel < dim; ++channel) {
      row[channel] = (row[channel] + side.channels.offset[head + channel]) *
                     side.channels.scale[head + channel];
    }
  }
}

/// From the key as it was stored, so that the sketch follows from the cache alone.
void write_sketch(const Routines& code, const CacheStorage& cache, CacheRow place) {
  const int dim = static_cast<int>(cache.geometry.head_dim);
  Row row;
  decode_row(code, keys_of(cache), place, true, row);
  code.enter_basis({.rotates = !cache.basis.rotates, .split = cache.basis.shared_dim}, row.data(),
                   dim);
  cache.sketch.encode(row.data(), place.in(cache.sketch));
}

void read_row(const Routines& code, const Side& side, CacheRow place, std::byte* target,
              DType dtype) {
  Row row;
  decode_row(code, side, place, dtype != DType::kInt8, row);
  if (dtype != DType::kInt8)
    code.leave_basis(side.basis_of(side.basis, place.head), 1, row.data(), side.dim());
  code.narrow_row(row.data(), side.dim(), target, dtype);
}

}  // namespace

void CpuBackend::write(const CacheStorage& cache, const Indices& slots, const ConstView& k,
                       const ConstView& k_rope, const ConstView& v) const {
  const int64_t page_size = cache.geometry.page_size;
  const int64_t tasks = std::clamp<int64_t>(
      slots.size() / ceil_div(kBytesPerTask, bytes_per_token(cache)), 1, num_threads());
  const Routines& code = routines();
  const Side keys = keys_of(cache);
  const Side values = values_of(cache);
  run_tasks(tasks, static_cast<int>(tasks), [&](int64_t task, int /*worker*/) {
    for (int64_t token = 0; token < slots.size(); ++token) {
      const int64_t slot = slots[token];
      if (slot < 0 || slot >= num_slots_of(cache) || task_of(slot, tasks) != task) continue;
      for (CacheRow place{slot / page_size, 0, slot % page_size}; place.head < k.shape[1];
           ++place.head) {
        write_row(code, keys, place, k, k_rope, token);
        if (cache.sketch) write_sketch(code, cache, place);
        if (!cache.arrays.values_in_keys) write_row(code, values, place, v, {}, token);
      }
    }
  });
}

void CpuBackend::read(const CacheStorage& cache, const Indices& slots, const View& k,
                      const View& v) const {
  const int64_t page_size = cache.geometry.page_size;
  const Routines& code = routines();
  const auto read_token = [&](const Side& side, const View& view, int64_t token) {
    const int64_t slot = slots[token];
    for (int64_t head = 0; view && head < view.shape[1]; ++head) {
      std::byte* target = row_of(view, token, head);
      if (slot < 0 || slot >= num_slots_of(cache)) {
        std::memset(target, 0, side.dim() * size_of(view.dtype));
      } else {
        read_row(code, side, {slot / page_size, head, slot % page_size}, target, view.dtype);
      }
    }
  };
  run_ranges(slots.size(), bytes_per_token(cache), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      read_token(keys_of(cache), k, token);
      read_token(values_of(cache), v, token);
    }
  });
}

void CpuBackend::copy(const CacheStorage& cache, const Indices& sources, const Indices& targets,
                      int64_t length) const {
  const int64_t page_size = cache.geometry.page_size;
  const int64_t count = num_slots_of(cache) / length;
  const KeySource& arrays = cache.arrays;
  // Each thread takes some rows of every run, so the pairs keep their order.
  run_ranges(cache.geometry.num_kv_heads * length, sources.size() * arrays.bytes_per_key(),
             [&](int64_t begin, int64_t end) {
               for (int64_t pair = 0; pair < sources.size(); ++pair) {
                 const int64_t source = sources[pair];
                 const int64_t target = targets[pair];
                 if (std::min(source, target) < 0 || std::max(source, target) >= count) continue;
                 for (int64_t index = begin; index < end; ++index) {
                   const auto place = [&](int64_t run) {
                     const int64_t slot = run * length + index % length;
                     return CacheRow{slot / page_size, index / length, slot % page_size};
                   };
                   for (const KeySource::Part part : KeySource::kParts) {
                     if (arrays.own_bytes(part) == 0) continue;
                     std::memmove(place(target).in(arrays.*part), place(source).in(arrays.*part),
                                  arrays.own_bytes(part));
                   }
                   if (cache.sketch)
                     cache.sketch.copy(place(source).in(cache.sketch),
                                       place(target).in(cache.sketch));
                 }
               }
             });
}

}  // namespace splitfuse::detail
