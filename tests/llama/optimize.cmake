# Included into llama.cpp's own build. The libraries that run a model are compiled as in any
# release. Argument parsers, HTTP and the like are not optimised, which halves the time to build.

function(splitfuse_optimize_model_code)
  foreach(target ggml ggml-base ggml-cpu llama)
    target_compile_options(${target} PRIVATE -O3)
  endforeach()
  # It fills gigabytes with random numbers.
  target_compile_options(test-backend-ops PRIVATE -O1)
endfunction()

cmake_language(DEFER CALL splitfuse_optimize_model_code)
