// Stands for a ggml release that differs in one way, named by the first argument, and loads the
// plug-in twice. It prints whether the plug-in registered, and whether it hooked anything.

#include <dlfcn.h>
#include <ggml-backend-impl.h>
#include <ggml.h>

#include <cstdio>
#include <cstring>
#include <string_view>
#include <utility>

namespace {

std::string_view change;

template <class Function>
Function* original(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

ggml_status (*original_compute)(ggml_backend_t, ggml_cgraph*) = nullptr;

/// A ggml whose own attention has dropped the sinks.
ggml_status compute_without_sinks(ggml_backend_t backend, ggml_cgraph* graph) {
  ggml_tensor* node = ggml_graph_node(graph, -1);
  ggml_tensor* sinks = std::exchange(node->src[4], nullptr);
  const ggml_status status = original_compute(backend, graph);
  node->src[4] = sinks;
  return status;
}

}  // namespace

const char* ggml_version() {
  if (change == "newer") return "2.0.0";
  return change == "older" ? "0.0.6000" : original(ggml_version, __func__)();
}

size_t ggml_tensor_overhead() {
  return original(ggml_tensor_overhead, __func__)() + (change == "size" ? 16 : 0);
}

size_t ggml_type_size(ggml_type type) {
  return original(ggml_type_size, __func__)(type) +
         (change == "type" && type == GGML_TYPE_Q8_0 ? 2 : 0);
}

void ggml_flash_attn_ext_add_sinks(ggml_tensor* a, ggml_tensor* sinks) {
  a->src[change == "layout" ? 6 : 4] = sinks;
}

ggml_backend_t ggml_backend_dev_init(ggml_backend_dev_t device, const char* params) {
  ggml_backend_t backend = device->iface.init_backend(device, params);
  if (backend != nullptr && change == "meaning") {
    original_compute = std::exchange(backend->iface.graph_compute, compute_without_sinks);
  }
  return backend;
}

int main(int argc, char** argv) {
  if (argc != 4) return std::fputs("usage: altered_host CHANGE CPU_BACKEND PLUGIN\n", stderr), 2;
  ggml_backend_reg_t cpu = ggml_backend_load(argv[2]);
  ggml_backend_dev_t device = ggml_backend_reg_dev_get(cpu, 0);
  change = argv[1];
  if (change == "api") ++cpu->api_version;
  const auto hooks = [&] {
    return std::pair(device->iface.init_backend, cpu->iface.get_proc_address);
  };
  const auto before = hooks();

  const auto init =
      reinterpret_cast<ggml_backend_init_t>(dlsym(dlopen(argv[3], RTLD_NOW), "ggml_backend_init"));
  init();
  const bool has_registered = init() != nullptr;
  std::printf("%s, %s\n", has_registered ? "registered" : "not registered",
              hooks() != before ? "hooked" : "not hooked");
}
