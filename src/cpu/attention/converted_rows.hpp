#pragma once

#include <optional>

#include "backend/call.hpp"
#include "cpu/attention/key_tile.hpp"
#include "cpu/attention/workspace.hpp"
#include "cpu/codecs/rotation.hpp"
#include "cpu/codecs/rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// Sinks and new keys come as the model made them. To share the queries and sums of a rotated or
/// centred cache, they enter its basis a tile at a time, as float32.
class ConvertedRows {
 public:
  ConvertedRows(const Call& call, const Workspace& work) : call_(call), work_(work) {}

  /// Points the tile at the converted rows, which last until the next call.
  [[gnu::noinline]] void convert(KeyTile& tile) {
    const KeySource& given = tile.source();
    const DType key_type = given.keys.format->element;
    float* key = work_.converted;
    for (int index = 0; index < tile.size(); ++index) {
      float* value = key + work_.key_words;
      // Outside the cache, a key's rotary part follows its first.
      widen_row(tile.key_rows[index], key_type, call_.head_dim, key);
      widen_row(tile.value_rows[index], given.values.format->element, call_.value_dim, value);
      enter_basis(RowBasis::of_keys(call_.basis, tile.head), key, call_.head_dim);
      enter_basis(RowBasis::of_values(call_.basis, tile.head), value, call_.value_dim);
      tile.key_rows[index] = reinterpret_cast<const std::byte*>(key);
      tile.rope_rows[index] = reinterpret_cast<const std::byte*>(key + given.keys.dim);
      tile.value_rows[index] = reinterpret_cast<const std::byte*>(value);
      key = value + work_.value_words;
    }
    KeySource& source = source_.emplace(given);
    for (PagedRows* rows : {&source.keys, &source.rope, &source.values}) {
      rows->format = &kFloat32Format;
      rows->row_bytes = kFloat32Format.bytes_of(rows->dim);
    }
    segment_ = *tile.segment;
    segment_.source = &source;
    tile.segment = &segment_;
  }

 private:
  const Call& call_;
  const Workspace& work_;
  std::optional<KeySource> source_;
  Segment segment_;
};

SPLITFUSE_TARGET_END
