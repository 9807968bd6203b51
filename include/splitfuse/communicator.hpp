#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>

namespace splitfuse {

namespace detail::parallel {
class Link;
}

/// A rank ended, or did not answer in time. The communicator cannot be used again.
class CommunicationError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// One rank's connection to the others. A transport overrides the three protected functions.
/// One call at a time may use a communicator, and all ranks make the same calls in the same order.
class Communicator {
 public:
  /// Transfers are grouped in channels, numbered from 0, which are waited for separately.
  static constexpr int kNumChannels = 5;

  Communicator(int rank, int size);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// All that this rank has sent so far.
  [[nodiscard]] int64_t bytes_sent() const;
  /// The calls that this rank has joined so far, refused ones included.
  [[nodiscard]] int64_t num_calls() const;

  /// Stands in for a call that this rank cannot make. In the other ranks that call throws an
  /// `Error` that quotes `reason`, and changes nothing. A call that finds bad input does so itself.
  void refuse(std::string_view reason);

 protected:
  /// Both return at once. A message is never empty and never goes to the rank itself. Those of one
  /// channel and peer arrive in order, and both sides know their size.
  virtual void start_send(int channel, int peer, std::span<const std::byte> message) = 0;
  virtual void start_receive(int channel, int peer, std::span<std::byte> message) = 0;
  /// Returns when the channel's transfers are complete, or throws a `CommunicationError`. The
  /// memory of unfinished ones stays valid until the transport's destructor has run.
  virtual void wait(int channel) = 0;

 private:
  friend class detail::parallel::Link;
  struct State;

  int rank_;
  int size_;
  std::unique_ptr<State> state_;
};

}  // namespace splitfuse
