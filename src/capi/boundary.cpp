#include "capi/boundary.hpp"

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <new>
#include <system_error>

#include "splitfuse/communicator.hpp"
#include "splitfuse/error.hpp"
#include "splitfuse/sequences.hpp"

namespace splitfuse::detail::capi {
namespace {

/// Not a string, so that a lack of memory can be reported too.
thread_local char last_error[1024];

splitfuse_status report(splitfuse_status status, const char* message) {
  std::snprintf(last_error, sizeof(last_error), "%s", message);
  return status;
}

/// Far more than any struct will reach, and far less than most uninitialised sizes.
constexpr size_t kMaxStructSize = 1 << 14;

}  // namespace

void refuse(std::string_view name, std::string_view problem) {
  throw Error(std::string(name).append(" ").append(problem));
}

splitfuse_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const TypeError& error) {
    return report(SPLITFUSE_TYPE_ERROR, error.what());
  } catch (const OutOfPages& error) {
    return report(SPLITFUSE_OUT_OF_PAGES, error.what());
  } catch (const Error& error) {
    return report(SPLITFUSE_ERROR, error.what());
  } catch (const CommunicationError& error) {
    return report(SPLITFUSE_COMMUNICATION_ERROR, error.what());
  } catch (const std::system_error& error) {
    report(SPLITFUSE_SYSTEM_ERROR, error.what());
    errno = error.code().value();
    return SPLITFUSE_SYSTEM_ERROR;
  } catch (const std::bad_alloc&) {
    return report(SPLITFUSE_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(SPLITFUSE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(SPLITFUSE_INTERNAL_ERROR, "an exception of an unknown type");
  }
}

void require_struct_size(std::string_view name, size_t size, size_t first_size) {
  if (size >= first_size && size <= kMaxStructSize) return;
  refuse(name, "has a struct_size of " + std::to_string(size) + ", but needs the struct's sizeof");
}

void require_zero_past(std::string_view name, const void* given, size_t size, size_t known_size) {
  for (size_t index = known_size; index < size; ++index) {
    if (static_cast<const std::byte*>(given)[index] == std::byte{0}) continue;
    refuse(name, "sets a field at byte " + std::to_string(index) + ", which splitfuse " +
                     splitfuse_version() + " does not have");
  }
}

const char* lasting_name(std::string_view name) {
  struct Entry {
    std::string text;
    const Entry* next;
  };
  // A list without a lock is safe across a fork. A race at worst keeps a name twice.
  static std::atomic<const Entry*> first = nullptr;
  for (const Entry* entry = first; entry != nullptr; entry = entry->next) {
    if (entry->text == name) return entry->text.c_str();
  }
  auto* entry = new Entry{std::string(name), first};
  while (!first.compare_exchange_weak(entry->next, entry)) {
  }
  return entry->text.c_str();
}

}  // namespace splitfuse::detail::capi

const char* splitfuse_last_error() { return splitfuse::detail::capi::last_error; }
