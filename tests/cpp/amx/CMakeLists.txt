# The same tests on the `amx` target, and those that only it has.
add_executable(splitfuse_amx_tests emulator.cpp hosts_test.cpp instructions_test.cpp main.cpp)
target_link_libraries(splitfuse_amx_tests PRIVATE splitfuse_test_objects)
target_compile_options(splitfuse_amx_tests PRIVATE -O2)

# An emulated instruction takes microseconds, which is too slow for the long requests.
add_test(NAME splitfuse_amx_tests COMMAND splitfuse_amx_tests --gtest_brief=1
  --gtest_filter=-LongRequest.*:OutOfMemory.*:Soak*)
set_tests_properties(splitfuse_amx_tests PROPERTIES SKIP_RETURN_CODE 77)
