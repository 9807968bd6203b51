# nvcc, and the CUDA runtime. That is linked statically, so the library loads without a driver.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for A100 and H100, and PTX that later GPUs compile at first use.
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real)
endif()
option(SPLITFUSE_CUDA_STRICT "Fail on any warning of nvcc, and on spilled registers" OFF)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

# FindCUDAToolkit fails on NVIDIA's Python packages, which have no libcudart.so.
get_filename_component(cuda_programs ${CMAKE_CUDA_COMPILER} DIRECTORY)
find_library(SPLITFUSE_CUDA_RUNTIME cudart_static REQUIRED
  HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} ${cuda_programs}/../lib)
