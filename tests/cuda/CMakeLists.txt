# Built only by name: see mk/cuda.mk. The same tests run on the emulator and on a GPU.

function(splitfuse_cuda_test_objects name optimization)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  # The emulator's folder comes first, so that its primitives take the place of CUDA's.
  target_include_directories(${name} PRIVATE emulator . ../cpp)
  splitfuse_use_internals(${name})
  target_link_libraries(${name} PRIVATE GTest::gtest)
  # Shared memory changes its type between barriers.
  target_compile_options(${name} PRIVATE ${optimization} -ffp-contract=off -fno-strict-aliasing)
endfunction()

function(splitfuse_cuda_test_program name)
  add_executable(${name} EXCLUDE_FROM_ALL)
  target_link_libraries(${name} PRIVATE ${ARGN} cuda_tests splitfuse_test_support GTest::gtest_main)
endfunction()

if(BUILD_SHARED_LIBS OR CMAKE_CROSSCOMPILING)
  return()  # They use the library's internals, and run here.
endif()
if(NOT TARGET GTest::gtest_main)
  find_package(GTest REQUIRED)
endif()

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
splitfuse_cuda_test_objects(cuda_tests -O0 ${tests} on_gpu.cpp)

if(SPLITFUSE_WITH_CUDA)
  splitfuse_cuda_test_program(splitfuse_cuda_tests)
  target_sources(splitfuse_cuda_tests PRIVATE streams.cpp)
  target_include_directories(splitfuse_cuda_tests SYSTEM PRIVATE
    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()

# With these objects in a program, the linker takes no CUDA back end from the static library.
splitfuse_cuda_test_objects(cuda_emulator -O3 emulator/block.cpp emulator/runtime.cpp emulator/warp.cpp)
splitfuse_cuda_test_objects(cuda_emulated_kernels -O1 ${PROJECT_SOURCE_DIR}/src/cuda/kernels/kernels.cpp)
splitfuse_cuda_test_objects(cuda_host_tests -O0 emulator/host_test.cpp)
set(emulated splitfuse_cuda_host cuda_emulated_kernels cuda_emulator)
splitfuse_cuda_test_program(splitfuse_emulated_tests ${emulated} cuda_host_tests)

if(TARGET _core)
  # The extension's own objects, linked once more.
  add_library(splitfuse_emulated_core MODULE EXCLUDE_FROM_ALL $<TARGET_OBJECTS:_core>)
  get_target_property(libraries _core LINK_LIBRARIES)
  get_target_property(suffix _core SUFFIX)
  get_target_property(probes _core SOURCES)
  list(FILTER probes INCLUDE REGEX TARGET_OBJECTS)
  target_link_libraries(splitfuse_emulated_core PRIVATE ${emulated} ${probes} ${libraries})
  add_dependencies(splitfuse_emulated_core _core)
  set_target_properties(splitfuse_emulated_core PROPERTIES OUTPUT_NAME _core PREFIX "" SUFFIX ${suffix})
endif()

if(Python_EXECUTABLE)
  # The same tests, on a copy of the back end whose faults can be switched on.
  set(planted ${CMAKE_CURRENT_BINARY_DIR}/planted)
  get_target_property(copies splitfuse_cuda_host SOURCES)
  list(APPEND copies kernels/kernels.cpp)
  list(TRANSFORM copies PREPEND ${planted}/cuda/)
  file(GLOB_RECURSE originals ${PROJECT_SOURCE_DIR}/src/cuda/*.?pp)
  add_custom_command(OUTPUT ${copies} DEPENDS planted_faults.py ${originals}
    COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/planted_faults.py plant ${planted})
  splitfuse_cuda_test_objects(cuda_planted -O1 ${copies})
  target_include_directories(cuda_planted BEFORE PRIVATE emulator ${planted})
  target_compile_options(cuda_planted PRIVATE -include ${planted}/switches.hpp -w)
  set_target_properties(cuda_planted PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  splitfuse_cuda_test_program(splitfuse_planted_tests cuda_planted cuda_emulator cuda_host_tests)
endif()
