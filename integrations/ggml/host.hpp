#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "abi.hpp"

namespace splitfuse::ggml {

/// ggml's public functions, named without their prefix. They are looked up in the running program,
/// since linking them could bring a second ggml.
struct Functions {
  const char* (*version)();
  size_t (*tensor_overhead)();
  const char* (*op_name)(int32_t);
  const char* (*type_name)(Type);
  int64_t (*blck_size)(Type);
  size_t (*type_size)(Type);
  size_t (*quantize_chunk)(Type, const float*, void*, int64_t, int64_t, int64_t, const float*);

  Context* (*init)(ContextParams);
  void (*free)(Context*);
  Tensor* (*new_tensor_4d)(Context*, Type, int64_t, int64_t, int64_t, int64_t);
  Tensor* (*view_tensor)(Context*, Tensor*);
  void* (*get_data)(const Tensor*);
  Tensor* (*custom_4d)(Context*, Type, int64_t, int64_t, int64_t, int64_t, Tensor**, int, CustomOp,
                       int, void*);
  Tensor* (*flash_attn_ext)(Context*, Tensor*, Tensor*, Tensor*, Tensor*, float, float, float);
  void (*flash_attn_ext_add_sinks)(Tensor*, Tensor*);
  /// These two are null in older releases.
  Tensor* (*flash_attn_ext_rows)(Context*, Tensor*, Tensor*, Tensor*, Tensor*, Tensor*, float,
                                 float, float);
  void (*flash_attn_ext_set_n_kv_max)(Tensor*, int32_t);

  Graph* (*new_graph_custom)(Context*, size_t, bool);
  void (*build_forward_expand)(Graph*, Tensor*);
  int (*graph_n_nodes)(Graph*);
  Tensor** (*graph_nodes)(Graph*);

  Device* (*backend_dev_by_type)(int);
  Registry* (*backend_dev_backend_reg)(Device*);
  void* (*backend_reg_get_proc_address)(Registry*, const char*);
  InitBackend backend_dev_init;
  FreeBackend backend_free;
  ComputeGraph backend_graph_compute_async;
};

using OwnedContext = std::unique_ptr<Context, void (*)(Context*)>;

/// Where one of ggml's objects keeps a function: an index, counted in pointers.
template <class Function>
struct Slot {
  size_t index = 0;

  Function& in(void* object) const { return static_cast<Function*>(object)[index]; }
};

/// The ggml that loaded the plug-in.
struct Host : Functions {
  /// `caller` is an address in its code. Throws the reason if it is not laid out as `abi.hpp` says.
  explicit Host(const void* caller);

  [[nodiscard]] OwnedContext new_context(size_t num_bytes) const;

  Device* cpu = nullptr;
  Registry* cpu_registry = nullptr;
  /// Operators are renumbered from release to release.
  int32_t attention_op = 0;
  /// The flags of a node that is to be computed. Older releases have none.
  int32_t compute_flags = 0;

  Slot<InitBackend> init_slot;
  Slot<FreeBackend> free_slot;
  Slot<ComputeGraph> compute_slot;

 private:
  void check_versions();
  void check_types() const;
  void examine_tensors();
  void find_slots();
};

}  // namespace splitfuse::ggml
