find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(support)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(splitfuse_tests ${test_sources})
target_link_libraries(splitfuse_tests PRIVATE splitfuse_test_support GTest::gtest_main Threads::Threads)
# The tests' own code takes far longer to compile than to run.
target_compile_options(splitfuse_tests PRIVATE -O1)

add_test(NAME splitfuse_tests COMMAND splitfuse_tests --gtest_brief=1)
