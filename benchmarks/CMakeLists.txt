find_package(benchmark REQUIRED)

# The micro-kernels are private headers, so they are compiled here as the library compiles them.
splitfuse_compile_per_target(objects micro_kernels.cpp)
add_executable(splitfuse_microbenchmarks ${objects})
target_link_libraries(splitfuse_microbenchmarks PRIVATE splitfuse_static benchmark::benchmark_main)
