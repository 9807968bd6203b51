// Chooses among the targets that were built.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <span>

#include "core/require.hpp"
#include "cpu/backend.hpp"
#include "cpu/routines.hpp"
#include "splitfuse/runtime.hpp"

// clang-format off
#define SPLITFUSE_EACH(target) namespace splitfuse::detail::target { extern const Routines kRoutines; }
// clang-format on
#include "targets.inc"
#undef SPLITFUSE_EACH

namespace splitfuse {
namespace {

/// Fastest first. In an array, since the first call into the library must not allocate.
std::span<const Routines* const> supported() {
  static std::array all{
#define SPLITFUSE_EACH(target) &target::kRoutines,
#include "targets.inc"
  };
  static const auto kEnd = [] {
    std::ranges::sort(all, std::greater(), [](const Routines* each) { return each->preference(); });
    return std::ranges::find(all, 0, [](const Routines* each) { return each->preference(); });
  }();
  return {all.begin(), kEnd};
}

const Routines* find(std::string_view argument, std::string_view name) {
  const auto found = std::ranges::find(supported(), name, &Routines::isa);
  if (found != supported().end()) return *found;
  std::string names;
  for (const Routines* each : supported())
    names.append(names.empty() ? "" : ", ").append(each->isa);
  fail("{} is '{}', but this CPU can run only {}", argument, name, names);
}

std::atomic<const Routines*> chosen = nullptr;

}  // namespace

const Routines& detail::routines() {
  if (const Routines* current = chosen) return *current;
  static const Routines* const kDefault = [] {
    const char* forced = std::getenv("SPLITFUSE_ISA");  // NOLINT(concurrency-mt-unsafe): read once
    return forced != nullptr && *forced != '\0' ? find("SPLITFUSE_ISA", forced) : supported()[0];
  }();
  return *kDefault;
}

const Backend& CpuBackend::instance() {
  static constinit CpuBackend backend;
  return backend;
}

std::vector<std::string_view> supported_isas() {
  std::vector<std::string_view> names;
  for (const Routines* each : supported()) names.push_back(each->isa);
  return names;
}

std::string_view isa() { return routines().isa; }

void set_isa(std::string_view name) { chosen = find("isa", name); }

}  // namespace splitfuse
