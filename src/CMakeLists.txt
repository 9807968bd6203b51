find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(splitfuse
  batch/checked_batch.cpp
  batch/replay.cpp
  batch/step.cpp
  batch/visibility.cpp
  cache/access.cpp
  cache/convolution.cpp
  cache/extension.cpp
  cache/kv_cache.cpp
  cache/ledger.cpp
  cache/pool.cpp
  cache/prefix_tree.cpp
  cache/sequences.cpp
  ceilings/ceilings.cpp
  core/arrays.cpp
  core/buffer.cpp
  core/cpu_quota.cpp
  core/dtype.cpp
  core/stats.cpp
  core/tasks.cpp
  core/version.cpp
  kernel/dispatch.cpp
  parallel/grid.cpp
  parallel/key_flows.cpp
  parallel/layer_run.cpp
  parallel/link.cpp
  parallel/parallel_plan.cpp
  parallel/parcel.cpp
  parallel/pass.cpp
  parallel/query_flow.cpp
  parallel/rows.cpp
  parallel/slot_transfer.cpp
  parallel/split_convolution.cpp
  parallel/step_layout.cpp
  parallel/token_fetch.cpp
  plan/arguments.cpp
  plan/execute.cpp
  plan/merge.cpp
  plan/plan.cpp
  plan/prefixes.cpp
  plan/schedule.cpp
  simd/cpu.cpp
)
add_library(splitfuse::splitfuse ALIAS splitfuse)
target_compile_features(splitfuse PUBLIC cxx_std_20)
target_compile_definitions(splitfuse PRIVATE SPLITFUSE_VERSION="${PROJECT_VERSION}")
target_include_directories(splitfuse
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(splitfuse PRIVATE OpenMP::OpenMP_CXX)
set_target_properties(splitfuse PROPERTIES POSITION_INDEPENDENT_CODE ON)

splitfuse_add_per_target(splitfuse kernel/kernels.cpp)

if(SPLITFUSE_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  find_package(Threads REQUIRED)
  add_library(splitfuse_mpi parallel/mpi.cpp)
  add_library(splitfuse::mpi ALIAS splitfuse_mpi)
  target_include_directories(splitfuse_mpi PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(splitfuse_mpi PUBLIC splitfuse MPI::MPI_CXX PRIVATE Threads::Threads)
  set_target_properties(splitfuse_mpi PROPERTIES POSITION_INDEPENDENT_CODE ON)
endif()
