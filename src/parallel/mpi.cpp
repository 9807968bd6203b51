#include "splitfuse/mpi.hpp"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "core/require.hpp"

namespace splitfuse {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// MPI counts in ints.
constexpr size_t kMaxMessage = size_t{1} << 30U;
/// Smaller messages leave at once. Larger ones move only while both ranks are inside MPI.
constexpr size_t kEagerMessage = size_t{32} << 10U;
/// On one channel at a time: queries and their selected keys, each way.
constexpr size_t kTransfersPerPeer = 4;
constexpr auto kPollInterval = std::chrono::microseconds(100);

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail<CommunicationError>("MPI failed: {}", std::string_view(text.data(), length));
}

bool is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

int ask(int (*query)(MPI_Comm, int*), MPI_Comm comm) {
  require(is_running(), "MpiCommunicator must be made between MPI_Init and MPI_Finalize");
  require(comm != MPI_COMM_NULL, "comm is MPI_COMM_NULL, but must hold this rank");
  int answer = 0;
  check(query(comm, &answer));
  return answer;
}

/// Calls into MPI for as long as it is switched on, which is what moves large messages.
class ProgressThread {
 public:
  explicit ProgressThread(MPI_Comm comm) : thread_([this, comm] { poll(comm); }) {}
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread() {
    set(Mode::kEnded);
    thread_.join();
  }

  void set_polling(bool polling) { set(polling ? Mode::kPolling : Mode::kIdle); }

 private:
  enum class Mode : uint8_t { kIdle, kPolling, kEnded };

  void set(Mode mode) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(mode_, mode) != mode) changed_.notify_one();
  }

  void poll(MPI_Comm comm) {
    std::unique_lock lock(mutex_);
    while (mode_ != Mode::kEnded) {
      if (mode_ == Mode::kIdle) {
        changed_.wait(lock);
        continue;
      }
      int found = 0;
      MPI_Iprobe(MPI_ANY_SOURCE, Communicator::kNumChannels, comm, &found, MPI_STATUS_IGNORE);
      changed_.wait_for(lock, kPollInterval);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Mode mode_ = Mode::kIdle;
  std::thread thread_;
};

}  // namespace

class MpiCommunicator::Transfers {
 public:
  Transfers(MPI_Comm comm, int num_ranks, Seconds timeout) : timeout_(timeout) {
    check(MPI_Comm_dup(comm, &comm_));
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN));
    for (Pending& pending : channels_) {
      pending.requests.reserve(kTransfersPerPeer * num_ranks);
      pending.peers.reserve(kTransfersPerPeer * num_ranks);
    }
    int level = MPI_THREAD_SINGLE;
    check(MPI_Query_thread(&level));
    if (level == MPI_THREAD_MULTIPLE) progress_ = std::make_unique<ProgressThread>(comm_);
  }
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;

  ~Transfers() {
    progress_.reset();
    if (!is_running()) return;
    bool finished = true;
    for (Pending& channel : channels_) {
      for (MPI_Request& request : channel.requests) {
        if (request == MPI_REQUEST_NULL) continue;
        MPI_Cancel(&request);
        MPI_Request_free(&request);
        finished = false;
      }
    }
    if (finished) MPI_Comm_free(&comm_);  // A collective call, which a lost rank would not join.
  }

  /// `post` is MPI_Isend or MPI_Irecv.
  template <class Byte, class Post>
  void start(Post post, int channel, int peer, std::span<Byte> message) {
    Pending& pending = channels_.at(channel);
    for (size_t done = 0; done < message.size(); done += kMaxMessage) {
      const auto count = static_cast<int>(std::min(kMaxMessage, message.size() - done));
      pending.peers.push_back(peer);
      MPI_Request& request = pending.requests.emplace_back(MPI_REQUEST_NULL);
      check(post(message.data() + done, count, MPI_BYTE, peer, channel, comm_, &request));
    }
    pending.large = pending.large || message.size() > kEagerMessage;
    update_progress();
  }

  void wait(int channel) {
    Pending& pending = channels_.at(channel);
    pending.large = false;
    if (progress_) progress_->set_polling(false);  // This thread polls now.
    const Clock::time_point start = Clock::now();
    for (size_t index = 0; index < pending.requests.size();) {
      int done = 0;
      check(MPI_Test(&pending.requests[index], &done, MPI_STATUS_IGNORE));
      if (done != 0) {
        ++index;
        continue;
      }
      const Seconds waited = Clock::now() - start;
      require<CommunicationError>(waited < timeout_, "rank {} did not answer within {} s",
                                  pending.peers[index], timeout_.count());
      std::this_thread::yield();  // Not a sleep: each poll moves only a part of a large message.
    }
    pending.requests.clear();
    pending.peers.clear();
    update_progress();
  }

 private:
  struct Pending {
    std::vector<MPI_Request> requests;
    std::vector<int> peers;
    bool large = false;
  };

  void update_progress() {
    if (progress_) progress_->set_polling(std::ranges::any_of(channels_, &Pending::large));
  }

  Seconds timeout_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  std::array<Pending, kNumChannels> channels_;
  std::unique_ptr<ProgressThread> progress_;
};

MpiCommunicator::MpiCommunicator(MPI_Comm comm, Seconds timeout)
    : Communicator(ask(MPI_Comm_rank, comm), ask(MPI_Comm_size, comm)),
      transfers_(std::make_unique<Transfers>(comm, size(), timeout)) {
  // Only now, so that the other ranks are not left inside MPI_Comm_dup.
  require(timeout.count() > 0, "timeout is {} s, but must be positive", timeout.count());
}

MpiCommunicator::~MpiCommunicator() = default;

void MpiCommunicator::start_send(int channel, int peer, std::span<const std::byte> message) {
  transfers_->start(MPI_Isend, channel, peer, message);
}

void MpiCommunicator::start_receive(int channel, int peer, std::span<std::byte> message) {
  transfers_->start(MPI_Irecv, channel, peer, message);
}

void MpiCommunicator::wait(int channel) { transfers_->wait(channel); }

}  // namespace splitfuse
