find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT nanobind_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
splitfuse_compile_per_target(probes ${PROJECT_SOURCE_DIR}/benchmarks/probes/loops.cpp)
# NOMINSIZE, since half of a small call is spent here.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  ${sources} ${probes} ${PROJECT_SOURCE_DIR}/benchmarks/probes/measure.cpp)
target_link_libraries(_core PRIVATE splitfuse_static)
# Calls within the module are direct, and those into Python skip the PLT.
target_link_options(_core PRIVATE LINKER:-Bsymbolic-functions)
target_compile_options(_core PRIVATE -fno-plt)
# For the table of options, pickling, the exit log and the probes, which are not public.
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/benchmarks)
install(TARGETS _core LIBRARY DESTINATION splitfuse COMPONENT python EXCLUDE_FROM_ALL)

if(SPLITFUSE_BUNDLE_OPENMP)
  # A machine without a compiler may have no libgomp. The copy keeps its name, so that a process
  # loads only one, and it comes after PyTorch's in the search.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.so.1
    OUTPUT_VARIABLE libgomp OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(REAL_PATH ${libgomp} libgomp)
  install(PROGRAMS ${libgomp} DESTINATION splitfuse/lib RENAME libgomp.so.1
    COMPONENT python EXCLUDE_FROM_ALL)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib;$ORIGIN/lib")
endif()
