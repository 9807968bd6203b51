#include "parallel/link.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/require.hpp"

namespace splitfuse {
namespace {

using parallel::SharedArguments;

/// What some ranks say about a call. Joining is idempotent, so a rank may be counted twice.
struct Ballot {
  static constexpr int32_t kNobody = INT32_MAX;

  struct Vote {
    int64_t value = 0;
    int64_t rank = 0;
    bool operator<(const Vote& other) const {
      return std::tie(value, rank) < std::tie(other.value, other.rank);
    }
  };

  void join(const Ballot& other) {
    for (size_t entry = 0; entry < SharedArguments::kCapacity; ++entry) {
      least[entry] = std::min(least[entry], other.least[entry]);
      most[entry] = std::max(most[entry], other.most[entry]);
    }
    if (other.refuser < refuser) {
      refuser = other.refuser;
      reason = other.reason;
    }
  }

  std::array<Vote, SharedArguments::kCapacity> least{};
  std::array<Vote, SharedArguments::kCapacity> most{};
  int32_t refuser = kNobody;
  std::array<char, 380> reason{};  ///< Ends with a zero.
};

}  // namespace

struct Communicator::State {
  int64_t bytes_sent = 0;
  int64_t num_calls = 0;
  std::array<bool, kNumChannels> is_busy{};
  /// Stays set, with the memory of its transfers, when an exchange fails.
  bool is_exchanging = false;
  std::shared_ptr<const void> buffers;
  Ballot ours;
  Ballot theirs;
};

Communicator::Communicator(int rank, int size)
    : rank_(rank), size_(size), state_(std::make_unique<State>()) {
  require_range("size", size, 1, INT32_MAX);
  require_range("rank", rank, 0, size - 1);
}

Communicator::~Communicator() = default;

int64_t Communicator::bytes_sent() const { return state_->bytes_sent; }
int64_t Communicator::num_calls() const { return state_->num_calls; }
void Communicator::refuse(std::string_view reason) { parallel::Link(*this).refuse(reason); }

namespace detail::parallel {

Digest& Digest::add(int64_t value) {
  // The finaliser of SplitMix64: a bijection, so sequences that differ in one place never collide.
  uint64_t mixed = state_ + static_cast<uint64_t>(value) + 0x9e3779b97f4a7c15U;
  mixed = (mixed ^ (mixed >> 30U)) * 0xbf58476d1ce4e5b9U;
  mixed = (mixed ^ (mixed >> 27U)) * 0x94d049bb133111ebU;
  state_ = mixed ^ (mixed >> 31U);
  return *this;
}

Digest& Digest::add(std::string_view text) {
  for (const char letter : text) add(letter);
  return *this;
}

SharedArguments::SharedArguments(std::string_view call) {
  add("which call comes next", Digest().add(call));
}

void Link::send(Channel channel, int peer, std::span<const std::byte> message) const {
  if (message.empty()) return;
  Communicator::State& state = *communicator_->state_;
  state.bytes_sent += std::ssize(message);
  state.is_busy.at(static_cast<int>(channel)) = true;
  communicator_->start_send(static_cast<int>(channel), peer, message);
}

void Link::receive(Channel channel, int peer, std::span<std::byte> message) const {
  if (message.empty()) return;
  communicator_->state_->is_busy.at(static_cast<int>(channel)) = true;
  communicator_->start_receive(static_cast<int>(channel), peer, message);
}

void Link::wait(Channel channel) const {
  const auto index = static_cast<int>(channel);
  if (std::exchange(communicator_->state_->is_busy.at(index), false)) communicator_->wait(index);
}

void Link::open(std::shared_ptr<const void> buffers) const {
  Communicator::State& state = *communicator_->state_;
  require<CommunicationError>(
      !state.is_exchanging,
      "the communicator is out of step, since an earlier exchange did not end");
  state.is_exchanging = true;
  state.buffers = std::move(buffers);
}

void Link::close() const {
  communicator_->state_->is_exchanging = false;
  communicator_->state_->buffers.reset();
}

/// Dissemination: after the round with distance n, a rank has heard from the 2n ranks up to itself.
void Link::count_ballots() const {
  Communicator::State& state = *communicator_->state_;
  for (int64_t distance = 1; distance < size(); distance *= 2) {
    receive(Channel::kAgreement, static_cast<int>((rank() - distance + size()) % size()),
            std::as_writable_bytes(std::span(&state.theirs, 1)));
    send(Channel::kAgreement, static_cast<int>((rank() + distance) % size()),
         std::as_bytes(std::span(&state.ours, 1)));
    wait(Channel::kAgreement);
    state.ours.join(state.theirs);
  }
}

void Link::refuse(std::string_view reason) const {
  Ballot& ballot = communicator_->state_->ours;
  ++communicator_->state_->num_calls;
  exchange(nullptr, [&] {
    ballot = {.refuser = rank()};
    size_t length = std::min(reason.size(), ballot.reason.size() - 1);
    const auto continues_letter = [](char byte) { return (static_cast<uint8_t>(byte) >> 6U) == 2; };
    while (length > 0 && length < reason.size() && continues_letter(reason[length])) --length;
    reason.copy(ballot.reason.data(), length);  // Cut between UTF-8 letters.
    count_ballots();
  });
}

void Link::compare(const SharedArguments& shared) const {
  Ballot& ballot = communicator_->state_->ours;
  ++communicator_->state_->num_calls;
  exchange(nullptr, [&] {
    ballot = {};
    for (size_t entry = 0; entry < SharedArguments::kCapacity; ++entry) {
      ballot.least[entry] = ballot.most[entry] = {shared[entry].value, rank()};
    }
    count_ballots();
  });
  require(ballot.refuser == Ballot::kNobody, "rank {} refused the call: {}", ballot.refuser,
          ballot.reason.data());
  for (size_t entry = 0; entry < SharedArguments::kCapacity; ++entry) {
    Ballot::Vote first = ballot.least[entry];
    Ballot::Vote second = ballot.most[entry];
    if (first.value == second.value) continue;
    if (second.rank < first.rank) std::swap(first, second);
    require(!shared[entry].is_number,
            "the ranks disagree about {}: rank {} has {} and rank {} has {}", shared[entry].name,
            first.rank, first.value, second.rank, second.value);
    fail("the ranks disagree about {}: rank {} differs from rank {}", shared[entry].name,
         second.rank, first.rank);
  }
}

}  // namespace detail::parallel
}  // namespace splitfuse
