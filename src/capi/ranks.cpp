// Communicators over the host's callbacks, grids and parallel plans.

#include <memory>
#include <string>
#include <tuple>

#include "capi/arguments.hpp"
#include "capi/handles.hpp"
#include "splitfuse/parallel_plan.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::from_c, capi::guarded, capi::read_struct, capi::required, capi::returning, capi::to_c;

struct splitfuse_communicator {
  std::shared_ptr<sf::Communicator> shared;
};

struct splitfuse_parallel_plan {
  std::shared_ptr<sf::Communicator> communicator;
  sf::ParallelPlan plan;
};

namespace {

static_assert(SPLITFUSE_NUM_CHANNELS == sf::Communicator::kNumChannels);

class CallbackCommunicator final : public sf::Communicator {
 public:
  CallbackCommunicator(int rank, int size, const splitfuse_transport& transport)
      : Communicator(rank, size), transport_(transport) {
    required("transport.start_send", transport.start_send);
    required("transport.start_receive", transport.start_receive);
    required("transport.wait", transport.wait);
  }
  ~CallbackCommunicator() override {
    if (transport_.close != nullptr) transport_.close(transport_.context);
  }

 private:
  void start_send(int channel, int peer, std::span<const std::byte> message) override {
    check("start_send",
          transport_.start_send(transport_.context, channel, peer, message.data(), message.size()));
  }
  void start_receive(int channel, int peer, std::span<std::byte> message) override {
    check("start_receive", transport_.start_receive(transport_.context, channel, peer,
                                                    message.data(), message.size()));
  }
  void wait(int channel) override { check("wait", transport_.wait(transport_.context, channel)); }

  static void check(const char* function, int result) {
    if (result == 0) return;
    throw sf::CommunicationError(std::string("transport.") + function + " returned " +
                                 std::to_string(result));
  }

  splitfuse_transport transport_;
};

/// What `convert` returns. If it throws, the other ranks are told, or they would wait for this one.
template <class Convert>
auto converted_or_refused(sf::Communicator& communicator, const Convert& convert) {
  try {
    return convert();
  } catch (const sf::Error& error) {
    communicator.refuse(error.what());
    throw;
  }
}

/// Calls a member of the plan with the tuple of arguments that `convert` returns.
template <class Member, class Convert>
splitfuse_status on_all_ranks(splitfuse_parallel_plan* plan, Member member,
                              const Convert& convert) {
  return guarded([&] {
    auto arguments = converted_or_refused(*required("plan", plan).communicator, convert);
    std::apply([&](auto&... each) { (plan->plan.*member)(each...); }, arguments);
  });
}

sf::Grid grid_of(const splitfuse_grid* grid) {
  const auto given = read_struct("grid", &required("grid", grid));
  const auto or_one = [](int64_t value) { return value == 0 ? 1 : value; };
  return {.pcp = or_one(given.pcp),
          .dcp = or_one(given.dcp),
          .tp = given.tp,
          .interleave = or_one(given.interleave)};
}

sf::ParallelOptions options_of(const splitfuse_parallel_options* options) {
  const auto given = read_struct("options", options);
  if (given.context_route < SPLITFUSE_CHEAPEST || given.context_route > SPLITFUSE_MOVE_KEYS) {
    capi::refuse("context_route",
                 "is " + std::to_string(given.context_route) +
                     ", but must be from SPLITFUSE_CHEAPEST to SPLITFUSE_MOVE_KEYS");
  }
  const auto threshold = capi::optional_from_c("decode_threshold", given.decode_threshold);
  return {.decode_threshold = threshold.value_or(sf::ParallelOptions{}.decode_threshold),
          .context_route = static_cast<sf::ContextRoute>(given.context_route)};
}

splitfuse_head_range range_of(sf::HeadRange heads) { return {heads.begin, heads.end}; }

}  // namespace

splitfuse_status splitfuse_communicator_create(int rank, int size,
                                               const splitfuse_transport* transport,
                                               splitfuse_communicator** communicator) {
  return returning("communicator", communicator, [&] {
    const auto given = read_struct("transport", &required("transport", transport));
    return new splitfuse_communicator{std::make_shared<CallbackCommunicator>(rank, size, given)};
  });
}

void splitfuse_communicator_destroy(splitfuse_communicator* communicator) { delete communicator; }

splitfuse_status splitfuse_communicator_refuse(splitfuse_communicator* communicator,
                                               const char* reason) {
  return guarded([&] {
    required("communicator", communicator).shared->refuse(reason != nullptr ? reason : "");
  });
}

splitfuse_status splitfuse_communicator_bytes_sent(const splitfuse_communicator* communicator,
                                                   int64_t* num_bytes) {
  return returning("num_bytes", num_bytes,
                   [&] { return required("communicator", communicator).shared->bytes_sent(); });
}

splitfuse_status splitfuse_communicator_num_calls(const splitfuse_communicator* communicator,
                                                  int64_t* count) {
  return returning("count", count,
                   [&] { return required("communicator", communicator).shared->num_calls(); });
}

splitfuse_status splitfuse_grid_num_ranks(const splitfuse_grid* grid, int64_t* count) {
  return returning("count", count, [&] { return grid_of(grid).num_ranks(); });
}

