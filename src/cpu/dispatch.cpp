// Chooses among the targets that were built. No timing has a say, so results can be reproduced.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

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

class Candidate {
 public:
  constexpr explicit Candidate(const Routines* routines) : code(routines) {}

  /// Why this process may not use it, although the CPU has its instructions; or null.
  const char* obstacle() {
    std::call_once(asked_, [&] {
      obstacle_ = code->enable();
      if (obstacle_ == nullptr && code->was_only_emulated && !passes_self_check(*code))
        obstacle_ = "it gave wrong numbers in its self-check on this CPU (please report that)";
    });
    return obstacle_;
  }

  const Routines* code;

 private:
  std::once_flag asked_;
  const char* obstacle_ = nullptr;
};

constinit std::array candidates{
#define SPLITFUSE_EACH(target) Candidate(&target::kRoutines),
#include "targets.inc"
};

Candidate& named(std::string_view name) {
  return *std::ranges::find(candidates, name, [](const Candidate& each) { return each.code->isa; });
}

/// `argument` names the source of `name`, for the error.
const Routines* demanded(std::string_view argument, std::string_view name) {
  const std::vector<std::string_view> supported = supported_isas();
  if (std::ranges::count(supported, name) == 0) {
    std::string names;
    for (const std::string_view each : supported)
      names.append(names.empty() ? "" : ", ").append(each);
    fail("{} is '{}', but this CPU can run only {}", argument, name, names);
  }
  if (const char* obstacle = named(name).obstacle())
    fail("{} is '{}', but {}", argument, name, obstacle);
  return named(name).code;
}

const Routines* fastest() {
  for (const std::string_view name : supported_isas()) {
    const char* obstacle = named(name).obstacle();
    if (obstacle == nullptr) return named(name).code;
    std::fprintf(stderr, "splitfuse: not using the %s kernels, since %s\n",
                 std::string(name).c_str(), obstacle);
  }
  fail("no instruction set of this build runs on this CPU");
}

std::atomic<const Routines*> chosen = nullptr;

}  // namespace

std::vector<std::string_view> detail::targets_for(const Cpu& cpu) {
  const auto preference = [&](std::string_view name) { return named(name).code->preference(cpu); };
  std::vector<std::string_view> names;
  for (const Candidate& each : candidates) {
    if (each.code->preference(cpu) != 0) names.push_back(each.code->isa);
  }
  std::ranges::sort(names, std::greater(), preference);
  return names;
}

const Routines& detail::routines() {
  if (const Routines* current = chosen) return *current;
  static const Routines* const kDefault = [] {
    const char* forced = std::getenv("SPLITFUSE_ISA");  // NOLINT(concurrency-mt-unsafe): read once
    return forced != nullptr && *forced != '\0' ? demanded("SPLITFUSE_ISA", forced) : fastest();
  }();
  return *kDefault;
}

const Backend& CpuBackend::instance() {
  static constinit CpuBackend backend;
  routines();  // Choosing allocates, so it happens with the first cache, and not in its first step.
  return backend;
}

std::vector<std::string_view> supported_isas() { return targets_for(this_cpu()); }

std::string_view isa() { return routines().isa; }

void set_isa(std::string_view name) { chosen = demanded("isa", name); }

}  // namespace splitfuse
