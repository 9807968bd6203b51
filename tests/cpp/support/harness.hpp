#pragma once

// The loops and assertions that the GoogleTest files share.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "splitfuse/splitfuse.hpp"
#include "support/array.hpp"
#include "support/oracle.hpp"
#include "support/random.hpp"

namespace splitfuse::test {

/// Sets the library's thread count until the end of the scope.
class ScopedThreads {
 public:
  explicit ScopedThreads(int count) { set_num_threads(count); }
  ScopedThreads(const ScopedThreads&) = delete;
  ScopedThreads& operator=(const ScopedThreads&) = delete;
  ~ScopedThreads() { set_num_threads(0); }
};

/// Those that this CPU can run, or only the one that SPLITFUSE_TEST_ISA names.
inline std::vector<std::string_view> tested_isas() {
  const char* only = std::getenv("SPLITFUSE_TEST_ISA");
  return only == nullptr ? supported_isas() : std::vector<std::string_view>{only};
}

inline bool is_tested(std::string_view name) {
  return std::ranges::count(tested_isas(), name) != 0;
}

/// Whether `Products::kInt8` rounds on this instruction set.
inline bool has_int8_products(std::string_view name) {
  return name == "avx512_vnni" || name == "avx512_bf16" || name == "avx512_zen5" || name == "amx";
}

/// Calls `body` once with each.
inline void for_each_isa(const std::function<void()>& body) {
  const std::string_view before = isa();
  for (const std::string_view name : tested_isas()) {
    SCOPED_TRACE("instruction set " + std::string(name));
    set_isa(name);
    EXPECT_NO_THROW(body());
  }
  set_isa(before);
}

/// `count` times SPLITFUSE_TEST_SCALE, which is below 1 under emulation and above for a long run.
inline int64_t scaled(int64_t count) {
  const char* scale = std::getenv("SPLITFUSE_TEST_SCALE");
  if (scale == nullptr) return count;
  const double product = static_cast<double>(count) * std::stod(scale);
  return std::max<int64_t>(1, static_cast<int64_t>(product));
}

/// Calls `body` with `scaled(count)` seeds, or those of SPLITFUSE_TEST_SEEDS ("17" or "100-5000"),
/// until three have failed. A failure names its seed.
inline void for_each_seed(int64_t count, const std::function<void(uint64_t)>& body) {
  uint64_t first = 0;
  uint64_t last = scaled(count) - 1;
  if (const char* chosen = std::getenv("SPLITFUSE_TEST_SEEDS")) {
    const std::string range = chosen;
    first = std::stoull(range);
    last = std::stoull(range.substr(range.find('-') + 1));
  }
  const auto& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
  int failed_seeds = 0;
  for (uint64_t seed = first; seed <= last && failed_seeds < 3; ++seed) {
    SCOPED_TRACE("SPLITFUSE_TEST_SEEDS=" + std::to_string(seed));
    const int failures = result.total_part_count();
    EXPECT_NO_THROW(body(seed));
    if (result.total_part_count() > failures) ++failed_seeds;
  }
}

/// The accuracy promise: EXPECT_TRUE(is_close(out, lse, attend(q, k, v), epsilon({dtype}))).
inline ::testing::AssertionResult is_close(const ConstView& out, const ConstView& lse,
                                           const Result& expected, double epsilon) {
  const std::string fault = mismatch(out, lse, expected, epsilon);
  return ::testing::AssertionResult(fault.empty()) << fault;
}

/// Whether `call` throws an `Exception` with all these words in its message.
template <class Exception = Error>
::testing::AssertionResult refuses(const std::function<void()>& call,
                                   std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const Exception& error) {
    const std::string_view message = error.what();
    for (const std::string_view word : words) {
      if (message.find(word) != std::string_view::npos) continue;
      return ::testing::AssertionFailure() << '"' << message << "\" lacks \"" << word << '"';
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "it was accepted";
}

}  // namespace splitfuse::test
