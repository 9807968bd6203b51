#pragma once

#include <string>

#include "cuda/queue.hpp"

namespace splitfuse::detail::cuda {

/// Runs a small decode and prefill through every attention kernel of the queue's GPU, and on the
/// CPU. Describes the first difference beyond the accuracy promise, and is empty if there is none.
std::string self_check(const Queue& queue, Device gpu);

}  // namespace splitfuse::detail::cuda
