# The headers, the libraries and what `find_package(splitfuse)` needs.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/splitfuse)

install(DIRECTORY include/splitfuse TYPE INCLUDE)
install(FILES include/splitfuse.h TYPE INCLUDE)
include(cmake/pkg_config.cmake)
install(TARGETS splitfuse EXPORT splitfuse-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT splitfuse-targets NAMESPACE splitfuse:: DESTINATION ${package_dir})

# Exported apart, so that only programs that ask for it need MPI.
if(TARGET splitfuse_mpi)
  set_target_properties(splitfuse_mpi PROPERTIES EXPORT_NAME mpi)
  install(TARGETS splitfuse_mpi EXPORT splitfuse-mpi-targets)
  install(EXPORT splitfuse-mpi-targets NAMESPACE splitfuse:: DESTINATION ${package_dir})
endif()

# Programs keep working in every later release.
write_basic_package_version_file(splitfuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/splitfuse-config.cmake.in splitfuse-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/splitfuse-config.cmake
  ${PROJECT_BINARY_DIR}/splitfuse-config-version.cmake DESTINATION ${package_dir})
