# What the tests and the fuzzer share.
add_library(splitfuse_test_support STATIC
  allocations.cpp
  array.cpp
  call.cpp
  case.cpp
  case_cache.cpp
  case_selection.cpp
  formats.cpp
  lopsided.cpp
  oracle.cpp
  ramp.cpp
  recipe.cpp
)
target_include_directories(splitfuse_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(splitfuse_test_support PUBLIC splitfuse::splitfuse GTest::gtest)
target_compile_options(splitfuse_test_support PRIVATE -O2)
# Instrumented, building and checking a case would take far longer than the library does.
set_source_files_properties(array.cpp call.cpp case.cpp case_cache.cpp lopsided.cpp oracle.cpp
  case_selection.cpp formats.cpp recipe.cpp
  PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
