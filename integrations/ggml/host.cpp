#include "host.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "row_types.hpp"

namespace splitfuse::ggml {
namespace {

constexpr int kOldestApi = 2;
constexpr int kNewestApi = 3;
constexpr std::pair kOldestVersion{0, 9};
constexpr int kNewestMajorVersion = 1;

void expect(bool condition, const std::string& otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

/// The caller's library and all that it links, even if their symbols are not global.
void* library_at(const void* address) {
  Dl_info info{};
  void* library =
      dladdr(address, &info) != 0 ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return library != nullptr ? library : RTLD_DEFAULT;
}

Functions find_functions(void* library) {
  Functions found{};
  const auto find = [&]<class Function>(Function& function, const std::string& name) {
    function = reinterpret_cast<Function>(dlsym(library, name.c_str()));
    return function != nullptr;
  };
  const auto need = [&](auto& function, const std::string& name) {
    expect(find(function, name), "this program does not export " + name);
  };
  need(found.version, "ggml_version");
  need(found.tensor_overhead, "ggml_tensor_overhead");
  need(found.op_name, "ggml_op_name");
  need(found.type_name, "ggml_type_name");
  need(found.blck_size, "ggml_blck_size");
  need(found.type_size, "ggml_type_size");
  need(found.quantize_chunk, "ggml_quantize_chunk");
  need(found.init, "ggml_init");
  need(found.free, "ggml_free");
  need(found.new_tensor_4d, "ggml_new_tensor_4d");
  need(found.view_tensor, "ggml_view_tensor");
  need(found.get_data, "ggml_get_data");
  need(found.custom_4d, "ggml_custom_4d");
  need(found.flash_attn_ext, "ggml_flash_attn_ext");
  need(found.flash_attn_ext_add_sinks, "ggml_flash_attn_ext_add_sinks");
  find(found.flash_attn_ext_rows, "ggml_flash_attn_ext_rows");
  find(found.flash_attn_ext_set_n_kv_max, "ggml_flash_attn_ext_set_n_kv_max");
  need(found.new_graph_custom, "ggml_new_graph_custom");
  need(found.build_forward_expand, "ggml_build_forward_expand");
  need(found.graph_n_nodes, "ggml_graph_n_nodes");
  need(found.graph_nodes, "ggml_graph_nodes");
  need(found.backend_dev_by_type, "ggml_backend_dev_by_type");
  need(found.backend_dev_backend_reg, "ggml_backend_dev_backend_reg");
  need(found.backend_reg_get_proc_address, "ggml_backend_reg_get_proc_address");
  need(found.backend_dev_init, "ggml_backend_dev_init");
  need(found.backend_free, "ggml_backend_free");
  need(found.backend_graph_compute_async, "ggml_backend_graph_compute_async");
  return found;
}

/// ggml's tables of functions have gained entries in the middle, without a new API version. Its
/// public functions only forward to an entry, so giving one a decoy table shows which.
class Decoy {
 public:
  template <class Object, class Result, class... Rest>
  static size_t slot_called_by(Result (*function)(Object*, Rest...), const char* name) {
    auto table = make_table(std::make_index_sequence<kSize>());
    num_calls_ = 0;
    function(reinterpret_cast<Object*>(table.data()), Rest{}...);
    expect(num_calls_ == 1, std::string(name) + " works in an unknown way");
    return last_called_;
  }

 private:
  static constexpr size_t kSize = 64;
  static inline size_t last_called_ = 0;
  static inline int num_calls_ = 0;

  template <size_t Index>
  static void* entry() {
    last_called_ = Index;
    ++num_calls_;
    return nullptr;
  }

  template <size_t... Indices>
  static std::array<void* (*)(), kSize> make_table(std::index_sequence<Indices...> /*indices*/) {
    return {&entry<Indices>...};
  }
};

}  // namespace

Host::Host(const void* caller) : Functions(find_functions(library_at(caller))) {
  check_versions();
  check_types();
  examine_tensors();
  find_slots();
}

OwnedContext Host::new_context(size_t num_bytes) const {
  OwnedContext context(init({.mem_size = num_bytes, .mem_buffer = nullptr, .no_alloc = false}),
                       free);
  if (context == nullptr) throw std::bad_alloc();
  return context;
}

void Host::check_versions() {
  std::pair number{0, 0};
  const bool is_number = std::sscanf(version(), "%d.%d", &number.first, &number.second) == 2;
  expect(is_number && number >= kOldestVersion && number.first <= kNewestMajorVersion,
         std::string("ggml is version ") + version() + ", and only 0.9 to 1.x are known");

  cpu = backend_dev_by_type(kCpuDevice);
  expect(cpu != nullptr, "ggml has no CPU backend");
  cpu_registry = backend_dev_backend_reg(cpu);
  expect(cpu_registry != nullptr, "ggml's CPU backend has no registry");
  const int api = cpu_registry->api_version;
  expect(kOldestApi <= api && api <= kNewestApi,
         "ggml's backend API is version " + std::to_string(api) + ", and only 2 and 3 are known");
}

void Host::check_types() const {
  for (const RowType& row : kRowTypes) {
    expect(type_name(row.type) == row.ggml_name && blck_size(row.type) == row.block_channels &&
               std::cmp_equal(type_size(row.type), row.block_bytes),
           "ggml's type " + std::string(row.ggml_name) + " has another number or size");
  }
  expect(type_name(kI32) == std::string_view("i32"), "ggml's type i32 has another number");
}

void Host::examine_tensors() {
  expect(tensor_overhead() == sizeof(Tensor) + kObjectBytes, "ggml's tensors have another size");
  const OwnedContext owned = new_context(64 << 10);
  Context* context = owned.get();
  Tensor* q = new_tensor_4d(context, kF32, 2, 3, 5, 7);
  Tensor* k = new_tensor_4d(context, kBF16, 2, 4, 1, 7);
  Tensor* v = view_tensor(context, k);
  Tensor* mask = new_tensor_4d(context, kF16, 4, 64, 1, 1);  // Older releases want 64 rows.
  Tensor* sinks = new_tensor_4d(context, kF32, 5, 1, 1, 1);
  Tensor* node = flash_attn_ext(context, q, k, v, mask, 0.5F, 2.0F, 3.0F);
  flash_attn_ext_add_sinks(node, sinks);

  const auto bits = [](float value) { return std::bit_cast<int32_t>(value); };
  using std::ranges::equal;
  expect(k->type == kBF16 && equal(q->ne, std::array<int64_t, 4>{2, 3, 5, 7}) &&
             equal(q->nb, std::array<size_t, 4>{4, 8, 24, 120}) && q->data == get_data(q) &&
             v->view_src == k && equal(node->src, std::array<Tensor*, 10>{q, k, v, mask, sinks}) &&
             equal(node->op_params, std::array<int32_t, 16>{bits(0.5F), bits(2.0F), bits(3.0F)}) &&
             op_name(node->op) == std::string_view("FLASH_ATTN_EXT"),
         "ggml's attention nodes have another layout");
  attention_op = node->op;

  build_forward_expand(new_graph_custom(context, 16, false), node);
  compute_flags = node->flags;
}

void Host::find_slots() {
  const size_t lookup =
      Decoy::slot_called_by(backend_reg_get_proc_address, "ggml_backend_reg_get_proc_address");
  expect(lookup * sizeof(void*) == offsetof(Registry, get_proc_address),
         "ggml's registries have another layout");
  init_slot.index = Decoy::slot_called_by(backend_dev_init, "ggml_backend_dev_init");
  free_slot.index = Decoy::slot_called_by(backend_free, "ggml_backend_free");
  compute_slot.index =
      Decoy::slot_called_by(backend_graph_compute_async, "ggml_backend_graph_compute_async");
}

}  // namespace splitfuse::ggml
