// Chooses among the instruction sets that were built.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "core/require.hpp"
#include "kernel/kernels.hpp"
#include "simd/cpu.hpp"
#include "splitfuse/runtime.hpp"

namespace splitfuse {

// clang-format off
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

namespace {

/// Fastest first. In an array, since the first call into the library must not allocate.
std::span<const Kernels* const> supported() {
  static std::array<const Kernels*, 4> found;
  static const size_t kCount = [] {
    size_t count = 0;
#if defined(__x86_64__)
    const CpuFeatures cpu = detect_cpu();
    if (cpu.avx512_bf16) found[count++] = &avx512_bf16::kKernels;
    if (cpu.avx512) found[count++] = &avx512::kKernels;
    if (cpu.avx512_bf16 && cpu.has_slow_bf16_dot()) std::swap(found[0], found[1]);
    if (cpu.avx2) found[count++] = &avx2::kKernels;
#elif defined(__aarch64__)
    found[count++] = &neon::kKernels;
#endif
    found[count++] = &portable::kKernels;
    return count;
  }();
  return {found.data(), kCount};
}

const Kernels* find(std::string_view argument, std::string_view name) {
  const auto found = std::ranges::find(supported(), name, &Kernels::isa);
  if (found != supported().end()) return *found;
  std::string names;
  for (const Kernels* candidate : supported()) {
    names.append(names.empty() ? "" : ", ").append(candidate->isa);
  }
  fail("{} is '{}', but this CPU can run only {}", argument, name, names);
}

std::atomic<const Kernels*> chosen = nullptr;

}  // namespace

const Kernels& kernels() {
  if (const Kernels* current = chosen) return *current;
  static const Kernels* const kDefault = [] {
    const char* forced = std::getenv("SPLITFUSE_ISA");  // NOLINT(concurrency-mt-unsafe): read once
    return forced != nullptr && *forced != '\0' ? find("SPLITFUSE_ISA", forced) : supported()[0];
  }();
  return *kDefault;
}

std::vector<std::string_view> supported_isas() {
  std::vector<std::string_view> names;
  for (const Kernels* candidate : supported()) names.push_back(candidate->isa);
  return names;
}

std::string_view isa() { return kernels().isa; }

void set_isa(std::string_view name) { chosen = find("isa", name); }

}  // namespace splitfuse
