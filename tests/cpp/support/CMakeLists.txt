# What the tests and the fuzzer share. It knows nothing of GoogleTest, but for harness.hpp.
add_library(splitfuse_test_support STATIC
  array.cpp call.cpp case.cpp case_cache.cpp oracle.cpp recipe.cpp)
target_include_directories(splitfuse_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(splitfuse_test_support PUBLIC splitfuse::splitfuse)
target_compile_options(splitfuse_test_support PRIVATE -O2)
