add_library(splitfuse_ggml MODULE
  attention.cpp
  graph_runner.cpp
  host.cpp
  node.cpp
  passes.cpp
  plans.cpp
  plugin.cpp
  requests.cpp
  team.cpp
  trial.cpp
  visible_columns.cpp
)
target_link_libraries(splitfuse_ggml PRIVATE splitfuse_embedded ${CMAKE_DL_LIBS})
# ggml's CPU backend keeps pointers into the plug-in, so it must never be unloaded.
target_link_options(splitfuse_ggml PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(splitfuse_ggml PROPERTIES
  OUTPUT_NAME ggml-splitfuse LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

if(SPLITFUSE_INSTALL)
  include(GNUInstallDirs)
  install(TARGETS splitfuse_ggml LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
if(SPLITFUSE_BUILD_PYTHON)
  install(TARGETS splitfuse_ggml LIBRARY DESTINATION splitfuse COMPONENT python EXCLUDE_FROM_ALL)
endif()
