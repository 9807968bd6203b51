#pragma once

// Executes AMX instructions on a CPU that lacks them. Each one raises SIGILL, and the handler
// decodes it and does what Intel's manual says. So the tests run the very code that is shipped.

#include <cstdint>

namespace splitfuse::test::amx {

/// What LDTILECFG reads.
struct alignas(64) Shapes {
  uint8_t palette = 0;
  uint8_t start_line = 0;
  uint8_t reserved[14] = {};
  uint16_t line_bytes[16] = {};
  uint8_t num_lines[16] = {};

  bool operator==(const Shapes&) const = default;
};

/// One thread's registers.
struct Registers {
  Shapes shapes;
  uint8_t tiles[8][16][64] = {};
};

/// Of the instructions that one thread has executed.
struct Counts {
  int64_t loads = 0;
  int64_t stores = 0;
  int64_t bf16_products = 0;
  int64_t int8_products = 0;
};

/// A way to differ from the manual, as a real CPU might.
enum class Fault : uint8_t { kNone, kSwappedPairs, kSignedBytes };

/// Needs AVX-512. An instruction that a real CPU would refuse ends the process with its reason.
void start_emulator();
bool is_emulated();

Registers& registers();
Counts& counts();
void plant(Fault fault);

}  // namespace splitfuse::test::amx
