// The choices that follow from the machine: the instruction set and the number of threads.

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "core/cpu_quota.hpp"
#include "cpu/routines.hpp"
#include "support/allocations.hpp"
#include "support/harness.hpp"
#include "support/ramp.hpp"

namespace splitfuse::test {
namespace {

using detail::cpu_quota;

/// The quota of a process with these files, in which "@" stands for their folder.
std::optional<int> quota_with(const std::map<std::string, std::string>& files) {
  const std::filesystem::path folder = ::testing::TempDir() + "cgroup-" + std::to_string(getpid());
  for (auto [name, text] : files) {
    std::filesystem::create_directories((folder / name).parent_path());
    if (const size_t at = text.find('@'); at != text.npos) text.replace(at, 1, folder);
    std::ofstream(folder / name) << text;
  }
  const std::optional<int> quota = cpu_quota(folder);
  std::filesystem::remove_all(folder);
  return quota;
}

TEST(CpuQuota, IsTheLeastOfAGroupAndItsAncestors) {
  const auto with = [](const std::string& outer, const std::string& inner) {
    return quota_with({{"mountinfo", "30 24 0:26 / @/fs rw shared:4 - cgroup2 cgroup2 rw\n"},
                       {"cgroup", "0::/pod/server\n"},
                       {"fs/pod/cpu.max", outer},
                       {"fs/pod/server/cpu.max", inner}});
  };
  EXPECT_EQ(with("max 100000\n", "200000 100000\n"), 2);
  EXPECT_EQ(with("250000 100000\n", "800000 100000\n"), 3);
  EXPECT_EQ(with("max 100000\n", "max 100000\n"), std::nullopt);
}

TEST(CpuQuota, IsFoundInAContainerOfTheFirstVersion) {
  const auto with = [](const std::string& quota) {
    return quota_with(
        {{"mountinfo", "31 24 0:27 /docker/a @/fs rw - cgroup cgroup rw,cpu,cpuacct\n"},
         {"cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n"},
         {"fs/cpu.cfs_quota_us", quota},
         {"fs/cpu.cfs_period_us", "100000\n"}});
  };
  EXPECT_EQ(with("50000\n"), 1);
  EXPECT_EQ(with("-1\n"), std::nullopt);
}

using detail::Cpu;

std::string_view fastest_for(const Cpu& cpu) { return detail::targets_for(cpu).front(); }

#if defined(__x86_64__)
TEST(Machine, TheTargetFollowsFromFeaturesVendorAndModel) {
  Cpu cpu{.vendor = Cpu::Vendor::kIntel};
  EXPECT_EQ(fastest_for(cpu), "portable");
  cpu.avx2 = true;
  EXPECT_EQ(fastest_for(cpu), "avx2");
  cpu.avx512 = true;
  EXPECT_EQ(fastest_for(cpu), "avx512");
  cpu.int8_dot = true;
  EXPECT_EQ(fastest_for(cpu), "avx512_vnni");
  cpu.bf16_dot = true;
  cpu.model = 0x5065;
  EXPECT_EQ(fastest_for(cpu), "avx512_bf16") << "Cooper Lake";
  cpu.model = 0x806F;
  EXPECT_EQ(fastest_for(cpu), "avx512_vnni") << "Sapphire Rapids, with its tiles turned off";
  cpu.amx = true;
  EXPECT_EQ(fastest_for(cpu), "amx");

  cpu = {.vendor = Cpu::Vendor::kAmd, .avx512 = true, .int8_dot = true, .bf16_dot = true};
  cpu.model = 0xA10F1;
  EXPECT_EQ(fastest_for(cpu), "avx512_bf16") << "Zen 4";
  cpu.model = 0xB00F2;
  EXPECT_EQ(fastest_for(cpu), "avx512_zen5") << "Zen 5";
  cpu.vendor = Cpu::Vendor::kOther;
  EXPECT_EQ(fastest_for(cpu), "avx512_bf16") << "another vendor's family of that number";
}
#elif defined(__aarch64__)
TEST(Machine, TheTargetFollowsFromFeaturesAndVendor) {
  EXPECT_EQ(fastest_for({.int8_dot = true}), "neon") << "Graviton 2";
  EXPECT_EQ(fastest_for({.int8_dot = true, .bf16_dot = true}), "neon_bf16") << "Graviton 3";
  EXPECT_EQ(fastest_for({.vendor = Cpu::Vendor::kApple, .int8_dot = true, .bf16_dot = true}),
            "neon");
}
#endif

TEST(Machine, OffersTheInstructionSetsThatTheCpuHas) {
  const auto offers = [](std::string_view name) {
    return std::ranges::count(supported_isas(), name) == 1;
  };
#if defined(__x86_64__)
  EXPECT_EQ(offers("avx2"), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
  EXPECT_FALSE(offers("neon"));
#elif defined(__aarch64__)
  EXPECT_TRUE(offers("neon"));
#endif
  EXPECT_TRUE(offers("portable"));
}

TEST(Machine, EveryTargetPassesTheSelfCheck) {
  for_each_isa([] { EXPECT_TRUE(detail::passes_self_check(detail::routines())); });
}

TEST(Machine, HasTheInstructionSetThatTheEmulatorGaveIt) {
  const char* expected = std::getenv("SPLITFUSE_TEST_EXPECTED_ISA");
  if (expected == nullptr) GTEST_SKIP() << "for the runs under QEMU";
  EXPECT_EQ(isa(), expected);
}

TEST(Machine, AHostsParallelForIsCalledWhateverOpenMpWasTold) {
  if (omp_get_num_procs() < 2 || cpu_quota() == 1) GTEST_SKIP() << "needs two CPUs";
  const int before = omp_get_max_threads();
  omp_set_num_threads(1);
  int widest = 0;
  set_parallel_for([&](int count, const std::function<void(int)>& body) {
    widest = std::max(widest, count);
    for (int index = 0; index < count; ++index) body(index);
  });
  Ramp({1}, {16384}).attend();
  set_parallel_for({});
  omp_set_num_threads(before);
  EXPECT_GT(widest, 1);
}

/// In a new process, with writes both small and large enough for threads.
void exit_with_allocations_of_the_first_step() {
  const Array rows = array_of(DType::kFloat32, {512, 2, 64}, {1});
  const Array slots = consecutive({512});
  const Array out(DType::kFloat32, shape_of(rows));
  const Array length = indices({512});
  KVCache cache(1, 512, 2, 64, DType::kInt8);
  int64_t count = -allocations().count;
  cache.write(rows.slice(0, 0, 1), rows.slice(0, 0, 1), slots.slice(0, 0, 1));
  count += allocations().count;
  set_num_threads(4);
  Plan plan({length, length}, cache, 2, {.max_requests = 1, .max_tokens = 512, .max_kv_len = 512});
  count -= allocations().count;
  cache.write(rows, rows, slots);
  plan.run(rows, cache, out);
  std::_Exit(count + allocations().count == 0 ? 0 : 1);
}

TEST(FirstStep, AllocatesNothing) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_allocations_of_the_first_step(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace splitfuse::test
