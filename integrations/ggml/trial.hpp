#pragma once

#include "host.hpp"

namespace splitfuse::ggml {

/// Computes a few tiny nodes with every option, both with ggml's own code and with splitfuse, and
/// throws if they disagree. This catches a ggml that keeps its layout but changes a meaning.
void run_trial(const Host& host);

}  // namespace splitfuse::ggml
