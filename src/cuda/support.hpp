#pragma once

// What the kernels cannot do. Each function refuses its share by name.

#include "backend/call.hpp"

namespace splitfuse::detail::cuda {

template <class Given>
void refuse_if(const Given& given, std::string_view name) {
  require(!static_cast<bool>(given), "{} is not supported on CUDA: leave it out, or use the CPU",
          name);
}

void require_supported(const CacheGeometry& geometry, const Format& keys, const Format& values,
                       const CacheOptions& options);
void require_supported(const KeySource& cache);
void require_supported(const CacheGeometry& geometry, const PlanOptions& options);
void require_supported(const CheckedBatch& batch);
void require_supported(const RunOptions& options);
void require_supported(const Call& call);

}  // namespace splitfuse::detail::cuda
