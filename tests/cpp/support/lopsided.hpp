#pragma once

#include <string>

#include "support/random.hpp"

namespace splitfuse::test {

/// Attends to numbers whose rounding errors line up, as those of random numbers never do: flat
/// vectors, weights and channels just under half a step of int16, and scores up to the kernels'
/// guards. Describes how the result breaks the accuracy promise, and is empty if it does not.
std::string fault_on_lopsided_numbers(Random& random);

}  // namespace splitfuse::test
