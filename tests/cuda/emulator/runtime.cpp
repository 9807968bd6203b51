#include "emulator/runtime.hpp"

#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cuda/runtime.hpp"
#include "emulator/block.hpp"
#include "emulator/guarded_memory.hpp"
#include "emulator/warp.hpp"
#include "streams.hpp"

namespace splitfuse::emulator {
namespace {

using Work = std::function<void()>;
using Graph = std::vector<Work>;

constexpr int kHost = -1;

struct Stream {
  int gpu = 0;
  std::deque<Work> pending{};
  int64_t num_done = 0;
  Graph* capture = nullptr;

  [[nodiscard]] int64_t num_queued() const { return num_done + std::ssize(pending); }

  void run_until(int64_t count) {
    for (; num_done < count; ++num_done) {
      pending.front()();
      pending.pop_front();
    }
  }
};

struct Event {
  int gpu = 0;
  Stream* stream = nullptr;  ///< Null until it is recorded.
  int64_t count = 0;

  void wait() const {
    if (stream != nullptr) stream->run_until(count);
  }
};

struct Allocation {
  Allocation(int home, int64_t num_bytes) : gpu(home), memory(num_bytes) {}

  int gpu;
  GuardedMemory memory;
};

struct Machine {
  Machine() {
    for (int gpu = 0; gpu < kNumGpus; ++gpu) streams.push_back({gpu});
  }

  std::recursive_mutex mutex;
  std::deque<Stream> streams;  ///< The default ones first.
  std::list<Graph> graphs;
  std::list<Allocation> allocations;
  std::map<std::pair<int, const void*>, int> shared_bytes;  ///< By GPU and loaded kernel.
  Counts counts;
  int64_t allocation_limit = INT64_MAX;
  bool runs_at_once = false;
  void* last_stream = nullptr;
};

Machine& machine = *new Machine;  // Static caches may be freed after any other static object.
thread_local int current_gpu = 0;

void check(bool condition, const char* rule) {
  require<std::runtime_error>(condition, "emulator: {}", rule);
}

Stream& stream_of(void* handle) {
  Stream& stream = handle == nullptr ? machine.streams[current_gpu] : *static_cast<Stream*>(handle);
  check(stream.gpu == current_gpu, "a stream must be of the current GPU");
  return stream;
}

Stream& outside_capture(void* handle) {
  check(stream_of(handle).capture == nullptr, "a capture must hold only kernels and copies");
  return stream_of(handle);
}

void enqueue(Stream& stream, Work work) {
  if (stream.capture != nullptr) return stream.capture->push_back(std::move(work));
  stream.pending.push_back(std::move(work));
  if (machine.runs_at_once) stream.run_until(stream.num_queued());
}

void enqueue_on_gpu(void* handle, Work work) {
  const std::scoped_lock lock(machine.mutex);
  enqueue(stream_of(handle), [gpu = current_gpu, work = std::move(work)] {
    const auto allow_access = [gpu](bool allowed) {
      for (const Allocation& each : machine.allocations) {
        if (each.gpu == gpu) each.memory.allow_access(allowed);
      }
    };
    has_other_fragments = gpu == kMisreadGpu;
    allow_access(true);
    work();
    allow_access(false);
    ++machine.counts.executed;
  });
}

std::shared_ptr<std::byte> allocate_on(int gpu, int64_t num_bytes) {
  constexpr size_t kMostToSpoil = 64 << 20;  // The rest may then stay without physical pages.
  const std::scoped_lock lock(machine.mutex);
  if (num_bytes > machine.allocation_limit) throw std::bad_alloc();
  ++machine.counts.allocations;
  const auto added = machine.allocations.emplace(machine.allocations.end(), gpu, num_bytes);
  const std::span<std::byte> bytes = added->memory.bytes();
  std::memset(bytes.data(), 0xFF, std::min(bytes.size(), kMostToSpoil));
  added->memory.allow_access(gpu == kHost);
  return {bytes.data(), [added](std::byte* /*first*/) {
            const std::scoped_lock relock(machine.mutex);
            for (Stream& stream : machine.streams) stream.run_until(stream.num_queued());
            machine.allocations.erase(added);
            ++machine.counts.frees;
          }};
}

}  // namespace

Counts counts() { return machine.counts; }

void limit_allocations(int64_t num_bytes) { machine.allocation_limit = num_bytes; }

}  // namespace splitfuse::emulator

using namespace splitfuse::emulator;  // NOLINT(google-build-using-namespace)

