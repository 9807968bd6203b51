// Ranks in processes, under `mpirun -n 8`. Each runs every test.

#include "splitfuse/mpi.hpp"

#include <stdexcept>

#include "ranks/ranks.hpp"

namespace splitfuse::test {

void on_ranks(int64_t count, const std::function<void(Communicator&)>& body, double timeout) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (count > size) throw std::logic_error("start 8 processes");
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < count ? 0 : MPI_UNDEFINED, rank, &part);
  if (part == MPI_COMM_NULL) return;
  {
    MpiCommunicator communicator(part, std::chrono::duration<double>(timeout));
    EXPECT_NO_THROW(body(communicator)) << "rank " << rank;
    MPI_Barrier(part);
  }
  MPI_Comm_free(&part);
}

}  // namespace splitfuse::test

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  ::testing::InitGoogleTest(&argc, argv);
  splitfuse::set_num_threads(1);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
