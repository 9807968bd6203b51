// The entry point. ggml would move attention to a device of ours only at the price of turning off
// `-fa auto` and `kv_rows`. So the plug-in brings no device, and hooks the CPU's backends instead.

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "graph_runner.hpp"
#include "host.hpp"
#include "settings.hpp"
#include "trial.hpp"

namespace splitfuse::ggml {
namespace {

using SetReference = void (*)(Backend*, bool);

struct HookedBackend {
  HookedBackend(const Host& host, Backend* backend, CallCounts& counts)
      : free(host.free_slot.in(backend)),
        compute(host.compute_slot.in(backend)),
        runner(host, compute, counts) {}

  FreeBackend free;
  ComputeGraph compute;
  GraphRunner runner;
  /// Tests compare a backend with a reference one, which must stay ggml's own.
  bool is_reference = false;
};

struct Plugin {
  explicit Plugin(const void* caller) : host(caller) {}

  HookedBackend* find(Backend* backend) {
    const std::scoped_lock lock(mutex);
    const auto found = backends.find(backend);
    return found != backends.end() ? &found->second : nullptr;
  }

  Host host;
  CallCounts counts;
  /// ggml's own functions.
  InitBackend init_backend = nullptr;
  void* (*get_proc_address)(Registry*, const char*) = nullptr;

  std::mutex mutex;
  std::map<Backend*, HookedBackend> backends;
};

/// Never destroyed: a program may free its backends as it exits.
Plugin* plugin = nullptr;

Status compute_graph(Backend* backend, Graph* graph) {
  HookedBackend& hooked = *plugin->find(backend);
  return hooked.is_reference ? hooked.compute(backend, graph) : hooked.runner.run(backend, graph);
}

void free_backend(Backend* backend) {
  const FreeBackend free = plugin->find(backend)->free;
  {
    const std::scoped_lock lock(plugin->mutex);
    plugin->backends.erase(backend);
  }
  free(backend);
}

Backend* init_backend(Device* device, const char* params) {
  Backend* backend = plugin->init_backend(device, params);
  if (backend == nullptr) return nullptr;
  try {
    const std::scoped_lock lock(plugin->mutex);
    plugin->backends.try_emplace(backend, plugin->host, backend, plugin->counts);
  } catch (const std::bad_alloc&) {
    return backend;
  }
  plugin->host.free_slot.in(backend) = free_backend;
  plugin->host.compute_slot.in(backend) = compute_graph;
  return backend;
}

constexpr const char* kSetReference = "ggml_backend_cpu_set_use_ref";

void set_reference(Backend* backend, bool is_reference) {
  void* original = plugin->get_proc_address(plugin->host.cpu_registry, kSetReference);
  reinterpret_cast<SetReference>(original)(backend, is_reference);
  if (HookedBackend* hooked = plugin->find(backend)) hooked->is_reference = is_reference;
}

void* get_proc_address(Registry* registry, const char* name) {
  void* original = plugin->get_proc_address(registry, name);
  const bool is_wrapped = original != nullptr && name == std::string_view(kSetReference);
  return is_wrapped ? reinterpret_cast<void*>(set_reference) : original;
}

void log_counts() {
  const char* setting = std::getenv("SPLITFUSE_LOG");
  if (setting == nullptr || setting != std::string_view("1")) return;
  std::fprintf(stderr, "splitfuse: served %" PRId64 " of %" PRId64 " attention calls\n",
               plugin->counts.served.load(), plugin->counts.all.load());
}

/// Changes nothing in ggml until every check has passed.
Registry* install(const void* caller) noexcept {
  try {
    auto checked = std::make_unique<Plugin>(caller);
    const char* isa = nullptr;
    check(splitfuse_isa(&isa));  // A wrong SPLITFUSE_ISA is named here, and not as a failed trial.
    approximates();              // Likewise.
    check(splitfuse_set_parallel_for(Team::parallel_for, nullptr));
    run_trial(checked->host);
    plugin = checked.release();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "splitfuse: leaving attention to ggml: %s\n", error.what());
    return nullptr;
  }
  const Host& host = plugin->host;
  plugin->init_backend = std::exchange(host.init_slot.in(host.cpu), init_backend);
  plugin->get_proc_address = std::exchange(host.cpu_registry->get_proc_address, get_proc_address);
  std::atexit(log_counts);

  static Registry registry{.api_version = host.cpu_registry->api_version,
                           .get_name = [](Registry*) { return "splitfuse"; },
                           .get_device_count = [](Registry*) { return size_t{0}; },
                           .get_device = [](Registry*, size_t) -> Device* { return nullptr; },
                           .get_proc_address = nullptr,
                           .context = nullptr};
  return &registry;
}

}  // namespace
}  // namespace splitfuse::ggml

/// ggml may call it more than once.
extern "C" [[gnu::visibility("default")]] void* ggml_backend_init() {
  static void* const registry = splitfuse::ggml::install(__builtin_return_address(0));
  return registry;
}
