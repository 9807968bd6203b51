#include "splitfuse/runtime.hpp"

#include <vector>

#include "capi/boundary.hpp"
#include "splitfuse/stats.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::guarded, capi::lasting_name, capi::required, capi::returning;

const char* splitfuse_version() { return SPLITFUSE_VERSION; }

splitfuse_status splitfuse_set_num_threads(int count) {
  return guarded([&] { sf::set_num_threads(count); });
}

int splitfuse_num_threads() { return sf::num_threads(); }

splitfuse_status splitfuse_set_parallel_for(splitfuse_parallel_for parallel_for, void* context) {
  using Body = std::function<void(int)>;
  return guarded([&] {
    if (parallel_for == nullptr) return sf::set_parallel_for({});
    sf::set_parallel_for([parallel_for, context](int count, const Body& body) {
      const auto task = [](void* of, int index) { (*static_cast<const Body*>(of))(index); };
      parallel_for(context, count, task, const_cast<Body*>(&body));
    });
  });
}

splitfuse_status splitfuse_supported_isas(const char** names, int64_t capacity, int64_t* count) {
  return guarded([&] {
    std::vector<const char*> list;
    for (const std::string_view name : sf::supported_isas()) list.push_back(lasting_name(name));
    capi::store_list("names", list, names, capacity, count);
  });
}

splitfuse_status splitfuse_isa(const char** name) {
  return returning("name", name, [] { return lasting_name(sf::isa()); });
}

splitfuse_status splitfuse_set_isa(const char* name) {
  return guarded([&] { sf::set_isa(&required("name", name)); });
}

splitfuse_status splitfuse_stats(void (*visit)(void* context, const splitfuse_kernel_stats* stats),
                                 void* context) {
  return guarded([&] {
    required("visit", visit);
    for (const auto& [kernel, each] : sf::stats()) {
      std::vector<splitfuse_slow_path> slow_paths;
      for (const auto& [reason, calls] : each.slow_paths) {
        slow_paths.push_back({reason.c_str(), calls});
      }
      const splitfuse_kernel_stats stats{.struct_size = sizeof(stats),
                                         .kernel = kernel.c_str(),
                                         .calls = each.calls,
                                         .tokens = each.tokens,
                                         .bytes_read = each.bytes_read,
                                         .seconds = each.seconds,
                                         .slow_paths = slow_paths.data(),
                                         .num_slow_paths = std::ssize(slow_paths)};
      visit(context, &stats);
    }
  });
}

void splitfuse_reset_stats() { sf::reset_stats(); }
