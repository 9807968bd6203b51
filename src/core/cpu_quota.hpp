#pragma once

#include <optional>
#include <string>

namespace splitfuse::detail {

/// The CPUs' worth of time that this process's control groups allow it, rounded up. A container
/// that is limited in this way still sees all of its host's CPUs. `proc` is the process's folder.
std::optional<int> cpu_quota(const std::string& proc = "/proc/self");

}  // namespace splitfuse::detail
