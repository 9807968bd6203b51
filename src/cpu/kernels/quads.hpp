#pragma once

// Scores for five rows or more, where folding whole vectors would cost as much as the products.
// Each row takes four lanes of a vector, and a line of a key meets it in four steps, or quads:
//
// - Mostly a row's lanes are neighbours, and a step's load repeats four words across the vector.
// - On Zen 5 such a load takes a turn of the multipliers, and so does storing a converted key. But
//   moves within four lanes are free. So with `kShufflesKeys` a row's lanes are four apart, and
//   a step swaps the words of the whole line: lane i gets word i ^ step.

#include <utility>

#include "cpu/attention/block.hpp"
#include "cpu/kernels/products.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kQuads = kLanes / 4;  ///< In a vector.

/// Scales a vector of products, and stores it as the scores from `key` on, or adds it to them.
struct ScoreWriter {
  using Sum = Floats;

  float* scores;
  const float* key_scales;  ///< Null without dynamic scales.
  float factor;

  template <class S>
  SPLITFUSE_INLINE void write(int64_t key, Floats products, bool adds = false) const {
    products *= factor;
    if (key_scales != nullptr) products *= S::by_key(key_scales + key);
    if (adds) products += load(scores + key * S::kWidth);
    store(scores + key * S::kWidth, products);
  }
};

template <int Step, int... Lane>
SPLITFUSE_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (Lane ^ Step)...);
}

SPLITFUSE_INLINE Floats swap_lanes(Floats x, int step) {
  if (step == 1) return swap_lanes<1>(x, LaneIndices{});
  if (step == 2) return swap_lanes<2>(x, LaneIndices{});
  return step == 3 ? swap_lanes<3>(x, LaneIndices{}) : x;
}

/// From [row][depth] to [line][quad][vector of rows]. Without shuffles, the rows take the `used`
/// vectors in turn.
inline void arrange_quads(const float* rows, int width, int used, int stride, float* queries) {
  if constexpr (Target::kShufflesKeys) {
    const Ints row_of_lane = counting<1>(LaneIndices{}) & 3;
    for (int vector = 0; vector < used; ++vector, rows += 4 * stride) {
      for (int word = 0; word < stride; word += kLanes) {
        SPLITFUSE_UNROLL
        for (int quad = 0; quad < 4; ++quad) {
          Floats lanes{};
          SPLITFUSE_UNROLL
          for (int row = 0; row < 4; ++row)
            lanes = row_of_lane == row ? swap_lanes(load(rows + row * stride + word), quad) : lanes;
          store(queries + (word + 4 * quad) * width + vector * kLanes, lanes);
        }
      }
    }
    return;
  }
  for (int row = 0; row < used * kQuads; ++row) {
    float* target = queries + row % used * kLanes + row / used * 4;
    for (int word = 0; word < stride; word += 4) {
      __builtin_memcpy(target + word * width, rows + row * stride + word, 4 * sizeof(float));
    }
  }
}

/// What a line of a key's words brings to a step.
SPLITFUSE_INLINE Floats quad_of(const std::byte* line, int quad) {
  return Target::kShufflesKeys ? swap_lanes(load(line), quad) : load_quad(line + quad * 16);
}

/// Each of a round's keys has four sums: one per vector of rows, or several that take the quads in
/// turn.
inline constexpr int kQuadKeys = kAccumulators / 4;
using QuadSums = Floats[kQuadKeys][4];

/// With `kShufflesKeys`, a line of each of those keys.
struct QuadLines {
  Floats of_key[kQuadKeys];

  SPLITFUSE_INLINE Floats operator()(int key, int quad) const {
    return swap_lanes(of_key[key], quad);
  }
};

/// The rows of a round's keys, which give what `multiply_quads` takes.
class QuadRows {
 public:
  SPLITFUSE_INLINE explicit QuadRows(const std::byte* const* rows) {
    SPLITFUSE_UNROLL
    for (int key = 0; key < kQuadKeys; ++key) rows_[key] = rows[key];
  }

