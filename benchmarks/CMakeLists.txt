find_package(benchmark REQUIRED)

# The micro-kernels are private headers, so they are compiled here as the library compiles them.
add_executable(splitfuse_microbenchmarks)
target_link_libraries(splitfuse_microbenchmarks PRIVATE splitfuse benchmark::benchmark_main)
splitfuse_add_per_target(splitfuse_microbenchmarks micro_kernels.cpp)
