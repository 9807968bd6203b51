#pragma once

// What a host does with CUDA, and the library does not: streams and graphs. A GPU and the emulator
// each define these. They have C linkage so that the Python tests can call the emulator's.

extern "C" {
/// On the current GPU. It does not wait for the default stream, and is never destroyed.
void* splitfuse_test_make_stream();
void splitfuse_test_begin_capture(void* stream);
/// Returns the graph.
void* splitfuse_test_end_capture(void* stream);
void splitfuse_test_replay(void* graph, void* stream);
}
