#pragma once

#include <mutex>

#include "common.hpp"
#include "gil.hpp"
#include "splitfuse/communicator.hpp"

namespace splitfuse::python {

/// Python's `Communicator`, whose subclass is the transport.
class PyCommunicator final : public Communicator {
 public:
  using Communicator::Communicator;

  /// Runs `action` without the GIL. Threads that share a communicator, or its plans, take turns.
  template <class Action>
  auto locked(const Action& action) {
    const WithoutGil unlocked;
    return locked_without_gil(action);
  }
  template <class Action>
  auto locked_without_gil(const Action& action) {
    const std::scoped_lock lock(mutex_);
    return action();
  }

 private:
  void start_send(int channel, int peer, std::span<const std::byte> message) override;
  void start_receive(int channel, int peer, std::span<std::byte> message) override;
  void wait(int channel) override;
  void start(const char* method, int channel, int peer, std::span<const std::byte> message);

  std::mutex mutex_;
};

}  // namespace splitfuse::python
