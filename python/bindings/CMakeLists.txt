find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  arrays.cpp
  batch.cpp
  communicator.cpp
  ceilings.cpp
  convolution.cpp
  frameworks.cpp
  kv_cache.cpp
  lists.cpp
  merge.cpp
  module.cpp
  options.cpp
  parallel_plan.cpp
  pickling.cpp
  plan.cpp
  replay.cpp
  runtime.cpp
  sequences.cpp
  step.cpp
  torch_modes.cpp
)
target_link_libraries(_core PRIVATE splitfuse::splitfuse)
# For pickling, the exit log and the benchmark's probes, which are not in the public headers.
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
install(TARGETS _core LIBRARY DESTINATION splitfuse COMPONENT python EXCLUDE_FROM_ALL)
