# find_package(splitfuse) gives splitfuse::splitfuse; the component `mpi` adds splitfuse::mpi.

include(CMakeFindDependencyMacro)
find_dependency(OpenMP COMPONENTS CXX)
include(${CMAKE_CURRENT_LIST_DIR}/splitfuse-targets.cmake)

if("mpi" IN_LIST splitfuse_FIND_COMPONENTS
   AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/splitfuse-mpi-targets.cmake)
  find_dependency(Threads)
  find_package(MPI QUIET COMPONENTS CXX)  # The component may be optional.
  if(MPI_CXX_FOUND)
    include(${CMAKE_CURRENT_LIST_DIR}/splitfuse-mpi-targets.cmake)
    set(splitfuse_mpi_FOUND TRUE)
  endif()
endif()

foreach(splitfuse_component IN LISTS splitfuse_FIND_COMPONENTS)
  if(splitfuse_FIND_REQUIRED_${splitfuse_component} AND NOT splitfuse_${splitfuse_component}_FOUND)
    set(splitfuse_FOUND FALSE)
    set(splitfuse_NOT_FOUND_MESSAGE "The component '${splitfuse_component}' is missing. There is \
only mpi, which needs MPI and a splitfuse that was built with SPLITFUSE_WITH_MPI=ON.")
  endif()
endforeach()
