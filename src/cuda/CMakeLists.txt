add_library(splitfuse_without_cuda OBJECT without_cuda.cpp)
splitfuse_use_internals(splitfuse_without_cuda)

# Plain C++, which the tests also link to their emulator.
add_library(splitfuse_cuda_host OBJECT EXCLUDE_FROM_ALL
  backend.cpp cache_rows.cpp plan.cpp schedule.cpp self_check.cpp support.cpp workspace.cpp)
splitfuse_use_internals(splitfuse_cuda_host)

if(SPLITFUSE_WITH_CUDA)
  add_library(splitfuse_cuda_runtime OBJECT runtime.cpp)
  splitfuse_use_internals(splitfuse_cuda_runtime)
  target_include_directories(splitfuse_cuda_runtime SYSTEM PRIVATE
    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

  add_library(splitfuse_cuda_kernels OBJECT kernels/kernels.cpp)
  set_source_files_properties(kernels/kernels.cpp PROPERTIES LANGUAGE CUDA)
  target_include_directories(splitfuse_cuda_kernels PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  # Only the explicit FMAs fuse, so that the emulator rounds as the source says. The options replace
  # the project's, which are not nvcc's.
  set(options --fmad=false)
  if(SPLITFUSE_CUDA_STRICT)
    list(APPEND options --Werror=all-warnings -Xptxas=-v,--warn-on-spills,--warn-on-local-memory-usage)
  endif()
  set_target_properties(splitfuse_cuda_kernels PROPERTIES
    CUDA_STANDARD 20 POSITION_INDEPENDENT_CODE ON COMPILE_OPTIONS "${options}")
endif()

function(splitfuse_add_cuda library)
  if(NOT SPLITFUSE_WITH_CUDA)
    target_sources(${library} PRIVATE $<TARGET_OBJECTS:splitfuse_without_cuda>)
    return()
  endif()
  foreach(part host runtime kernels)
    target_sources(${library} PRIVATE $<TARGET_OBJECTS:splitfuse_cuda_${part}>)
  endforeach()
  target_link_libraries(${library} PRIVATE ${SPLITFUSE_CUDA_RUNTIME} ${CMAKE_DL_LIBS} rt pthread)
endfunction()
