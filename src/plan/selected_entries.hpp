#pragma once

#include "backend/call.hpp"

namespace splitfuse::detail {

/// Each entry of the call's `selected` is -1, or begins within its request's page table.
void check_selected_entries(const Call& call);

}  // namespace splitfuse::detail
