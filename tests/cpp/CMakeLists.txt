set(SPLITFUSE_TEST_FILES "*_test.cpp" CACHE STRING "The test files to build: a list of patterns")
set(SPLITFUSE_GOOGLETEST_SOURCE "" CACHE PATH "GoogleTest's source, for a cross build")

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
if(SPLITFUSE_GOOGLETEST_SOURCE)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  add_subdirectory(${SPLITFUSE_GOOGLETEST_SOURCE} googletest)
  target_compile_options(gtest PRIVATE -O0)
else()
  find_package(GTest REQUIRED)
endif()

add_subdirectory(support)
add_subdirectory(ranks)
add_subdirectory(../fuzz fuzz)

file(GLOB test_sources CONFIGURE_DEPENDS ${SPLITFUSE_TEST_FILES})
add_library(splitfuse_test_objects OBJECT ${test_sources} ${PROJECT_SOURCE_DIR}/src/core/cpu_quota.cpp)
target_link_libraries(splitfuse_test_objects PUBLIC splitfuse_test_support OpenMP::OpenMP_CXX Threads::Threads)
target_include_directories(splitfuse_test_objects PUBLIC ${PROJECT_SOURCE_DIR}/src)
# The tests' own code takes far longer to compile than to run.
target_compile_options(splitfuse_test_objects PRIVATE $<IF:$<CONFIG:Release>,-O1,-O0>)

add_executable(splitfuse_tests)
target_link_libraries(splitfuse_tests PRIVATE splitfuse_test_objects GTest::gtest_main)
add_test(NAME splitfuse_tests COMMAND splitfuse_tests --gtest_brief=1)
if("amx" IN_LIST SPLITFUSE_TARGETS)
  add_subdirectory(amx)
endif()

# The program in the C++ manual is a test too.
set(manual ${PROJECT_SOURCE_DIR}/docs/cpp-api.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${manual})
file(READ ${manual} text)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${text}")
file(CONFIGURE OUTPUT manual.cpp CONTENT "${CMAKE_MATCH_1}" @ONLY)
add_executable(splitfuse_manual ${CMAKE_CURRENT_BINARY_DIR}/manual.cpp)
target_link_libraries(splitfuse_manual PRIVATE splitfuse::splitfuse)
add_test(NAME splitfuse_manual COMMAND splitfuse_manual)
set_tests_properties(splitfuse_manual PROPERTIES
  PASS_REGULAR_EXPRESSION "^3 keys: 2\n4 keys: 2.5\n5 keys: 3\n$")

add_executable(splitfuse_fingerprint EXCLUDE_FROM_ALL fingerprint.cpp)
target_link_libraries(splitfuse_fingerprint PRIVATE splitfuse_test_support)

add_executable(splitfuse_small_calls EXCLUDE_FROM_ALL ../cost/small_calls.cpp)
target_link_libraries(splitfuse_small_calls PRIVATE splitfuse_test_support)
