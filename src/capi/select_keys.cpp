#include "splitfuse/select_keys.hpp"

#include "capi/arguments.hpp"
#include "capi/handles.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::from_c, capi::guarded, capi::required;

splitfuse_status splitfuse_select_keys(const splitfuse_view* q, const splitfuse_kv_cache* cache,
                                       const splitfuse_batch* batch, const splitfuse_view* weights,
                                       const splitfuse_view* out,
                                       const splitfuse_select_options* options) {
  return guarded([&] {
    sf::select_keys(from_c("q", q), required("cache", cache), from_c(batch),
                    from_c("weights", weights), from_c("out", out), from_c(options));
  });
}
