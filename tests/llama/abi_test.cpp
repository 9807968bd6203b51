// The plug-in's own declarations, against ggml's headers.

#include "abi.hpp"

#include <ggml-backend-impl.h>
#include <ggml.h>
#include <gtest/gtest.h>

#include "host.hpp"

namespace splitfuse::ggml {
namespace {

#define EXPECT_SAME_FIELD(Ours, field, Theirs, their_field)        \
  EXPECT_EQ(offsetof(Ours, field), offsetof(Theirs, their_field)); \
  EXPECT_EQ(sizeof(decltype(Ours::field)), sizeof(decltype(std::declval<Theirs>().their_field)))

TEST(Abi, Tensor) {
  EXPECT_EQ(sizeof(Tensor), sizeof(ggml_tensor));
  EXPECT_SAME_FIELD(Tensor, type, ggml_tensor, type);
  EXPECT_SAME_FIELD(Tensor, ne, ggml_tensor, ne);
  EXPECT_SAME_FIELD(Tensor, nb, ggml_tensor, nb);
  EXPECT_SAME_FIELD(Tensor, op, ggml_tensor, op);
  EXPECT_SAME_FIELD(Tensor, op_params, ggml_tensor, op_params);
  EXPECT_SAME_FIELD(Tensor, flags, ggml_tensor, flags);
  EXPECT_SAME_FIELD(Tensor, src, ggml_tensor, src);
  // NOLINTNEXTLINE(bugprone-sizeof-expression): the size of the pointer is what is meant
  EXPECT_SAME_FIELD(Tensor, view_src, ggml_tensor, view_src);
  EXPECT_SAME_FIELD(Tensor, data, ggml_tensor, data);
}

TEST(Abi, RegistryAndContextParams) {
  EXPECT_EQ(sizeof(Registry), sizeof(ggml_backend_reg));
  EXPECT_SAME_FIELD(Registry, api_version, ggml_backend_reg, api_version);
  EXPECT_SAME_FIELD(Registry, get_name, ggml_backend_reg, iface.get_name);
  EXPECT_SAME_FIELD(Registry, get_device_count, ggml_backend_reg, iface.get_device_count);
  EXPECT_SAME_FIELD(Registry, get_device, ggml_backend_reg, iface.get_device);
  EXPECT_SAME_FIELD(Registry, get_proc_address, ggml_backend_reg, iface.get_proc_address);

  EXPECT_EQ(sizeof(ContextParams), sizeof(ggml_init_params));
  EXPECT_SAME_FIELD(ContextParams, mem_size, ggml_init_params, mem_size);
  EXPECT_SAME_FIELD(ContextParams, mem_buffer, ggml_init_params, mem_buffer);
  EXPECT_SAME_FIELD(ContextParams, no_alloc, ggml_init_params, no_alloc);
}

TEST(Abi, Constants) {
  const std::pair<int, int> pairs[] = {{kF32, GGML_TYPE_F32},
                                       {kF16, GGML_TYPE_F16},
                                       {kBF16, GGML_TYPE_BF16},
                                       {kQ8_0, GGML_TYPE_Q8_0},
                                       {kQ4_0, GGML_TYPE_Q4_0},
                                       {kI32, GGML_TYPE_I32},
                                       {kSuccess, GGML_STATUS_SUCCESS},
                                       {kFailed, GGML_STATUS_FAILED},
                                       {kAllocFailed, GGML_STATUS_ALLOC_FAILED},
                                       {kCpuDevice, GGML_BACKEND_DEVICE_TYPE_CPU},
                                       {kAllThreads, GGML_N_TASKS_MAX}};
  for (const auto& [ours, theirs] : pairs) EXPECT_EQ(ours, theirs);
}

TEST(Abi, WhatIsFoundAtRunTime) {
  const Host host(reinterpret_cast<const void*>(ggml_backend_load));
  EXPECT_EQ(host.attention_op, GGML_OP_FLASH_ATTN_EXT);
  EXPECT_EQ(host.compute_flags, GGML_TENSOR_FLAG_COMPUTE);
  EXPECT_EQ(host.init_slot.index * sizeof(void*),
            offsetof(ggml_backend_device, iface.init_backend));
  EXPECT_EQ(host.free_slot.index * sizeof(void*), offsetof(ggml_backend, iface.free));
  EXPECT_EQ(host.compute_slot.index * sizeof(void*), offsetof(ggml_backend, iface.graph_compute));
}

}  // namespace
}  // namespace splitfuse::ggml
