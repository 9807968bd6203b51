#pragma once

// What every C function does: it checks its pointers, and turns exceptions into statuses.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "splitfuse.h"

namespace splitfuse::detail::capi {

/// Throws an `Error` that reads "<name> <problem>".
[[noreturn]] void refuse(std::string_view name, std::string_view problem);

/// Only within a handler. Keeps the message for `splitfuse_last_error`.
splitfuse_status status_of_exception() noexcept;

template <class Body>
splitfuse_status guarded(const Body& body) noexcept {
  try {
    body();
    return SPLITFUSE_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class T>
T& required(std::string_view name, T* pointer) {
  if (pointer == nullptr) refuse(name, "is null, but must be given");
  return *pointer;
}

/// Stores what `compute` returns. The pointer is checked first, since `compute` may have effects.
template <class T, class Compute>
splitfuse_status returning(std::string_view name, T* result, const Compute& compute) noexcept {
  return guarded([&] {
    T& target = required(name, result);
    target = compute();
  });
}

template <class T>
void store_list(std::string_view name, const std::vector<T>& list, T* entries, int64_t capacity,
                int64_t* count) {
  if (capacity < 0) {
    refuse("capacity", "is " + std::to_string(capacity) + ", but must not be negative");
  }
  if (capacity > 0) required(name, entries);
  required("count", count) = std::ssize(list);
  std::copy_n(list.begin(), std::min<int64_t>(capacity, std::ssize(list)), entries);
}

/// The size of each struct that can grow, as it was first released. These never change. A new field
/// must start at or past this size, since a caller's padding may hold anything.
template <class Struct>
extern const size_t kFirstSize;
// clang-format off
template <> inline constexpr size_t kFirstSize<splitfuse_batch> = 512;
template <> inline constexpr size_t kFirstSize<splitfuse_cache_options> = 352;
template <> inline constexpr size_t kFirstSize<splitfuse_convolution_options> = 16;
template <> inline constexpr size_t kFirstSize<splitfuse_convolution_state> = 248;
template <> inline constexpr size_t kFirstSize<splitfuse_grid> = 40;
template <> inline constexpr size_t kFirstSize<splitfuse_parallel_options> = 32;
template <> inline constexpr size_t kFirstSize<splitfuse_parallel_rows> = 264;
template <> inline constexpr size_t kFirstSize<splitfuse_plan_options> = 192;
template <> inline constexpr size_t kFirstSize<splitfuse_run_options> = 904;
template <> inline constexpr size_t kFirstSize<splitfuse_select_options> = 224;
template <> inline constexpr size_t kFirstSize<splitfuse_sequences_options> = 96;
template <> inline constexpr size_t kFirstSize<splitfuse_slot_copy_arrays> = 328;
template <> inline constexpr size_t kFirstSize<splitfuse_step_arrays> = 488;
template <> inline constexpr size_t kFirstSize<splitfuse_transport> = 48;
template <> inline constexpr size_t kFirstSize<splitfuse_wrap_options> = 432;
// clang-format on

void require_struct_size(std::string_view name, size_t size, size_t first_size);
/// An option from a later header is refused, unless it has its default.
void require_zero_past(std::string_view name, const void* given, size_t size, size_t known_size);

/// The caller's struct, of any release, as this release's. Null gives the defaults.
template <class Struct>
Struct read_struct(std::string_view name, const Struct* given) {
  static_assert(sizeof(Struct) >= kFirstSize<Struct>);
  Struct whole{};
  if (given == nullptr) return whole;
  require_struct_size(name, given->struct_size, kFirstSize<Struct>);
  require_zero_past(name, given, given->struct_size, sizeof(Struct));
  std::memcpy(&whole, given, std::min(given->struct_size, sizeof(Struct)));
  return whole;
}

/// Fills as much as the caller's struct has, and zeroes the fields of later releases.
template <class Struct>
void write_struct(std::string_view name, Struct whole, Struct* target) {
  static_assert(sizeof(Struct) >= kFirstSize<Struct>);
  const size_t size = whole.struct_size = required(name, target).struct_size;
  require_struct_size(name, size, kFirstSize<Struct>);
  std::memset(target, 0, size);
  std::memcpy(target, &whole, std::min(size, sizeof(Struct)));
}

/// A C string with this text that lasts as long as the process. For names from a small, fixed set.
const char* lasting_name(std::string_view name);

}  // namespace splitfuse::detail::capi
