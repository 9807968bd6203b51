#include "capi/arguments.hpp"
#include "capi/handles.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::from_c, capi::guarded, capi::required;

splitfuse_status splitfuse_convolve(const splitfuse_view* x, const splitfuse_view* weight,
                                    const splitfuse_batch* batch,
                                    const splitfuse_convolution_state* state,
                                    const splitfuse_view* out,
                                    const splitfuse_convolution_options* options) {
  return guarded([&] {
    sf::convolve(from_c("x", x), from_c("weight", weight), from_c(batch), from_c(state),
                 from_c("out", out), from_c(options));
  });
}

splitfuse_status splitfuse_convolve_step(const splitfuse_view* x, const splitfuse_view* weight,
                                         const splitfuse_step* step,
                                         const splitfuse_view* state_rows,
                                         const splitfuse_view* out,
                                         const splitfuse_convolution_options* options) {
  return guarded([&] {
    sf::convolve(from_c("x", x), from_c("weight", weight), required("step", step),
                 from_c("state_rows", state_rows), from_c("out", out), from_c(options));
  });
}
