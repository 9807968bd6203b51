# Needs Clang, so it is built only by name: see `make fuzz`.
add_executable(splitfuse_fuzzer EXCLUDE_FROM_ALL api_fuzzer.cpp damage.cpp)
target_link_libraries(splitfuse_fuzzer PRIVATE splitfuse_test_support)
target_link_options(splitfuse_fuzzer PRIVATE -fsanitize=fuzzer)

# The loader of cache files. Without the kernels it builds in seconds.
set(loader batch/checked_batch cache/file cache/kv_cache cache/scales core/arrays core/buffer core/device
  core/dtype cuda/without_cuda file/crc32 file/disk file/header file/tensor_file format/formats format/int4)
list(TRANSFORM loader REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
add_executable(splitfuse_file_fuzzer EXCLUDE_FROM_ALL file_fuzzer.cpp ${loader})
splitfuse_use_internals(splitfuse_file_fuzzer)
# Comparisons guide it to the names and numbers of a header.
target_compile_options(splitfuse_file_fuzzer PRIVATE -fsanitize=fuzzer-no-link -fsanitize-coverage=trace-cmp)
target_link_options(splitfuse_file_fuzzer PRIVATE -fsanitize=fuzzer)
