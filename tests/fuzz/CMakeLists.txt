# Needs Clang, so it is built only by name: see `make fuzz`.
add_executable(splitfuse_fuzzer EXCLUDE_FROM_ALL api_fuzzer.cpp damage.cpp)
target_link_libraries(splitfuse_fuzzer PRIVATE splitfuse_test_support)
target_link_options(splitfuse_fuzzer PRIVATE -fsanitize=fuzzer)
