#pragma once

#include "backend/work.hpp"
#include "core/arithmetic.hpp"
#include "core/buffer.hpp"
#include "cpu/attention/block.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kLine = kCacheLine / 4;  ///< In 32-bit words.
/// A row's query may take this many times `key_words`, as a kernel keeps it in several types.
inline constexpr int kQueryForms = Target::kAmx ? 4 : 2;

/// One thread's scratch. Without a `base` it only counts its bytes.
struct Workspace {
  /// `num_rows` counts all the heads of an item, padding included.
  /// kernel_words(workspace) gives the room that the kernel wants for itself.
  template <class KernelWords>
  Workspace(int64_t head_dim, int64_t value_dim, int64_t num_rows, KernelWords kernel_words,
            std::byte* base = nullptr)
      : key_words(static_cast<int>(round_up(head_dim, kLine) + kLine)),
        value_words(static_cast<int>(round_up(value_dim, kLine))) {
    const auto take = [&]<class T>(T*& part, int64_t count) {
      part = base == nullptr ? nullptr : reinterpret_cast<T*>(base + num_bytes);
      num_bytes += round_up(count * sizeof(T), kCacheLine);
    };
    take(scores, kMaxTileKeys * kRowStep);
    take(weights, kMaxTileKeys * kRowStep);
    take(staging, kRowStep * (key_words + value_words));
    take(of_kernel, kernel_words(*this));
    take(blocks, num_rows / 4);
    take(rows, num_rows * (kQueryForms * key_words + value_words));
    take(totals, num_rows * (value_dim + 2));
    take(converted, kMaxTileKeys * (key_words + value_words));
  }

  int key_words;  ///< Of a padded key, whose two parts each start a line.
  int value_words;
  int64_t num_bytes = 0;
  float* scores;
  float* weights;
  float* staging;  ///< A block's queries or sums, row by row.
  float* of_kernel;
  Block* blocks;
  float* rows;  ///< The queries and sums of all blocks.
  double* totals;
  float* converted;  ///< For `ConvertedRows`.
};

SPLITFUSE_TARGET_END
