#pragma once

#include "splitfuse/batch.hpp"
#include "splitfuse/dtype.hpp"
#include "splitfuse/error.hpp"
#include "splitfuse/kv_cache.hpp"
#include "splitfuse/limits.hpp"
#include "splitfuse/merge.hpp"
#include "splitfuse/options.hpp"
#include "splitfuse/plan.hpp"
#include "splitfuse/runtime.hpp"
#include "splitfuse/shard.hpp"
#include "splitfuse/view.hpp"
