#include "core/cpu_quota.hpp"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <sstream>

#include "core/arithmetic.hpp"

namespace splitfuse::detail {
namespace {

bool lists_cpu(const std::string& names) { return ("," + names + ",").find(",cpu,") != names.npos; }

/// The process's group in the unified hierarchy (cgroup v2), or else in that of the CPU controller.
std::string group_of(const std::string& proc, bool is_unified) {
  std::ifstream file(proc + "/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    if (is_unified ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return {};
}

/// A group without a limit says "max" or -1.
int64_t quota_in(const std::string& folder, bool is_unified) {
  int64_t quota = 0;
  int64_t period = 0;
  if (is_unified) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : INT32_MAX;
}

}  // namespace

std::optional<int> cpu_quota(const std::string& proc) {
  int64_t least = INT32_MAX;
  std::ifstream mounts(proc + "/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const size_t separator = line.find(" - cgroup");
    if (separator == line.npos) continue;
    std::string skipped, root, mount, type, options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> mount;
    std::istringstream(line.substr(separator)) >> skipped >> type >> skipped >> options;
    const bool is_unified = type == "cgroup2";
    if (!is_unified && !lists_cpu(options)) continue;

    // A container may have only its own part of the hierarchy mounted. Every ancestor limits it.
    std::string group = group_of(proc, is_unified);
    if (root != "/") group = group.starts_with(root) ? group.substr(root.size()) : "";
    for (;; group.resize(group.rfind('/'))) {
      least = std::min(least, quota_in(mount + group, is_unified));
      if (!group.starts_with('/')) break;
    }
  }
  return least == INT32_MAX ? std::nullopt : std::optional(static_cast<int>(least));
}

}  // namespace splitfuse::detail
