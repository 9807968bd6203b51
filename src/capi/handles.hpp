#pragma once

// The opaque types that more than one file uses.

#include "splitfuse.h"
#include "splitfuse/kv_cache.hpp"
#include "splitfuse/step.hpp"

struct splitfuse_kv_cache : splitfuse::KVCache {};
struct splitfuse_step : splitfuse::Step {};
struct splitfuse_slot_copies : splitfuse::SlotCopies {};
