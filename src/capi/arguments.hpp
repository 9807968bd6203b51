#pragma once

// C arguments as C++ ones, and back. Nothing here allocates unless it throws.

#include <cstdint>
#include <optional>
#include <string_view>

#include "capi/boundary.hpp"
#include "splitfuse.h"
#include "splitfuse/batch.hpp"
#include "splitfuse/convolution.hpp"
#include "splitfuse/options.hpp"
#include "splitfuse/select_keys.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::detail::capi {

View from_c(std::string_view name, const splitfuse_view* view);
splitfuse_view to_c(const ConstView& view);

template <class Optional>
auto optional_from_c(std::string_view name, const Optional& number)
    -> std::optional<decltype(number.value)> {
  if (number.is_set) return number.value;
  if (number.value != 0) refuse(name, "has a value, but its is_set is false");
  return std::nullopt;
}

inline std::optional<int64_t> optional_from_c(const int64_t* number) {
  return number != nullptr ? std::optional(*number) : std::nullopt;
}

Shard from_c(const splitfuse_shard& shard);
splitfuse_shard to_c(const Shard& shard);

Batch from_c(const splitfuse_batch* given);
splitfuse_batch to_c(const Batch& batch);

Causal from_c(const splitfuse_causal& causal);
PlanOptions from_c(const splitfuse_plan_options* given);
RunOptions from_c(const splitfuse_run_options* given);
SelectOptions from_c(const splitfuse_select_options* given);
ConvolutionState from_c(const splitfuse_convolution_state* given);
ConvolutionOptions from_c(const splitfuse_convolution_options* given);

}  // namespace splitfuse::detail::capi
