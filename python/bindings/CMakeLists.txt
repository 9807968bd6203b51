find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
splitfuse_compile_per_target(probes ${PROJECT_SOURCE_DIR}/benchmarks/probes/loops.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  ${sources} ${probes} ${PROJECT_SOURCE_DIR}/benchmarks/probes/measure.cpp)
target_link_libraries(_core PRIVATE splitfuse_static)
# For the table of options, pickling, the exit log and the probes, which are not public.
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/benchmarks)
install(TARGETS _core LIBRARY DESTINATION splitfuse COMPONENT python EXCLUDE_FROM_ALL)
