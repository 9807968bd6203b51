# Someone else's project, with splitfuse's source at VENDORED.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

add_compile_options(-Wall -Wextra)
add_subdirectory(${VENDORED} splitfuse)

add_executable(serving_loop ${VENDORED}/examples/serving_loop.cpp)
target_link_libraries(serving_loop PRIVATE splitfuse::splitfuse)
