#pragma once

#include <functional>
#include <string_view>
#include <vector>

namespace splitfuse {

/// The library's version, as "major.minor.patch".
std::string_view version();

/// Sets the threads that a call may use. 0, the default, follows OpenMP, and so PyTorch, but stays
/// within a container's CPU quota. With a host's parallel-for the default is one for each CPU.
void set_num_threads(int count);
int num_threads();

/// Calls body(0) to body(count - 1), on any threads and in any order, and returns when all have.
/// The calls never wait for each other and never throw.
using ParallelFor = std::function<void(int count, const std::function<void(int)>& body)>;

/// Runs on the host's threads from now on; an empty function goes back to OpenMP.
/// No other call into the library may be running.
void set_parallel_for(ParallelFor parallel_for);

/// The instruction sets that this CPU can run, fastest first, out of "amx", "avx512_zen5",
/// "avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon_bf16", "neon" and "portable".
std::vector<std::string_view> supported_isas();
/// The one in use: the fastest, unless `set_isa` or the variable SPLITFUSE_ISA names another.
/// One that Linux refuses, or that fails its self-check, is passed over, and cannot be named.
std::string_view isa();
void set_isa(std::string_view name);

}  // namespace splitfuse
