# The plug-in's tests that need ggml's headers and libraries. `make test-llama` builds them.
cmake_minimum_required(VERSION 3.21)
project(splitfuse_llama_tests LANGUAGES CXX)

set(LLAMA_SOURCE "" CACHE PATH "llama.cpp's source")
set(LLAMA_BIN "" CACHE PATH "The folder of its libraries")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(plugin ${CMAKE_CURRENT_SOURCE_DIR}/../../integrations/ggml)

find_package(GTest REQUIRED)
add_compile_options(-Wall -Wextra)
include_directories(${plugin} ${plugin}/../../include)
include_directories(SYSTEM ${LLAMA_SOURCE}/ggml/include ${LLAMA_SOURCE}/ggml/src)
link_libraries(${LLAMA_BIN}/libggml.so ${LLAMA_BIN}/libggml-base.so ${CMAKE_DL_LIBS})

add_executable(plugin_tests abi_test.cpp graph_test.cpp passes_test.cpp scene.cpp
  ${plugin}/host.cpp ${plugin}/passes.cpp ${plugin}/requests.cpp ${plugin}/team.cpp
  ${plugin}/visible_columns.cpp)
target_link_libraries(plugin_tests PRIVATE GTest::gtest)

add_executable(altered_host altered_host.cpp)
set_target_properties(altered_host PROPERTIES ENABLE_EXPORTS ON)
