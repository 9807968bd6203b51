#pragma once

#include <cfenv>
#include <cstdint>

namespace splitfuse::detail {

/// Gives this thread IEEE arithmetic until the end of the scope: rounding to the nearest, subnormal
/// numbers kept, and no traps. A host may have set another mode, as torch.set_flush_denormal does.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : before_(get()) {
    if (!is_default(before_)) set(kDefault);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (!is_default(before_)) set(before_);
  }

 private:
  // <cfenv> would cost a small call a twentieth of its time, so common CPUs go without it.
#if defined(__x86_64__)
  using Mode = uint32_t;
  static constexpr Mode kDefault = 0x1F80;
  static bool is_default(Mode mode) { return (mode & ~0x3FU) == kDefault; }  // Less the flags.
  static Mode get() { return __builtin_ia32_stmxcsr(); }
  static void set(Mode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
  using Mode = uint64_t;
  static constexpr Mode kDefault = 0;
  static bool is_default(Mode mode) { return mode == kDefault; }
  static Mode get() {
    Mode mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  using Mode = std::fenv_t;
  static constexpr std::nullptr_t kDefault = nullptr;
  static bool is_default(const Mode& /*mode*/) { return false; }
  static Mode get() {
    Mode mode;
    std::fegetenv(&mode);
    return mode;
  }
  static void set(const Mode& mode) { std::fesetenv(&mode); }
  static void set(std::nullptr_t) { std::fesetenv(FE_DFL_ENV); }
#endif

  Mode before_;
};

}  // namespace splitfuse::detail
