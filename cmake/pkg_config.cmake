# splitfuse.pc. Its paths are relative to itself, so that an installation can be moved.

set(pc_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH pc_prefix ${pc_dir} ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH pc_includes ${pc_dir} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

# What a C compiler must add to a static library of C++.
set(pc_dependencies "")
if(NOT BUILD_SHARED_LIBS)
  set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
  list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
  list(TRANSFORM runtime PREPEND -l)
  if(SPLITFUSE_WITH_OPENMP)
    find_package(OpenMP REQUIRED QUIET COMPONENTS CXX)
    foreach(name IN LISTS OpenMP_CXX_LIB_NAMES)
      # GCC finds its own runtime, but not Clang's.
      if(NOT name MATCHES "^(gomp|pthread)$")
        get_filename_component(folder ${OpenMP_${name}_LIBRARY} DIRECTORY)
        list(APPEND runtime -L${folder})
      endif()
      list(APPEND runtime -l${name})
    endforeach()
  endif()
  if(SPLITFUSE_WITH_CUDA)
    list(APPEND runtime ${SPLITFUSE_CUDA_RUNTIME} -ldl -lrt)
  endif()
  list(JOIN runtime " " pc_dependencies)
  string(APPEND pc_dependencies " -pthread")
endif()

configure_file(cmake/splitfuse.pc.in splitfuse.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/splitfuse.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