splitfuse_status splitfuse_grid_shard(const splitfuse_grid* grid, int64_t rank,
                                      splitfuse_shard* shard) {
  return returning("shard", shard, [&] { return to_c(grid_of(grid).shard(rank)); });
}

splitfuse_status splitfuse_grid_q_heads(const splitfuse_grid* grid, int64_t rank,
                                        int64_t num_q_heads, splitfuse_head_range* heads) {
  return returning("heads", heads,
                   [&] { return range_of(grid_of(grid).q_heads(rank, num_q_heads)); });
}

splitfuse_status splitfuse_grid_group_q_heads(const splitfuse_grid* grid, int64_t rank,
                                              int64_t num_q_heads, splitfuse_head_range* heads) {
  return returning("heads", heads,
                   [&] { return range_of(grid_of(grid).group_q_heads(rank, num_q_heads)); });
}

splitfuse_status splitfuse_grid_kv_heads(const splitfuse_grid* grid, int64_t rank,
                                         int64_t num_kv_heads, splitfuse_head_range* heads) {
  return returning("heads", heads,
                   [&] { return range_of(grid_of(grid).kv_heads(rank, num_kv_heads)); });
}

splitfuse_status splitfuse_parallel_plan_create(
    splitfuse_communicator* communicator, const splitfuse_grid* grid, const splitfuse_batch* batch,
    const splitfuse_kv_cache* cache, int64_t num_q_heads,
    const splitfuse_plan_options* plan_options, const splitfuse_parallel_options* options,
    splitfuse_parallel_plan** plan) {
  return guarded([&] {
    const auto& shared = required("communicator", communicator).shared;
    const auto arguments = converted_or_refused(*shared, [&] {
      required("plan", plan);
      return std::tuple(grid_of(grid), from_c(batch), sf::KVCache(required("cache", cache)),
                        num_q_heads, from_c(plan_options), options_of(options));
    });
    const auto create = [&](const auto&... each) { return sf::ParallelPlan(*shared, each...); };
    *plan = new splitfuse_parallel_plan{shared, std::apply(create, arguments)};
  });
}

splitfuse_status splitfuse_parallel_plan_update(splitfuse_parallel_plan* plan,
                                                const splitfuse_batch* batch,
                                                const splitfuse_causal* causal) {
  return guarded([&] {
    const auto [step, flags] = converted_or_refused(*required("plan", plan).communicator, [&] {
      return std::pair(from_c(batch), causal != nullptr ? from_c(*causal) : sf::Causal());
    });
    if (causal == nullptr) return plan->plan.update(step);
    plan->plan.update(step, flags);
  });
}

splitfuse_status splitfuse_parallel_plan_run(splitfuse_parallel_plan* plan, const splitfuse_view* q,
                                             const splitfuse_view* k, const splitfuse_view* v,
                                             splitfuse_kv_cache* cache, const splitfuse_view* out,
                                             const splitfuse_run_options* options) {
  return on_all_ranks(plan, &sf::ParallelPlan::run, [&] {
    return std::make_tuple(from_c("q", q), from_c("k", k), from_c("v", v),
                           std::ref(required("cache", cache)), from_c("out", out), from_c(options));
  });
}

splitfuse_status splitfuse_parallel_plan_gather(splitfuse_parallel_plan* plan,
                                                const splitfuse_view* x, const splitfuse_view* out,
                                                const splitfuse_view* tokens) {
  return on_all_ranks(plan, &sf::ParallelPlan::gather, [&] {
    return std::tuple(from_c("x", x), from_c("out", out), from_c("tokens", tokens));
  });
}

splitfuse_status splitfuse_parallel_plan_convolve(splitfuse_parallel_plan* plan,
                                                  const splitfuse_view* x,
                                                  const splitfuse_view* weight,
                                                  const splitfuse_convolution_state* state,
                                                  const splitfuse_view* out,
                                                  const splitfuse_convolution_options* options) {
  return on_all_ranks(plan, &sf::ParallelPlan::convolve, [&] {
    return std::tuple(from_c("x", x), from_c("weight", weight), from_c(state), from_c("out", out),
                      from_c(options));
  });
}

splitfuse_status splitfuse_parallel_plan_copy_slots(splitfuse_parallel_plan* plan,
                                                    splitfuse_kv_cache* cache,
                                                    const splitfuse_slot_copies* copies) {
  return on_all_ranks(plan, &sf::ParallelPlan::copy_slots, [&] {
    return std::tie(required("cache", cache), required("copies", copies));
  });
}

void splitfuse_parallel_plan_destroy(splitfuse_parallel_plan* plan) { delete plan; }

splitfuse_status splitfuse_parallel_plan_get_rows(const splitfuse_parallel_plan* plan,
                                                  splitfuse_parallel_rows* rows) {
  return guarded([&] {
    const sf::ParallelPlan& held = required("plan", plan).plan;
    const splitfuse_parallel_rows views{.struct_size = sizeof(views),
                                        .num_rows = held.num_rows(),
                                        .num_tokens = held.num_tokens(),
                                        .row_tokens = to_c(held.row_tokens()),
                                        .row_positions = to_c(held.row_positions()),
                                        .restore_order = to_c(held.restore_order())};
    capi::write_struct("rows", views, rows);
  });
}
