// Runs tests on the `amx` target alone: natively if the CPU can, and else under the emulator.

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>

#include "amx/emulator.hpp"
#include "cpu/simd/cpu.hpp"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  ::testing::InitGoogleTest(&argc, argv);
  splitfuse::detail::Cpu& cpu = splitfuse::detail::this_cpu();
  if (!cpu.int8_dot) {
    std::puts("Skipped: the emulator adds only the tile instructions, and needs AVX-512 VNNI.");
    return kSkipped;
  }
  if (!cpu.amx) {
    splitfuse::test::amx::start_emulator();
    cpu.amx = cpu.amx_is_granted = true;
  }
  setenv("SPLITFUSE_TEST_ISA", "amx", 1);  // NOLINT(concurrency-mt-unsafe): no thread has started
  return RUN_ALL_TESTS();
}