namespace splitfuse::detail::cuda::runtime {

int num_devices() { return kNumGpus; }

/// Few multiprocessors, so that blocks take several items, and another count on each GPU.
Properties properties_of(int device) {
  return device == kOldGpu ? Properties{7, 5, 1} : Properties{8, 0, 1 + device};
}

std::optional<int> device_holding(const void* address) {
  const std::scoped_lock lock(machine.mutex);
  for (const Allocation& each : machine.allocations) {
    if (each.gpu != kHost && each.memory.holds(address)) return each.gpu;
  }
  return std::nullopt;
}

int current_device() { return current_gpu; }

void set_device(int device) {
  check(device >= 0 && device < kNumGpus, "a GPU must exist");
  current_gpu = device;
}

std::shared_ptr<std::byte> allocate(int64_t num_bytes) {
  return allocate_on(current_gpu, num_bytes);
}

std::shared_ptr<std::byte> allocate_pinned(int64_t num_bytes) {
  return allocate_on(kHost, num_bytes);
}

Event make_event() { return std::make_shared<emulator::Event>(emulator::Event{current_gpu}); }

void load_kernel(const void* entry, int shared_bytes) {
  const std::scoped_lock lock(machine.mutex);
  check(shared_bytes <= kMaxSharedBytes, "a kernel's shared memory must fit");
  machine.shared_bytes[{current_gpu, entry}] = shared_bytes;
}

bool is_capturing(Stream stream) {
  const std::scoped_lock lock(machine.mutex);
  return stream_of(stream).capture != nullptr;
}

void launch(const void* entry, int num_blocks, int shared_bytes, const void* arguments,
            Stream stream) {
  const std::scoped_lock lock(machine.mutex);
  const auto loaded = machine.shared_bytes.find({current_gpu, entry});
  check(loaded != machine.shared_bytes.end() && shared_bytes <= loaded->second,
        "a kernel must be loaded, with its shared memory");
  check(num_blocks > 0, "a launch must have blocks");
  const auto& kernel = *static_cast<const Entry*>(entry);
  const auto* first = static_cast<const std::byte*>(arguments);
  machine.last_stream = stream;
  enqueue_on_gpu(stream, [=, frozen = std::vector(first, first + kernel.argument_bytes)] {
    run_kernel(kernel, num_blocks, shared_bytes, frozen.data());
  });
}

void clear(void* target, int64_t num_bytes, Stream stream) {
  enqueue_on_gpu(stream, [=] { std::memset(target, 0, num_bytes); });
}

void copy(void* target, const void* source, int64_t num_bytes, Stream stream) {
  enqueue_on_gpu(stream, [=] { std::memcpy(target, source, num_bytes); });
}

void record(const Event& event, Stream stream) {
  const std::scoped_lock lock(machine.mutex);
  auto& recorded = *static_cast<emulator::Event*>(event.get());
  check(recorded.gpu == current_gpu, "an event must be of its stream's GPU");
  recorded.stream = &outside_capture(stream);
  recorded.count = recorded.stream->num_queued();
}

void queue_after(const Event& event, Stream stream) {
  const std::scoped_lock lock(machine.mutex);
  enqueue(outside_capture(stream),
          [as_now = *static_cast<const emulator::Event*>(event.get())] { as_now.wait(); });
}

void wait_for(const Event& event) {
  const std::scoped_lock lock(machine.mutex);
  static_cast<const emulator::Event*>(event.get())->wait();
}

void synchronize(Stream stream) {
  const std::scoped_lock lock(machine.mutex);
  outside_capture(stream).run_until(stream_of(stream).num_queued());
}

}  // namespace splitfuse::detail::cuda::runtime

void* splitfuse_test_make_stream() {
  const std::scoped_lock lock(machine.mutex);
  return &machine.streams.emplace_back(Stream{current_gpu});
}

void splitfuse_test_begin_capture(void* stream) {
  const std::scoped_lock lock(machine.mutex);
  check(stream != nullptr, "the default stream cannot be captured");
  outside_capture(stream).capture = &machine.graphs.emplace_back();
}

void* splitfuse_test_end_capture(void* stream) {
  const std::scoped_lock lock(machine.mutex);
  return std::exchange(stream_of(stream).capture, nullptr);
}

void splitfuse_test_replay(void* graph, void* stream) {
  const std::scoped_lock lock(machine.mutex);
  for (const Work& work : *static_cast<const Graph*>(graph)) enqueue(stream_of(stream), work);
}

void splitfuse_test_run_at_once() { machine.runs_at_once = true; }

void* splitfuse_test_last_stream() { return machine.last_stream; }
