#pragma once

// The MPI transport. Link splitfuse::mpi, which is built with -DSPLITFUSE_WITH_MPI=ON.

#include <mpi.h>

#include <chrono>
#include <memory>

#include "splitfuse/communicator.hpp"

namespace splitfuse {

/// Works on a duplicate of `comm`, so all its ranks construct one together, between MPI_Init and
/// MPI_Finalize. With MPI_THREAD_MULTIPLE a thread keeps transfers moving while attention runs.
/// After a `CommunicationError`, end the job with MPI_Abort: MPI_Finalize would wait for all ranks.
class MpiCommunicator final : public Communicator {
 public:
  /// `timeout` bounds each wait for other ranks.
  explicit MpiCommunicator(MPI_Comm comm = MPI_COMM_WORLD,
                           std::chrono::duration<double> timeout = std::chrono::minutes(5));
  ~MpiCommunicator() override;

 private:
  void start_send(int channel, int peer, std::span<const std::byte> message) override;
  void start_receive(int channel, int peer, std::span<std::byte> message) override;
  void wait(int channel) override;

  class Transfers;
  std::unique_ptr<Transfers> transfers_;
};

}  // namespace splitfuse
