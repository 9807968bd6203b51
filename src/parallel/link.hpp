#pragma once

// The library's side of a communicator. Every call on many ranks has two phases:
//
//   agree     each rank checks its input, and all learn whether any refused or any two differ;
//   exchange  the data moves. Only a lost rank or a lack of memory can fail it.
//
// So a mistake is reported by all ranks, before anything is written, and they stay in step.

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string_view>

#include "splitfuse/communicator.hpp"

namespace splitfuse::detail::parallel {

enum class Channel : uint8_t { kAgreement, kWholeRows, kSplitRows, kNewKeys, kCachedKeys };

/// Stands for a sequence of integers when ranks compare them.
class Digest {
 public:
  Digest& add(int64_t value);
  Digest& add(std::string_view text);
  [[nodiscard]] int64_t value() const { return static_cast<int64_t>(state_); }

 private:
  uint64_t state_ = 0;
};

/// What must be the same on all ranks for a call.
class SharedArguments {
 public:
  static constexpr size_t kCapacity = 20;
  struct Entry {
    std::string_view name;
    int64_t value = 0;
    bool is_number = false;  ///< Worth quoting in a message.
  };

  /// `call` names the function.
  explicit SharedArguments(std::string_view call);
  void add(std::string_view name, int64_t number) { entries_.at(size_++) = {name, number, true}; }
  void add(std::string_view name, const Digest& digest) {
    entries_.at(size_++) = {name, digest.value(), false};
  }
  [[nodiscard]] const Entry& operator[](size_t index) const { return entries_.at(index); }

 private:
  std::array<Entry, kCapacity> entries_{};
  size_t size_ = 0;
};

class Link {
 public:
  explicit Link(Communicator& communicator) : communicator_(&communicator) {}

  [[nodiscard]] int rank() const { return communicator_->rank(); }
  [[nodiscard]] int size() const { return communicator_->size(); }

  /// Runs check(shared). Throws on all ranks if it throws on one, or if their shared arguments
  /// differ.
  template <class Check>
  void agree(std::string_view call, const Check& check) const {
    SharedArguments shared(call);
    try {
      check(shared);
    } catch (const std::exception& error) {
      refuse(error.what());
      throw;
    }
    compare(shared);
  }
  void refuse(std::string_view reason) const;

  /// Runs `body`, which sends and receives in memory that `buffers` owns. If it throws, the ranks
  /// are out of step: the communicator is closed, and keeps that memory for its transport.
  template <class Body>
  void exchange(std::shared_ptr<const void> buffers, const Body& body) const {
    open(std::move(buffers));
    body();
    close();
  }

  /// Empty messages are skipped.
  void send(Channel channel, int peer, std::span<const std::byte> message) const;
  void receive(Channel channel, int peer, std::span<std::byte> message) const;
  void wait(Channel channel) const;

 private:
  void open(std::shared_ptr<const void> buffers) const;
  void close() const;
  void compare(const SharedArguments& shared) const;
  void count_ballots() const;

  Communicator* communicator_;
};

}  // namespace splitfuse::detail::parallel
