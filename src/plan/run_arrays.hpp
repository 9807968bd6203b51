#pragma once

#include <array>

#include "splitfuse/options.hpp"

namespace splitfuse::detail {

/// An input array of `RunOptions`. The checks on overlap, the slicing and comparing on ranks, and
/// the Python keywords all follow from this table.
struct RunArray {
  enum Axes : uint8_t {
    kPerHead,  ///< [q_heads]
    kPerSink,  ///< [sinks, kv_heads, dim]
    kPerPair,  ///< Like a mask.
    kPerRow,   ///< With the token axes of `q`.
  };

  const char* name;
  ConstView RunOptions::*member;
  Axes axes;
};

inline constexpr std::array kRunArrays{
    RunArray{"alibi_slopes", &RunOptions::alibi_slopes, RunArray::kPerHead},
    RunArray{"sink_keys", &RunOptions::sink_keys, RunArray::kPerSink},
    RunArray{"sink_values", &RunOptions::sink_values, RunArray::kPerSink},
    RunArray{"sink_logits", &RunOptions::sink_logits, RunArray::kPerHead},
    RunArray{"mask", &RunOptions::mask, RunArray::kPerPair},
    RunArray{"bias", &RunOptions::bias, RunArray::kPerPair},
    RunArray{"bias_scales", &RunOptions::bias_scales, RunArray::kPerHead},
    RunArray{"q_rope", &RunOptions::q_rope, RunArray::kPerRow},
    RunArray{"new_keys", &RunOptions::new_keys, RunArray::kPerRow},
    RunArray{"new_values", &RunOptions::new_values, RunArray::kPerRow},
    RunArray{"selected", &RunOptions::selected, RunArray::kPerRow},
};

}  // namespace splitfuse::detail
