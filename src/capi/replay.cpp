#include "splitfuse/replay.hpp"

#include "capi/arguments.hpp"
#include "capi/handles.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::from_c, capi::guarded, capi::required, capi::returning, capi::store_list;

splitfuse_status splitfuse_get_attention_state(const splitfuse_batch* batch,
                                               const splitfuse_view* num_drafts,
                                               bool chunked_prefill,
                                               splitfuse_attention_state* state) {
  return returning("state", state, [&] {
    return static_cast<splitfuse_attention_state>(
        sf::attention_state(from_c(batch), from_c("num_drafts", num_drafts), chunked_prefill));
  });
}

splitfuse_status splitfuse_decode_first_order(const splitfuse_batch* batch,
                                              int64_t decode_threshold, int64_t* requests,
                                              int64_t capacity, int64_t* count,
                                              int64_t* num_decodes) {
  return returning("num_decodes", num_decodes, [&] {
    const sf::RequestOrder order = sf::decode_first_order(from_c(batch), decode_threshold);
    store_list("requests", order.requests, requests, capacity, count);
    return order.num_decodes;
  });
}

splitfuse_status splitfuse_bucket_sizes(int64_t largest, int64_t* sizes, int64_t capacity,
                                        int64_t* count) {
  return guarded([&] { store_list("sizes", sf::bucket_sizes(largest), sizes, capacity, count); });
}

splitfuse_status splitfuse_bucket_for(int64_t count, const splitfuse_view* sizes,
                                      splitfuse_optional_int* size) {
  return returning("size", size, [&] {
    const std::optional<int64_t> found = sf::bucket_for(count, from_c("sizes", sizes));
    return splitfuse_optional_int{found.value_or(0), found.has_value()};
  });
}

splitfuse_status splitfuse_pad(splitfuse_step* step, int64_t num_tokens,
                               const int64_t* num_requests) {
  return guarded(
      [&] { sf::pad(required("step", step), num_tokens, capi::optional_from_c(num_requests)); });
}
