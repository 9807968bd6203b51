// Ranks on threads. A message moves as late as the interface allows, when its receiver waits, so a
// buffer that is read too early or reused too soon gives a wrong result. Sending allocates nothing,
// so that a test can count what the library allocates.

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "ranks/ranks.hpp"

namespace splitfuse::test {
namespace {

/// A rank has no more transfers than this under way.
constexpr size_t kMaxTransfers = 64;

struct Post {
  using Queue = std::vector<std::span<const std::byte>>;

  explicit Post(int64_t count) : size(count), queues(Communicator::kNumChannels * count * count) {
    for (Queue& each : queues) each.reserve(kMaxTransfers);
  }
  Queue& queue(int channel, int sender, int receiver) {
    return queues.at((channel * size + sender) * size + receiver);
  }

  std::mutex mutex;
  std::condition_variable changed;
  int64_t size;
  std::vector<Queue> queues;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(Post& post, int rank, int size, double timeout)
      : Communicator(rank, size), post_(post), timeout_(timeout) {
    for (auto& each : expected_) each.reserve(kMaxTransfers);
  }

 private:
  void start_send(int channel, int peer, std::span<const std::byte> message) override {
    const std::lock_guard lock(post_.mutex);
    post_.queue(channel, rank(), peer).push_back(message);
    post_.changed.notify_all();
  }

  void start_receive(int channel, int peer, std::span<std::byte> message) override {
    std::memset(message.data(), 0xFF, message.size());
    expected_.at(channel).emplace_back(peer, message);
  }

  void wait(int channel) override {
    std::unique_lock lock(post_.mutex);
    const auto await = [&](int peer, const auto& condition) {
      if (post_.changed.wait_for(lock, timeout_, condition)) return;
      throw CommunicationError("rank " + std::to_string(peer) + " did not answer");
    };
    for (const auto& [peer, target] : expected_.at(channel)) {
      auto& queue = post_.queue(channel, peer, rank());
      await(peer, [&] { return !queue.empty(); });
      if (queue.front().size() != target.size()) throw CommunicationError("the sizes differ");
      std::memcpy(target.data(), queue.front().data(), target.size());
      queue.erase(queue.begin());
      post_.changed.notify_all();
    }
    expected_.at(channel).clear();
    for (int peer = 0; peer < size(); ++peer) {
      await(peer, [&] { return post_.queue(channel, rank(), peer).empty(); });
    }
  }

  Post& post_;
  std::chrono::duration<double> timeout_;
  std::array<std::vector<std::pair<int, std::span<std::byte>>>, kNumChannels> expected_;
};

}  // namespace

void on_ranks(int64_t count, const std::function<void(Communicator&)>& body, double timeout) {
  Post post(count);
  std::deque<ThreadCommunicator> communicators;
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < count; ++rank) {
    Communicator& communicator =
        communicators.emplace_back(post, rank, static_cast<int>(count), timeout);
    threads.emplace_back(
        [&] { EXPECT_NO_THROW(body(communicator)) << "rank " << communicator.rank(); });
  }
}

}  // namespace splitfuse::test

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  splitfuse::set_num_threads(1);
  return RUN_ALL_TESTS();
}
