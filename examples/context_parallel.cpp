// One long request on several ranks: a prompt in two chunks, and then a few decode steps.
//
//     mpirun -n 4 build/release/examples/context_parallel

#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

#include "splitfuse/mpi.hpp"
#include "splitfuse/splitfuse.hpp"

namespace sf = splitfuse;

namespace {

constexpr int64_t kQHeads = 8;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kDim = 64;
constexpr int64_t kPageSize = 16;
constexpr int64_t kMaxLength = 2048;

/// Stands in for a model's projections: [positions, heads, dim], from the positions alone.
std::vector<float> project(std::span<const int64_t> positions, int64_t heads, float phase) {
  std::vector<float> numbers;
  for (const int64_t position : positions) {
    for (int64_t channel = 0; channel < heads * kDim; ++channel) {
      numbers.push_back(std::sin(phase + static_cast<float>(position * (channel + 1) % 1009)));
    }
  }
  return numbers;
}

/// What a single rank gives for the last of `length` tokens.
std::vector<float> attend_alone(int64_t length) {
  std::vector<int64_t> positions(length);
  for (int64_t position = 0; position < length; ++position) positions[position] = position;
  const std::vector<float> q = project(std::span(positions).last(1), kQHeads, 0);
  const std::vector<float> k = project(positions, kKvHeads, 1);
  const std::vector<float> v = project(positions, kKvHeads, 2);
  const sf::KVCache cache = sf::KVCache::wrap_read_only({k.data(), {length, kKvHeads, kDim}},
                                                        {v.data(), {length, kKvHeads, kDim}},
                                                        {.layout = sf::Layout::kNHD});
  const std::vector<int64_t> q_lens{1};
  const std::vector<int64_t> kv_lens{length};
  std::vector<float> out(q.size());
  sf::attention({q.data(), {1, kQHeads, kDim}}, cache, {.q_lens = q_lens, .kv_lens = kv_lens},
                {out.data(), {1, kQHeads, kDim}});
  return out;
}

bool serve() {
  sf::MpiCommunicator communicator(MPI_COMM_WORLD);
  const sf::Grid grid{.pcp = communicator.size()};
  const sf::Shard shard = grid.shard(communicator.rank());

  // Each rank has room for its own share of the keys only.
  const int64_t num_pages = kMaxLength / (kPageSize * shard.count) + 1;
  sf::KVCache cache(num_pages, kPageSize, kKvHeads, kDim, sf::DType::kFloat32);
  sf::Sequences sequences(num_pages, kPageSize, {.shard = shard});
  const std::vector<int64_t> ids{sequences.add()};

  float worst = 0;
  for (const int64_t num_tokens : {1000, 500, 1, 1}) {
    const std::vector<int64_t> q_lens{num_tokens};
    const sf::Step step = sequences.extend(ids, q_lens);
    sf::ParallelPlan plan(communicator, grid, step.batch(), cache, kQHeads);

    // A model would do this for every layer, on this rank's rows.
    const int64_t rows = plan.num_rows();
    const std::vector<float> q = project(plan.row_positions(), kQHeads, 0);
    const std::vector<float> k = project(plan.row_positions(), kKvHeads, 1);
    const std::vector<float> v = project(plan.row_positions(), kKvHeads, 2);
    std::vector<float> out(q.size());
    const sf::View out_rows(out.data(), {rows, kQHeads, kDim});
    plan.run({q.data(), {rows, kQHeads, kDim}}, {k.data(), {rows, kKvHeads, kDim}},
             {v.data(), {rows, kKvHeads, kDim}}, cache, out_rows);

    // Only the last token gives logits.
    const std::vector<int64_t> wanted{num_tokens - 1};
    std::vector<float> last(kQHeads * kDim);
    plan.gather(out_rows, {last.data(), {1, kQHeads, kDim}}, wanted);

    const int64_t length = sequences.length(ids[0]);
    const std::vector<float> expected = attend_alone(length);
    float error = 0;
    for (size_t index = 0; index < last.size(); ++index) {
      const float difference = std::abs(last[index] - expected[index]);
      error = std::isnan(difference) ? INFINITY : std::max(error, difference);
    }
    worst = std::max(worst, error);
    if (communicator.rank() > 0) continue;
    std::cout << num_tokens << " new tokens: rank 0 has " << rows << " rows and "
              << shard.local_length(length) << " of " << length << " keys, has sent "
              << communicator.bytes_sent() << " bytes, and is within " << error << " of one rank\n";
  }
  return worst < 1e-4F;
}

}  // namespace

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  bool agrees = false;
  try {
    agrees = serve();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
  return agrees ? 0 : 1;
}
