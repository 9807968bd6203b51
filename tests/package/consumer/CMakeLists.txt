# Someone else's project, which uses splitfuse either installed or from its source.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

if(VENDORED)
  add_subdirectory(${VENDORED} splitfuse)
else()
  find_package(splitfuse 0.1 REQUIRED COMPONENTS ${COMPONENTS})
endif()

add_executable(example ${EXAMPLE})
target_link_libraries(example PRIVATE splitfuse::splitfuse $<TARGET_NAME_IF_EXISTS:splitfuse::mpi>)
