#include <utility>

#include "splitfuse/cuda.hpp"

namespace splitfuse {
namespace {

thread_local void* current_stream = nullptr;

}  // namespace

ScopedStream::ScopedStream(void* stream) : outer_(std::exchange(current_stream, stream)) {}

ScopedStream::~ScopedStream() { current_stream = outer_; }

void* ScopedStream::current() { return current_stream; }

}  // namespace splitfuse
