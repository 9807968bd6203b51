# find_package(splitfuse) gives splitfuse::splitfuse; the component `mpi` adds splitfuse::mpi.

include(CMakeFindDependencyMacro)
find_dependency(OpenMP COMPONENTS CXX)
include(${CMAKE_CURRENT_LIST_DIR}/splitfuse-targets.cmake)

foreach(component IN LISTS splitfuse_FIND_COMPONENTS)
  if(component STREQUAL "mpi" AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/splitfuse-mpi-targets.cmake)
    find_dependency(MPI COMPONENTS CXX)
    include(${CMAKE_CURRENT_LIST_DIR}/splitfuse-mpi-targets.cmake)
    set(splitfuse_mpi_FOUND TRUE)
  elseif(splitfuse_FIND_REQUIRED_${component})
    set(splitfuse_FOUND FALSE)
    set(splitfuse_NOT_FOUND_MESSAGE
      "This splitfuse has no component '${component}'. For mpi, build it with SPLITFUSE_WITH_MPI=ON.")
  endif()
endforeach()
