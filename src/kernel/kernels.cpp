// Compiled once per instruction set.

#include "kernel/kernels.hpp"

#include "ceilings/probes.hpp"
#include "kernel/attend.hpp"
#include "kernel/convolve.hpp"
#include "kernel/rows.hpp"
#include "simd/target.hpp"

namespace splitfuse::SPLITFUSE_TARGET {

extern const Kernels kKernels;
constinit const Kernels kKernels{
    .isa = SPLITFUSE_TARGET_NAME,
    .attend = attend,
    .path_of = path_of,
    .widen_row = widen_row,
    .narrow_row = narrow_row,
    .add_row = add_row,
    .normalize_row = normalize_row,
    .convolve_row = convolve_row,
    .probes = &kProbes,
};

}  // namespace splitfuse::SPLITFUSE_TARGET