  SPLITFUSE_INLINE void prefetch(int64_t byte) const {
    SPLITFUSE_UNROLL
    for (const std::byte* row : rows_) __builtin_prefetch(row + byte);
  }

  [[nodiscard]] SPLITFUSE_INLINE auto words_at(int64_t byte) const {
    return [this, byte](int key, int quad) { return quad_of(rows_[key] + byte, quad); };
  }

  template <class Decode>
  [[nodiscard]] SPLITFUSE_INLINE QuadLines decoded_at(Decode decode, int64_t channel) const {
    QuadLines lines;
    SPLITFUSE_UNROLL
    for (int key = 0; key < kQuadKeys; ++key) lines.of_key[key] = decode(rows_[key], channel);
    settle(lines.of_key);
    return lines;
  }

 private:
  const std::byte* rows_[kQuadKeys];
};

/// Adds a line of the depth, which read(key, quad) gives. Only the first `Used` vectors of rows are
/// scored.
template <class S, bool Pairs, int Used, class Read>
SPLITFUSE_INLINE void multiply_quads(const float* queries, const Read& read, QuadSums& sums) {
  constexpr int kVectors = S::kWidth / kQuads;
  SPLITFUSE_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    SPLITFUSE_UNROLL
    for (int key = 0; key < kQuadKeys; ++key) {
      const Floats k = read(key, quad);
      SPLITFUSE_UNROLL
      for (int vector = quad * kVectors; vector < quad * kVectors + Used; ++vector) {
        Floats& sum = sums[key][vector % 4];
        sum = multiply_add<Pairs>(load(queries + vector * kLanes), k, sum);
      }
    }
  }
}

/// From [row in the vector][key][vector], as the fold of neighbours leaves them, to [key][row].
template <int Width, int Used, int... Lane>
SPLITFUSE_INLINE Floats by_key_and_row(Floats x, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int kVectors = Width / kQuads;
  constexpr auto kSource = [](int row) {
    return row < Used * kQuads ? row / Used * 4 + row % Used : Used;
  };
  return __builtin_shufflevector(x, x, (kSource(Lane % Width) + Lane / Width * kVectors)...);
}

/// Quad i gets the sum of the quads of parts[i].
template <class Vector, int... Lane>
SPLITFUSE_INLINE Vector sum_quads(Vector (&parts)[4], std::integer_sequence<int, Lane...> lanes) {
  Vector halves[2];
  SPLITFUSE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Vector a = parts[2 * half];
    const Vector b = parts[2 * half + 1];
    halves[half] = __builtin_shufflevector(a, b, (Lane < kLanes / 2 ? Lane : Lane + kLanes)...) +
                   __builtin_shufflevector(a, b, (Lane + kLanes / 2)...);
  }
  return add_neighbours<kLanes / 4, kLanes>(halves[0], halves[1], lanes);
}

template <class S, int Used>
SPLITFUSE_INLINE void write_quads(QuadSums& sums, int64_t first, ScoreWriter writer,
                                  bool adds = false) {
  constexpr int kVectors = S::kWidth / kQuads;
  settle(sums);
  SPLITFUSE_UNROLL
  for (int key = 0; key < kQuadKeys; key += S::kKeysPerVector) {
    Floats parts[4];
    SPLITFUSE_UNROLL
    for (int part = 0; part < 4; ++part) {
      const Floats* turns = &sums[key + part / kVectors][part % kVectors];
      parts[part] = turns[0];
      SPLITFUSE_UNROLL
      for (int turn = kVectors; turn < 4; turn += kVectors) parts[part] += turns[turn];
    }
    const Floats scores = Target::kShufflesKeys
                              ? sum_quads(parts, LaneIndices{})
                              : by_key_and_row<S::kWidth, Used>(sum_each(parts), LaneIndices{});
    writer.write<S>(first + key, scores, adds);
  }
}

SPLITFUSE_TARGET_END
