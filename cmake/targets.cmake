# Vector code is compiled once per instruction set. src/simd/target.hpp turns each name into
# compiler features.

function(splitfuse_add_per_target owner source)
  set(targets portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(APPEND targets avx2 avx512 avx512_bf16)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    list(APPEND targets neon)
  endif()
  foreach(target IN LISTS targets)
    string(TOUPPER ${target} upper)
    set(objects ${owner}_${target})
    add_library(${objects} OBJECT ${source})
    target_compile_features(${objects} PRIVATE cxx_std_20)
    target_compile_definitions(${objects} PRIVATE
      SPLITFUSE_TARGET=${target} SPLITFUSE_TARGET_NAME="${target}" SPLITFUSE_TARGET_${upper})
    # Only the explicit FMAs fuse: the copies of an unrolled loop must all round alike.
    # GCC 12 takes the "undefined" vectors within its own intrinsics for uninitialised ones.
    target_compile_options(${objects} PRIVATE
      -ffp-contract=off $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>
      $<$<CONFIG:Release>:-O2>)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND target MATCHES "^avx")
      # GCC would park loop counters in vector registers, where they queue behind the products.
      target_compile_options(${objects} PRIVATE
        -mtune-ctrl=^inter_unit_moves_to_vec,^inter_unit_moves_from_vec)
    endif()
    target_include_directories(${objects} PRIVATE
      ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
    set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_sources(${owner} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
endfunction()
