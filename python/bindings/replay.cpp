#include "splitfuse/replay.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "batch.hpp"

namespace splitfuse::python {

void bind_replay(nb::module_& module) {
  nb::enum_<AttentionState>(module, "AttentionState",
                            "A label for a batch. It never changes a result.")
      .value("PREFILL_NO_CACHE", AttentionState::kPrefillNoCache)
      .value("PREFILL_CACHE_HIT", AttentionState::kPrefillCacheHit)
      .value("DECODE_ONLY", AttentionState::kDecodeOnly)
      .value("CHUNKED_PREFILL", AttentionState::kChunkedPrefill)
      .value("SPEC_DECODING", AttentionState::kSpecDecoding);

  nb::borrow<nb::class_<PyBatch>>(nb::type<PyBatch>())
      .def(
          "attention_state",
          [](const PyBatch& self, const IndicesArg& num_drafts, bool chunked_prefill) {
            const Array drafts = Array::indices("num_drafts", num_drafts);
            return attention_state(self.view(), drafts.view(), chunked_prefill);
          },
          "num_drafts"_a = nb::none(), nb::kw_only(), "chunked_prefill"_a = true,
          "What kind of step this is. `num_drafts` counts the drafts among each request's tokens.")
      .def(
          "decode_first_order",
          [](const PyBatch& self, int64_t decode_threshold) {
            RequestOrder order = decode_first_order(self.view(), decode_threshold);
            return std::pair(std::move(order.requests), order.num_decodes);
          },
          "decode_threshold"_a = 1,
          "Returns (the indices of the requests, the number of decodes).\n\n"
          "Requests of up to `decode_threshold` tokens come first, then longer ones, then\n"
          "padding. Each group keeps its order.");

  module.def("bucket_sizes", &bucket_sizes, "largest"_a,
             "1, 2, 4, the multiples of 8 below `largest`, and `largest`.");
  module.def(
      "bucket_for",
      [](int64_t count, const IndicesArg& sizes) {
        return bucket_for(count, Array::indices("sizes", sizes).view());
      },
      "count"_a, "sizes"_a, "The smallest of `sizes` that holds `count`, or None.");
}

}  // namespace splitfuse::python
