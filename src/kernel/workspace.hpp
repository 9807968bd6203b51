#pragma once

#include <cstddef>
#include <cstdint>

#include "kernel/block.hpp"
#include "kernel/scratch.hpp"
#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

/// One thread's scratch.
struct Workspace {
  Workspace(const ScratchLayout& layout, std::byte* base)
      : scores(reinterpret_cast<float*>(base + layout.scores)),
        weights(reinterpret_cast<float*>(base + layout.weights)),
        staging(reinterpret_cast<float*>(base + layout.staging)),
        packed_keys(reinterpret_cast<float*>(base + layout.packed_keys)),
        packed_values(reinterpret_cast<float*>(base + layout.packed_values)),
        short_keys(reinterpret_cast<float*>(base + layout.short_keys)),
        short_values(reinterpret_cast<float*>(base + layout.short_values)),
        rows(reinterpret_cast<float*>(base + layout.rows)),
        totals(reinterpret_cast<double*>(base + layout.totals)),
        blocks(reinterpret_cast<Block*>(base + layout.blocks)),
        value_words(static_cast<int>(layout.value_words)) {}

  float* scores;
  float* weights;
  float* staging;  ///< A block's queries or sums, row by row.
  float* packed_keys;
  float* packed_values;
  float* short_keys;  ///< Both rounded to int16.
  float* short_values;
  float* rows;  ///< The queries and sums of all blocks.
  double* totals;
  Block* blocks;
  int value_words;
};

SPLITFUSE_TARGET_END
