# Builds as part of splitfuse, or alone against an installed copy:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.21)
project(splitfuse_examples LANGUAGES CXX)

if(NOT TARGET splitfuse::splitfuse)
  find_package(splitfuse REQUIRED OPTIONAL_COMPONENTS mpi)
endif()
enable_testing()

add_executable(serving_loop serving_loop.cpp)
target_link_libraries(serving_loop PRIVATE splitfuse::splitfuse)
add_test(NAME serving_loop COMMAND serving_loop)

if(TARGET splitfuse::mpi)
  add_executable(context_parallel context_parallel.cpp)
  target_link_libraries(context_parallel PRIVATE splitfuse::splitfuse splitfuse::mpi)
  if(COMMAND splitfuse_add_mpi_test)
    splitfuse_add_mpi_test(context_parallel 3)
  endif()
endif()
