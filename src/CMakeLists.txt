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
  core/dtype.cpp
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

# The kernels, once per instruction set. simd/target.hpp turns each name into compiler features.
set(targets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND targets avx2 avx512 avx512_bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND targets neon)
endif()
foreach(target IN LISTS targets)
  string(TOUPPER ${target} upper)
  add_library(splitfuse_${target} OBJECT kernel/kernels.cpp)
  target_compile_features(splitfuse_${target} PRIVATE cxx_std_20)
  target_compile_definitions(splitfuse_${target} PRIVATE
    SPLITFUSE_TARGET=${target} SPLITFUSE_TARGET_NAME="${target}" SPLITFUSE_TARGET_${upper})
  # Only the explicit FMAs fuse: the copies of an unrolled loop must all round alike.
  target_compile_options(splitfuse_${target} PRIVATE
    -ffp-contract=off $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>
    $<$<CONFIG:Release>:-O2>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND target MATCHES "^avx")
    # GCC would park loop counters in vector registers, where they queue behind the products.
    target_compile_options(splitfuse_${target} PRIVATE
      -mtune-ctrl=^inter_unit_moves_to_vec,^inter_unit_moves_from_vec)
  endif()
  target_include_directories(splitfuse_${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
  set_target_properties(splitfuse_${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_sources(splitfuse PRIVATE $<TARGET_OBJECTS:splitfuse_${target}>)
endforeach()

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
