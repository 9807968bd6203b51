find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(splitfuse
  core/arrays.cpp
  core/buffer.cpp
  core/dtype.cpp
  core/tasks.cpp
  core/version.cpp
)
add_library(splitfuse::splitfuse ALIAS splitfuse)
target_compile_features(splitfuse PUBLIC cxx_std_20)
target_compile_definitions(splitfuse PRIVATE SPLITFUSE_VERSION="${PROJECT_VERSION}")
target_include_directories(splitfuse
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(splitfuse PRIVATE OpenMP::OpenMP_CXX)
set_target_properties(splitfuse PROPERTIES POSITION_INDEPENDENT_CODE ON)
