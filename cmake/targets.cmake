# Vector code is compiled once per target. Each has a header of its name in src/cpu/simd/targets/.
set(targets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND targets avx2 avx512 avx512_vnni avx512_bf16 avx512_zen5 amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND targets neon neon_bf16)
endif()
if(SPLITFUSE_SKIP_TARGETS)
  list(FILTER targets EXCLUDE REGEX "${SPLITFUSE_SKIP_TARGETS}")
endif()
set(SPLITFUSE_TARGETS ${targets})
list(TRANSFORM targets REPLACE ".+" "SPLITFUSE_EACH(\\0)\n")
list(JOIN targets "" text)
file(CONFIGURE OUTPUT generated/targets.inc CONTENT "${text}")

function(splitfuse_use_internals library)
  target_compile_features(${library} PRIVATE cxx_std_20)
  target_include_directories(${library} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated)
  set_target_properties(${library} PROPERTIES POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
  # A small call meets cold caches, where each detour through the PLT costs a miss.
  target_compile_options(${library} PRIVATE -fno-semantic-interposition -fno-plt)
endfunction()

# The C++ ABI may change with each release, so the minor version is part of the name.
function(splitfuse_export_only_the_api library)
  target_link_options(${library} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
  set_target_properties(${library} PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endfunction()

# Sets `result` to the object files.
function(splitfuse_compile_per_target result source)
  get_filename_component(stem ${source} NAME_WE)
  foreach(target IN LISTS SPLITFUSE_TARGETS)
    set(objects splitfuse_${stem}_${target})
    add_library(${objects} OBJECT ${source})
    splitfuse_use_internals(${objects})
    target_compile_definitions(${objects} PRIVATE SPLITFUSE_TARGET=${target}
      SPLITFUSE_TARGET_NAME="${target}" SPLITFUSE_TARGET_HEADER="cpu/simd/targets/${target}.hpp")
    # Only the explicit FMAs fuse: the copies of an unrolled loop must all round alike.
    # GCC 12 takes the "undefined" vectors within its own intrinsics for uninitialised ones.
    target_compile_options(${objects} PRIVATE
      -ffp-contract=off $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>
      $<$<CONFIG:Release>:-O2>)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND target MATCHES "^(avx|amx)")
      # GCC would park loop counters in vector and mask registers, where they queue behind the
      # products. It would also copy small structs as vectors, which waits for all earlier stores.
      # Without the last three, it moves sums from register to register in inner loops, or spills them.
      target_compile_options(${objects} PRIVATE
        -mtune-ctrl=^inter_unit_moves_to_vec,^inter_unit_moves_from_vec
        -ffixed-k0 -ffixed-k3 -ffixed-k4 -ffixed-k5 -ffixed-k6 -ffixed-k7 -fno-tree-slp-vectorize
        -fno-tree-coalesce-vars -fno-gcse -fweb)
    endif()
    list(APPEND all_${stem} $<TARGET_OBJECTS:${objects}>)
  endforeach()
  set(${result} ${all_${stem}} PARENT_SCOPE)
endfunction()
