add_library(splitfuse_without_cuda OBJECT without_cuda.cpp)
splitfuse_use_internals(splitfuse_without_cuda)

function(splitfuse_add_cuda library)
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:splitfuse_without_cuda>)
endfunction()
