# The examples and the manual's program of the release at RELEASED, on an installed splitfuse.
cmake_minimum_required(VERSION 3.21)
project(released_programs LANGUAGES CXX)

find_package(splitfuse 0.1 REQUIRED COMPONENTS mpi)
enable_testing()
include(${RELEASED}/cmake/mpi_test.cmake)
add_subdirectory(${RELEASED}/examples examples)

file(READ ${RELEASED}/docs/cpp-api.md text)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${text}")
file(CONFIGURE OUTPUT manual.cpp CONTENT "${CMAKE_MATCH_1}" @ONLY)
add_executable(manual ${CMAKE_CURRENT_BINARY_DIR}/manual.cpp)
target_link_libraries(manual PRIVATE splitfuse::splitfuse)
add_test(NAME manual COMMAND manual)
set_tests_properties(manual PROPERTIES PASS_REGULAR_EXPRESSION "^3 keys: 2\n4 keys: 2.5\n5 keys: 3\n$")
