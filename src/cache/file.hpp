#pragma once

// A cache as the bytes of its file, wherever those are kept: `save` and `load` use a disk, and
// pickles use memory.

#include "file/streams.hpp"
#include "splitfuse/kv_cache.hpp"

namespace splitfuse::detail {

/// Without `pages`, all of them.
void write_cache(const KVCache& cache, const ConstView& pages, Sink& sink);
/// `name` stands for the source in errors.
KVCache read_cache(const Source& source, std::string_view name);

/// Row-major, with up to 4 axes.
View dense_view(std::byte* data, DType dtype, std::span<const int64_t> shape);
/// [1, heads, tokens, dim] as a packed cache takes it.
View without_page_axis(const View& view);

}  // namespace splitfuse::detail
